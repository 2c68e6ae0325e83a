"""A program that uses what release 0.2 added to the package.

It is frozen: every later release must pass it as it is.
"""

import copy
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import um

PAGE = 64 << 10
# Four budgets, in which each item is the number of its row.
TABLE = np.arange(8192, dtype="u4").repeat(128).reshape(8192, 128)


def small(**settings: Any) -> um.Manager:
    return um.Manager(16 * PAGE, backend="sim", page_size=PAGE, **settings)


def test_rows_by_index() -> None:
    manager, rows = small(), [8191, 3, -1]
    table, expected = manager.array(TABLE), TABLE.copy()
    table[np.array([3, 5])] = expected[[3, 5]] = 100
    with table.lease("write", rows=[3], stream=None, device=0) as lease:
        assert lease.shape == TABLE.shape
        np.from_dlpack(lease)[3] += 1
    expected[3] += 1

    out = manager.zeros((3, 128), "u4")
    table.gather(rows, out=out, stream=None, device=0)
    for picked in [table[rows], table.gather(rows), out, table.__getitems__(rows)]:
        assert np.array_equal(picked, expected[rows])
    assert np.array_equal(table[range(2, 7)], expected[2:7])
    with pytest.raises(IndexError):
        table[[8192]]


def test_spilling(tmp_path: Path) -> None:
    manager = small(host_limit=8 * PAGE, spill_dir=tmp_path, pack="off")
    assert np.array_equal(manager.array(TABLE).numpy(), TABLE)
    stats = manager.stats()
    assert stats.bytes_to_disk > 0 and stats.bytes_from_disk > 0 and stats.host_bytes <= 8 * PAGE
    assert stats.packs == stats.unpacks == stats.bytes_saved_on_link == 0
    assert stats.bytes_saved_on_device == stats.bytes_saved_on_host == 0
    assert {type(stats.host_wait_seconds), type(stats.device_wait_seconds)} == {float}


@pytest.mark.parametrize("pack", ["auto", "on"])
def test_packing(pack: str) -> None:
    manager = small(pack=pack)
    table = manager.array(TABLE)
    for chunk in table.chunks(mode="write"):
        np.from_dlpack(chunk)[...] += 1
    assert np.array_equal(table.numpy(), TABLE + 1)
    assert pack == "auto" or manager.stats().packs > 0


def test_writable_files(tmp_path: Path) -> None:
    manager, path = small(), tmp_path / "table.npy"
    table = manager.create(path, TABLE.shape, dtype="u4")
    table[:] = TABLE
    table.flush()
    assert np.array_equal(np.load(path), TABLE)
    del table
    manager.open(path, writable=True)[1] = 7
    assert np.load(path)[:3, 0].tolist() == [0, 7, 2]

    manager.create(tmp_path / "raw", 3, "u1")[:] = 1
    manager.map_file(tmp_path / "raw", 1, "u1", offset=1, writable=True)[:] = 9
    assert (tmp_path / "raw").read_bytes() == bytes([1, 9, 1])


def test_shards_are_one_array_that_can_be_pickled(tmp_path: Path) -> None:
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    np.save(paths[0], TABLE[:5])
    np.save(paths[1], TABLE[5:9])
    manager = small()
    for source in [paths, tmp_path, str(tmp_path / "*.npy")]:
        table = manager.open(source)
        for same in [table, copy.copy(table), pickle.loads(pickle.dumps(table))]:
            assert np.array_equal(same, TABLE[:9])


def test_tables_are_read_as_their_keywords_say(tmp_path: Path) -> None:
    def counts(text: str, **keywords: Any) -> tuple[int, int]:
        (tmp_path / "t").write_text(text)
        [outcome] = um.replay(tmp_path / "t", "lru", 8, page_size=4096, **keywords)
        assert outcome.reading and outcome.remaps <= outcome.misses
        assert outcome.step_seconds is None
        return outcome.requests, outcome.misses

    assert counts("a,b\n1,5\n2,5\n1,5\n", column=["a", "b"], keys="ids") == (3, 2)
    assert counts("at\n1000\n1800\n2000\n", column="at", keys="addresses", base=16) == (3, 2)
    assert counts("at,n\n0,16\n8,1\n", column="at", unit=512, size="n", size_unit=512) == (3, 2)
    assert counts("at,n,m\n1,2,3\n", column="at", count="n", repeat="m") == (6, 2)
    assert counts("at,o\n1,a\n2,b\n", column="at", op="o", ops="a=read,b=skip") == (1, 1)
    assert counts("1|7\n2|7\n1|8\n", header=0, separator="|", column=1, ignore=2) == (3, 2)
    assert counts("1\n2\n1\n3\n", warm_up="50%") == (2, 1)


def test_a_policy_hears_where_pages_belong_and_which_are_written(tmp_path: Path) -> None:
    offsets: dict[int, int] = {}
    written, dirtied = set(), set()

    class Listener(um.Policy):
        def locate(self, page: int, buffer: int, offset: int) -> None:
            offsets[page] = offset

        def will_write(self, page: int) -> None:
            written.add(offsets[page])

        def mark_dirty(self, page: int, dirty: bool) -> None:
            if dirty:
                dirtied.add(offsets[page])

        def insert(self, page: int) -> None:
            pass

        def remove(self, page: int) -> None:
            pass

        def victim(self, evictable: Any) -> int | None:
            return next(filter(evictable, offsets), None)

    (tmp_path / "t").write_text("page,op\n5,read\n9,write\n5,read\n")
    um.replay(tmp_path / "t", Listener, 8)
    assert set(offsets.values()) == {5, 9} and written == dirtied == {9}


def test_from_pretrained(tmp_path: Path) -> None:
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, vocab_size=500)
    plain, ids = transformers.LlamaForCausalLM(config).eval(), torch.arange(8)[None]
    plain.save_pretrained(tmp_path)
    manager = small()
    model = um.torch.from_pretrained(tmp_path, transformers.AutoModelForCausalLM, manager=manager)
    with torch.no_grad():
        assert torch.allclose(model(ids).logits, plain(ids).logits, atol=1e-4)
    assert um.torch.manager_of(model) is manager
    assert 0 < manager.stats().peak_resident_bytes <= 16 * PAGE
