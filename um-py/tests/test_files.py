"""Offloading from safetensors files."""

import json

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
