"""Offloaded models beside the libraries and features that they are used with."""

import copy
import io
import math
import os
import subprocess
import sys

import pytest
from conftest import ON_GPU, PAGE, manager_of

import um

torch = pytest.importorskip("torch")
nn = torch.nn

DEVICE = "cuda" if ON_GPU else "cpu"
# A float32 layer is about two pages.
WIDTH = math.isqrt(PAGE // 2) // 32 * 32 if ON_GPU else 128
LAYER_PAGES = -(-4 * WIDTH**2 // PAGE)
PAGING, FITTING = 16, 32 * LAYER_PAGES
X = torch.ones(2, WIDTH, device=DEVICE).cumsum(1).sin()


def layers(device="cpu", count=12):
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(count))).to(
        device
    )


def from_files(folder, pages=PAGING):
    save_file = pytest.importorskip("safetensors.torch").save_file
    save_file(layers().state_dict(), folder / "model.safetensors")
    return um.torch.offload(layers("meta"), manager=manager_of(pages), files=folder)


@torch.no_grad()
def same(model, plain, x=X):
    return torch.equal(model(x), plain(x))


def quantized_by_torchao(model):
    library = pytest.importorskip("torchao.quantization")
    library.quantize_(model, library.Int8WeightOnlyConfig())
    return model


def quantized_by_quanto(model):
    library = pytest.importorskip("optimum.quanto")
    library.quantize(model, weights=library.qint8)
    library.freeze(model)
    return model


class Scaled(torch.Tensor):
    """The least that a quantized weight is, for machines with neither library."""

    def __new__(cls, numbers, scale):
        return cls._make_wrapper_subclass(cls, numbers.shape, device=numbers.device)

    def __init__(self, numbers, scale):
        self.numbers, self.scale = numbers, scale

    def __tensor_flatten__(self):
        return ["numbers", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        first, kwargs = args[0], kwargs or {}
        if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            device = kwargs.get("device", first.device)
            return Scaled(first.numbers.detach().to(device), first.scale.detach().to(device))
        return func(*(a.numbers * a.scale if type(a) is Scaled else a for a in args), **kwargs)


def quantized_by_hand(model):
    for layer in model[1:]:
        numbers = (layer.weight.detach() * 1000).to(torch.int8)
        layer.weight = nn.Parameter(Scaled(numbers, torch.full((WIDTH, 1), 0.001)), False)
    return model


@pytest.mark.parametrize("quantize", [quantized_by_hand, quantized_by_torchao, quantized_by_quanto])
def test_quantized_weights_are_paged_saved_and_restored(quantize):
    plain, manager = quantize(layers(count=40)).to(DEVICE), manager_of(FITTING)
    model = um.torch.offload(quantize(layers(count=40)), manager=manager)
    assert same(model.to(DEVICE), plain) and model[1].weight.device.type == DEVICE
    manager.set_budget(16 * PAGE)
    assert same(model, plain) and manager.stats().evictions > 0
    torch.save(model.state_dict(), saved := io.BytesIO())
    assert saved.tell() > 40 * WIDTH**2
    assert same(um.torch.restore(model, DEVICE), plain)
    assert manager.stats().resident_bytes == 0


def losses(model):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(X).square().sum()).backward()
        optimizer.step()
        yield loss.item()


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["1", "5"], modules_to_save=["12"])
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("pages", [PAGING, FITTING])
@pytest.mark.parametrize("first", ["peft", "offload"])
def test_adapters_train_and_merge(first, pages):
    manager = manager_of(pages)
    if first == "peft":
        model = um.torch.offload(with_lora(layers()), manager=manager)
    else:
        model = with_lora(um.torch.offload(layers(), manager=manager))
    plain = with_lora(layers()).to(DEVICE)
    expected = list(losses(plain))
    assert list(losses(model)) == pytest.approx(expected, rel=1e-5) and expected[2] < expected[0]
    assert um.torch.manager_of(model) is manager
    model, plain = model.merge_and_unload(), plain.merge_and_unload()
    um.torch.manager_of(model).set_budget(PAGING * PAGE)
    torch.testing.assert_close(model(X), plain(X))


def test_a_base_model_under_adapters_is_paged_from_its_files(tmp_path):
    from_files(tmp_path)
    model, plain = with_lora(layers("meta")), with_lora(layers())
    with pytest.raises(um.InvalidInputError, match="adapters after"):
        um.torch.offload(model, manager=manager_of(PAGING), files=tmp_path)
    adapters = {name: each for name, each in plain.state_dict().items() if "lora_" in name}
    model.load_state_dict(copy.deepcopy(adapters), strict=False, assign=True)
    um.torch.offload(model, manager=manager_of(PAGING), files=tmp_path)
    assert list(losses(model)) == pytest.approx(list(losses(plain.to(DEVICE))), rel=1e-5)


