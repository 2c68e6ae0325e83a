"""Offloading from safetensors files."""

import json
import os

import pytest
from conftest import ON_GPU, PAGE, manager_of

import um

torch = pytest.importorskip("torch")
nn = torch.nn

DEVICE = "cuda" if ON_GPU else "cpu"
# Odd, so that no tensor leaves the next one aligned.
WIDTH = int((PAGE / 2) ** 0.5) | 1


def layers():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(12)), nn.BatchNorm1d(WIDTH))
    model[11].weight = model[0].weight
    return model.eval()


def save(tensors, path):
    """Writes safetensors with an odd header length, as the format allows."""
    header, at = {}, 0
    for name, tensor in tensors.items():
        dtype = {torch.float32: "F32", torch.int64: "I64"}[tensor.dtype]
        header[name] = {
            "dtype": dtype,
            "shape": tensor.shape,
            "data_offsets": [at, at + tensor.nbytes],
        }
        at += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    data = b"".join(tensor.numpy().tobytes() for tensor in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.fixture
def folder(tmp_path):
    state = layers().state_dict()
    del state["0.weight"]
    shards = {name: f"part{number % 2}.safetensors" for number, name in enumerate(sorted(state))}
    for shard in set(shards.values()):
        save({name: state[name] for name in state if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return tmp_path


def from_files(files, pages=16):
    with torch.device("meta"):
        model = layers()
    return um.torch.offload(model, manager=manager_of(pages), files=files)


@pytest.mark.parametrize("pages", [16, 64])
@torch.no_grad()
def test_unaligned_shards_give_the_plain_result_with_no_copy(folder, pages):
    model, plain = from_files(folder, pages), layers().to(DEVICE)
    x, manager = torch.ones(3, WIDTH, device=DEVICE), um.torch.manager_of(model)
    assert torch.equal(model(x), plain(x))
    manager.set_budget(16 * PAGE)
    assert torch.equal(model(x), plain(x))
    assert manager.stats().host_bytes <= PAGE
    exactly = {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), **exactly)
    with pytest.raises(um.ReadOnlyError):
        model[1].weight.zero_()
    assert torch.equal(um.torch.restore(model, DEVICE)(x), plain(x))


@torch.no_grad()
def test_a_change_to_a_weight_that_fits_is_kept(folder):
    model = from_files(folder, 64)
    model[1].weight.data.zero_()
    um.torch.manager_of(model).set_budget(16 * PAGE)
    model(torch.ones(3, WIDTH, device=DEVICE))
    assert not model[1].weight.any()


def test_a_replaced_file_does_not_change_the_model(folder):
    model, shard = from_files(folder), folder / "part0.safetensors"
    size = shard.stat().st_size
    shard.unlink()
    shard.write_bytes(bytes(size))
    torch.testing.assert_close(
        model.state_dict(), layers().state_dict(), rtol=0, atol=0, check_device=False
    )


def test_a_file_that_changes_is_an_error(folder):
    model = from_files(folder)
    for shard in folder.glob("*.safetensors"):
        with shard.open("ab") as file:
            file.write(b" ")
    with pytest.raises(um.FileError, match="changed"):
        model(torch.ones(3, WIDTH, device=DEVICE))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(b""), "header"),
        (lambda path: path.write_bytes(b"\2\0\0\0\0\0\0\0[]"), "safetensors"),
        (lambda path: save({}, path), "no data"),
        (lambda path: save({"0.weight": torch.ones(2)}, path), "shape"),
    ],
)
def test_damaged_files_are_refused(folder, damage, words):
    damage(folder / "part0.safetensors")
    with pytest.raises(um.InvalidInputError, match=words):
        from_files(folder)


def test_a_state_dict_can_be_saved_over_its_source(tmp_path):
    save(layers().state_dict(), path := tmp_path / "model.safetensors")
    torch.save(from_files(path).state_dict(), path)
    with path.open("rb") as file:
        torch.testing.assert_close(torch.load(file), layers().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("room", [1 << 50, 0])
def test_many_unaligned_tensors_need_few_descriptors(tmp_path, monkeypatch, room):
    # With no room in memory, the copies go to temporary files.
    monkeypatch.setattr(um._core, "host_room", lambda: room)
    state = {str(number): torch.full((2080 + PAGE // 16,), float(number)) for number in range(200)}
    save(state, tmp_path / "model.safetensors")
    model, before = nn.ParameterList(each.to("meta") for each in state.values()), open_files()
    copies = um.torch.offload(model, manager=manager_of(16), files=tmp_path).state_dict()
    assert open_files() - before < 40
    torch.testing.assert_close(dict(copies), state, rtol=0, atol=0)


def open_files():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize(
    ("stored", "built", "kept"),
    [
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.int8, torch.float32, torch.int8),
        *((dtype,) * 3 for dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)),
        (torch.float8_e8m0fnu, torch.float32, torch.float8_e8m0fnu),
    ],
)
def test_floats_take_the_models_type_and_the_rest_keep_the_files(tmp_path, stored, built, kept):
    values = (torch.rand(20, PAGE) + 1).to(stored)
    pytest.importorskip("safetensors.torch").save_file({"0": values}, tmp_path / "a.safetensors")
    model = nn.ParameterList([torch.empty(values.shape, dtype=built, device="meta")])
    um.torch.offload(model, manager=manager_of(16), files=tmp_path)
    assert model[0].dtype == kept
    assert torch.equal(model[0][19].float().cpu(), values[19].to(kept).float())


def test_tied_names_with_different_tensors_are_refused(tmp_path):
    state = layers().state_dict()
    save(state | {"11.weight": -state["11.weight"]}, tmp_path / "model.safetensors")
    with pytest.raises(um.InvalidInputError, match=r"0\.weight and 11\.weight are tied"):
        from_files(tmp_path)


def test_a_whole_file_comes_before_an_older_index(folder):
    state = {name: tensor + 1 for name, tensor in layers().state_dict().items()}
    save(state, folder / "model.safetensors")
    assert torch.equal(from_files(folder)[3].weight.cpu(), state["3.weight"])
