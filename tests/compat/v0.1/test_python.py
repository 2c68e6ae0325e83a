"""A program written against release 0.1 of the package.

It is frozen: every later release must pass it as it is.
"""

import copy

import numpy as np
import pytest

import um


def small(**settings):
    return um.Manager(budget="64KiB", backend="sim", page_size=4096, **settings)


def test_settings():
    manager = small(
        devices=[0, 1],
        policy="lru",
        prefetch="none",
        depth=0,
        seed=1,
        host_limit="64MiB",
        pinned_limit=1 << 20,
        synchronous=True,
    )
    manager.set_budget("128KiB", device=1)
    assert (manager.backend, manager.devices, manager.page_size) == ("sim", (0, 1), 4096)
    assert (manager.budget(), manager.budget(device=1)) == (1 << 16, 1 << 17)
    assert "lru" in um.policies() and "none" in um.prefetchers()


def test_an_array_of_twice_the_budget():
    manager = small()
    array = manager.zeros((256, 128), dtype="float32")
    with array.write() as view:
        view[...] = 1
    array[0] = 3
    total = sum(np.from_dlpack(chunk).sum() for chunk in array.chunks(rows=8, mode="read"))
    manager.synchronize()

    assert total == 258 * 128 == array.numpy().sum()
    assert (array.shape, array.dtype, array.nbytes) == ((256, 128), np.float32, 1 << 17)
    assert manager.stats().evictions > 0 and array.stats().bytes_to_device >= 1 << 17
    with array[:2].lease("read", stream=None, device=0) as lease:
        assert lease.shape == (2, 128) and lease.ptr
        with pytest.raises(um.ConflictError):
            array.overwrite()


def test_hints():
    array = small().array([1, 2, 3], dtype="int32")
    for advice in ["read_mostly", "preferred_location", "accessed_by", "pin"]:
        array.advise(advice, at=0)
        array.unadvise(advice, at=0)
    array.evict()
    assert array.residency() == ["elsewhere"]
    array.prefetch(to=0)
    assert array.residency(device=0) == ["resident"]
    array.discard()
    with array.read() as view:
        assert view.numpy().tolist() == [0, 0, 0]


def test_files(tmp_path):
    manager, rows = small(), np.arange(6, dtype="f4").reshape(2, 3)
    np.save(tmp_path / "rows.npy", rows)
    rows.tofile(tmp_path / "raw")
    table = manager.open(tmp_path / "rows.npy", tensor=None)
    assert table.read_only and np.array_equal(table, rows)
    assert np.array_equal(manager.map_file(tmp_path / "raw", (3,), "f4", offset=12), rows[1])
    with pytest.raises(um.ReadOnlyError):
        table.write()
    with pytest.raises(um.InvalidInputError) as raised:
        manager.open(tmp_path / "raw")
    assert isinstance(raised.value, um.Error) and isinstance(raised.value, ValueError)


class Oldest(um.Policy):
    def __init__(self):
        self.pages = []

    def insert(self, page):
        self.pages.append(page)

    def remove(self, page):
        self.pages.remove(page)

    def victim(self, evictable):
        return next(filter(evictable, self.pages), None)


def test_replay(tmp_path):
    outcomes = um.replay([1, 2, 3, 1], policy=[Oldest, "belady"], capacity=[2, "100%"])
    assert [(each.capacity, each.misses) for each in outcomes] == [(2, 4), (3, 3), (2, 3), (3, 3)]

    manager = small(record=tmp_path / "run.umtrace")
    for _ in manager.zeros(1 << 15).chunks(mode="write"):
        pass
    manager.finish_recording()
    assert um.replay(tmp_path / "run.umtrace")[0].misses == manager.stats().faults > 0


def test_offload():
    torch = pytest.importorskip("torch")
    plain = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))).eval()
    manager, inputs = small(), torch.ones(1, 64)
    model = um.torch.offload(copy.deepcopy(plain), manager=manager)
    with torch.no_grad():
        assert torch.equal(model(inputs), plain(inputs))
        assert um.torch.manager_of(model) is manager and manager.stats().evictions > 0
        assert torch.equal(um.torch.restore(model, device="cpu")(inputs), plain(inputs))