def test_the_few_parameters_left_unfrozen_train_under_an_earlier_optimizer():
    model, plain = (layers(device).requires_grad_(False) for device in ("cpu", DEVICE))
    for each in (model, plain):
        each[0].requires_grad_()
    weight = model[0].weight
    um.torch.offload(model, manager=manager_of(PAGING))
    assert model[0].weight is weight
    assert list(losses(model)) == pytest.approx(list(losses(plain)), rel=1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("pages", [PAGING, 2 * FITTING])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_run_and_stay_under_their_manager(kind, pages, mode):
    plain, manager = kind(WIDTH, WIDTH, num_layers=2).eval(), manager_of(pages)
    model = um.torch.offload(copy.deepcopy(plain), manager=manager).to(DEVICE)
    plain.to(DEVICE)
    model.flatten_parameters()
    with mode():
        assert torch.equal(model(X)[0], plain(X)[0])
    assert manager.stats().resident_bytes >= min(pages - 2, 12 * LAYER_PAGES - 2) * PAGE
    assert torch.equal(um.torch.restore(model, DEVICE)(X)[0], plain(X)[0])
    assert manager.stats().resident_bytes == 0


@pytest.mark.parametrize("use", [lambda w: X @ w, lambda w: torch.einsum("ij,jk", X, w)])
def test_autocast_keeps_no_cast_of_a_paged_weight(use):
    model, plain = um.torch.offload(layers(), manager=manager_of(PAGING)), layers(DEVICE)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        assert same(model, plain) and use(model[1].weight).any()
        # A kept cast would not see this.
        model[1].weight.zero_()
        assert not use(model[1].weight).any()
        assert torch.is_autocast_cache_enabled()


@pytest.mark.parametrize(
    "change",
    [nn.Module.half, lambda model: model.to("meta"), lambda model: model.to_empty(device=DEVICE)],
)
def test_a_refused_conversion_changes_nothing(change):
    model = um.torch.offload(layers(), manager=manager_of(PAGING))
    with pytest.raises(um.UnsupportedError, match="restore"):
        change(model)
    assert same(model, layers(DEVICE))
    assert copy.deepcopy(model).half()[1].weight.dtype == torch.float16


def test_a_model_that_fits_is_cast_under_its_manager():
    manager = manager_of(FITTING)
    model = um.torch.offload(layers(), manager=manager).double()
    assert um.torch.manager_of(model) is manager
    assert manager.stats().resident_bytes >= 12 * 8 * WIDTH**2
    manager.set_budget(PAGING * PAGE)
    assert same(model, layers(DEVICE).double(), X.double())


def test_a_refused_load_changes_nothing(tmp_path):
    model = from_files(tmp_path)
    with pytest.raises(um.ReadOnlyError, match=r"1\.weight"):
        model.load_state_dict({name: 2 * each for name, each in layers().state_dict().items()})
    assert same(model, layers(DEVICE))


def test_a_part_of_a_model_outlives_the_whole_and_is_not_restored_alone():
    manager = manager_of(FITTING)
    model = um.torch.offload(layers(), manager=manager)
    with pytest.raises(um.InvalidInputError, match="whole"):
        um.torch.restore(model[1])
    model = model[:10]
    manager.set_budget(PAGING * PAGE)
    assert same(model, layers(DEVICE)[:10])


def test_running_statistics_that_are_paged_are_updated():
    norm, manager = nn.BatchNorm1d(1 << 18, affine=False), um.Manager("64MiB")
    model = nn.Sequential(copy.deepcopy(norm), nn.Embedding(1 << 14, 1 << 10))
    um.torch.offload(model, manager=manager)
    x = torch.randn(2, 1 << 18, device=DEVICE)
    assert torch.equal(model[0](x), norm.to(DEVICE)(x))
    model[0].running_mean._block.buffer.evict()
    assert torch.equal(model[0].running_mean, norm.running_mean)


def test_record_stream_is_not_a_write(tmp_path):
    model = from_files(tmp_path)
    model[1].weight.record_stream(torch.Stream(device=DEVICE))
    assert same(model, layers(DEVICE))


def test_compiling_a_paged_model_gives_its_results():
    model = um.torch.offload(layers(), manager=manager_of(PAGING))
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert same(compiled, layers(DEVICE)) and same(compiled, layers(DEVICE))
    assert not any("set_" in code or "meta" in code for code in graphs)


RANK = """
import sys, torch, um
import torch.distributed as dist

def layers(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(6)))

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
model = um.torch.offload(layers(rank), manager=um.Manager("128KiB", backend="sim"))
w, zero, one = ([each.weight.detach() for each in m] for m in (model, layers(0), layers(1)))
dist.broadcast(w[0], 0)
dist.all_reduce(w[1], async_op=True).wait()
dist.all_gather([w[2], w[3]], w[4])
dist.recv(w[5][3], 0) if rank else dist.send(w[5][3], 1)
model(torch.ones(128))
expected = [zero[0], zero[1] + one[1], zero[4], one[4], zero[5][3]]
assert all(map(torch.equal, [*w[:4], w[5][3]], expected))
dist.destroy_process_group()
"""


@pytest.mark.skipif(ON_GPU, reason="it is about the simulator")
def test_collectives_write_paged_weights(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", RANK]
    ranks = [subprocess.Popen([*command, rank, tmp_path], env=environment) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("way", ["offload", "from_pretrained"])
def test_a_pipeline_shares_one_budget_and_may_cast_a_part(way, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (32, 32), "layers_per_block": 1}
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    plain = diffusers.LDMPipeline(
        vqvae=diffusers.VQModel(),
        unet=diffusers.UNet2DModel(sample_size=8, **sizes, **blocks),
        scheduler=diffusers.DDIMScheduler(),
    )
    manager = manager_of(48)
    if way == "offload":
        pipeline = um.torch.offload(copy.deepcopy(plain), manager=manager)
    else:
        plain.save_pretrained(tmp_path)
        pipeline = um.torch.from_pretrained(tmp_path, diffusers.DiffusionPipeline, manager=manager)

    def image(each):
        return each(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np")[0]

    expected = image(plain.to(DEVICE))
    assert (image(pipeline) == expected).all()
    assert pipeline.vqvae.to(torch.float64).dtype == torch.float64
    pipeline.vqvae.to(torch.float32)
    assert (image(pipeline) == expected).all()
    assert um.torch.manager_of(pipeline) is manager and (ON_GPU or manager.stats().evictions > 0)
    um.torch.restore(pipeline)
    assert manager.stats().resident_bytes == 0
