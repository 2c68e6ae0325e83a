import copy
import gc
import io

import pytest
from conftest import ON_GPU, PAGE, manager_of, needs_gpu

import um

torch = pytest.importorskip("torch")
nn = torch.nn

DEVICE = "cuda" if ON_GPU else "cpu"
# A float32 layer is about two pages.
WIDTH = int((PAGE / 2) ** 0.5) // 8 * 8
PAGING, FITTING = 16, 64


class Net(nn.Module):
    """Tied, aliased and stacked weights, used in and out of their own modules."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(10))
        self.experts = nn.Parameter(torch.randn(6, WIDTH, WIDTH) / WIDTH**0.5)
        self.half_of_first = nn.Parameter(self.layers[0].weight.detach()[WIDTH // 2 :])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(WIDTH))
        self.register_buffer("shift", torch.rand(WIDTH), persistent=False)

    def forward(self, order=range(10), expert=1):
        x = self.embed(torch.arange(6, device=self.scale.device).view(2, 3))
        for number in order:
            x = self.norm(self.layers[number](x))
        x = x @ self.experts[expert].t() * self.scale + self.shift + self.half_of_first.data[0]
        return self.head(x)


def made(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    model = Net().to(device, dtype)
    model.half_of_first.data = model.layers[0].weight.data[WIDTH // 2 :]
    return model.eval()


def pair(pages, dtype=torch.float32):
    return um.torch.offload(made(dtype), manager=manager_of(pages)), made(dtype, DEVICE)


def same(model, plain, **route):
    with torch.no_grad():
        return torch.equal(model(**route), plain(**route))


def is_paged(tensor):
    return type(tensor) not in (nn.Parameter, torch.Tensor)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pages", [PAGING, FITTING])
def test_results_equal_the_plain_models(pages, dtype, mode):
    model, plain = pair(pages, dtype)
    assert is_paged(model.experts) == (pages == PAGING)
    assert model.head.weight is model.embed.weight
    with mode():
        for order, expert in [(range(10), 0)] * 3 + [([9, 2, 2, 5], 5), ([], 3), (range(10), 0)]:
            assert torch.equal(model(order, expert), plain(order, expert))
    assert um.torch.manager_of(model).stats().peak_resident_bytes <= pages * PAGE


def test_a_model_that_fits_takes_no_lease():
    model, plain = pair(FITTING)
    before = um.torch.manager_of(model).stats()
    assert same(model, plain)
    assert um.torch.manager_of(model).stats() == before


def test_a_cycle_moves_little_more_than_the_excess_and_moves_it_early():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(64)))
    excess = sum(weight.nbytes for weight in model.parameters()) - 100 * PAGE
    manager, x = manager_of(100, pack="off"), torch.ones(WIDTH, device=DEVICE)
    um.torch.offload(model, manager=manager)
    with torch.no_grad():
        for _ in range(8):
            before = manager.stats()
            model(x)
    after = manager.stats()
    assert excess <= after.bytes_to_device - before.bytes_to_device <= excess + 10 * PAGE
    assert (after.faults, after.bytes_to_host) == (before.faults, before.bytes_to_host)


def test_one_expert_leases_only_its_own_pages():
    model, _ = pair(PAGING)
    before = um.torch.manager_of(model).stats().requests
    model.experts[4].t().sum()
    assert um.torch.manager_of(model).stats().requests - before <= 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "derive",
    [
        lambda w: w.data,
        lambda w: w.detach().T[3:, ::2],
        lambda w: w.reshape(-1)[5:],
        lambda w: w.t().reshape(-1),
        lambda w: w.contiguous().float().to(DEVICE),
        lambda w: w.chunk(2)[1],
        lambda w: w.view(torch.int16)[1],
        lambda w: w[:0],
        lambda w: w[None].expand(2, -1, -1),
        lambda w: w.type_as(w),
        lambda w: w.unsafe_chunk(2)[1],
        lambda w: torch.cat([w, w]),
        lambda w: torch.einsum("ij->ji", w),
        lambda w: torch.ops.aten._unsafe_view(w[2:], [-1]),
        lambda w: nn.functional.dropout(w, training=False),
        lambda w: torch.tensor(w[1].tolist()),
        copy.deepcopy,
    ],
)
def test_what_is_derived_from_a_weight_outlasts_its_eviction(derive, mode):
    model, plain = pair(PAGING)
    with mode():
        derived = derive(model.layers[3].weight)
        if not is_paged(derived) and derived.numel():
            lease, inner = model.layers[3].weight._open()
            lease.release()
            assert not 0 <= derived.data_ptr() - inner.data_ptr() < inner.nbytes
        model.layers[3].weight._block.buffer.evict()
        assert torch.equal(derived, derive(plain.layers[3].weight))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_a_trace_keeps_no_unguarded_address():
    model, plain = (nn.Sequential(*each.layers).requires_grad_(False) for each in pair(PAGING))
    x = torch.ones(2, WIDTH, device=DEVICE)
    traced = torch.jit.trace(model, x, check_trace=False)
    assert "Tensor = prim::Constant" not in str(traced.inlined_graph)
    assert torch.equal(traced(x), plain(x))


@pytest.mark.parametrize("pages", [PAGING, FITTING])
def test_writes_reach_aliases_and_survive_eviction(pages):
    model, plain = pair(pages)
    with torch.no_grad():
        for each in (model, plain):
            each.layers[0].weight.mul_(2).add_(each.layers[0].weight)
            each.layers[1].weight.data[3] = 1
    um.torch.manager_of(model).set_budget(PAGING * PAGE)
    assert same(model, plain, order=[*range(10), 0, 1])
    assert torch.equal(model.layers[1].weight, plain.layers[1].weight)
    assert torch.equal(model.half_of_first, plain.layers[0].weight[WIDTH // 2 :])


@pytest.mark.parametrize("pages", [PAGING, FITTING])
def test_training_is_refused_but_gradients_pass_through_frozen_weights(pages):
    model, plain = pair(pages)
    with pytest.raises(um.UnsupportedError, match="cannot be trained"):
        model().sum().backward()
    gradients = []
    for each in (model, plain):
        x = torch.ones(2, WIDTH, device=DEVICE, requires_grad=True)
        nn.Sequential(*each.requires_grad_(False).layers)(x).sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model: model.experts.data_ptr(),
        lambda model: model.experts.detach().__dlpack__(),
        lambda model: model.experts.detach().resize_(1),
        lambda model: model.experts.detach().transpose_(0, 1),
        lambda model: model.double(),
    ],
)
def test_what_cannot_be_paged_is_refused(misuse):
    model, plain = pair(PAGING)
    with pytest.raises(um.UnsupportedError, match="restore"):
        misuse(model)
    assert same(model.to(DEVICE), plain)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of PyTorch")
def test_reaching_past_the_guard_is_an_exception():
    weight, thief = pair(PAGING)[0].experts, torch.ones(1, device=DEVICE)
    thief.data = weight.data
    for use in (thief.sum, thief.clone, lambda: torch.utils.dlpack.to_dlpack(weight.detach())):
        with pytest.raises(RuntimeError):
            use()


@pytest.mark.parametrize("pages", [PAGING, FITTING])
def test_state_dict_saves_loads_and_keeps_ties(pages):
    model, plain = pair(pages)
    torch.save(model.state_dict(), saved := io.BytesIO())
    saved.seek(0)
    state = torch.load(saved)
    torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=0, check_device=False)
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    for each in (model, plain):
        each.load_state_dict({name: tensor * 2 for name, tensor in state.items()})
    assert same(model, plain)
    assert same(copy.deepcopy(model), plain)


@pytest.mark.parametrize("pages", [PAGING, FITTING])
def test_restore_gives_an_ordinary_model_and_frees_the_budget(pages):
    model, plain = pair(pages)
    manager = um.torch.manager_of(model)
    assert same(model, plain)
    um.torch.restore(model, DEVICE)
    assert manager.stats().resident_bytes == 0
    assert same(model, plain) and model.head.weight is model.embed.weight
    model().sum().backward()
    assert model.experts.grad.any()
    assert same(um.torch.offload(model, manager=manager), plain)


def test_a_second_model_makes_the_first_page():
    manager, plain = manager_of(40), made().to(DEVICE)
    first = um.torch.offload(made(), manager=manager)
    assert not is_paged(first.experts)
    second = um.torch.offload(made(), manager=manager)
    assert is_paged(first.experts) and is_paged(second.experts)
    assert all(same(model, plain) for model in (first, second, first))
    del first, second
    gc.collect()
    assert manager.stats().resident_bytes == 0


def test_plain_tensors_that_others_hold_stay_on_the_device():
    model, plain = pair(FITTING)
    kept = [weight.detach() for weight in model.layers.parameters()]
    with pytest.raises(um.OutOfMemoryError):
        um.torch.manager_of(model).set_budget(PAGING * PAGE)
    assert same(model, plain) and torch.equal(kept[0], plain.layers[0].weight)
    del kept
    um.torch.manager_of(model).set_budget(PAGING * PAGE)
    assert same(model, plain)


def test_a_failed_offload_leaves_the_model_as_it_was():
    model = made()
    with pytest.raises(um.OutOfMemoryError):
        um.torch.offload(model, manager=manager_of(PAGING, host_limit=14 * PAGE))
    assert not any(map(is_paged, model.parameters())) and same(model, made())


def test_bad_arguments_are_refused(manager):
    model = um.torch.offload(nn.Linear(4, 4), manager=manager)
    with pytest.raises(um.InvalidInputError, match="already"):
        um.torch.offload(nn.Sequential(model), manager=manager)
    with pytest.raises(um.InvalidInputError, match="not both"):
        um.torch.offload(nn.Linear(4, 4), "1GiB", manager=manager)
    with pytest.raises(um.InvalidInputError, match="files="):
        um.torch.offload(nn.Linear(4, 4, device="meta"), manager=manager)
    with pytest.raises(um.InvalidInputError, match="offload"):
        um.torch.restore(nn.Linear(4, 4))
    with pytest.raises(um.UnsupportedError, match="dense"):
        um.torch.offload(nn.ParameterList([torch.eye(2).to_sparse()]), manager=manager)
    with pytest.raises(TypeError):
        um.torch.offload("gpt2")


@needs_gpu
def test_slow_kernels_on_two_streams_keep_their_weights():
    model, plain = pair(PAGING)
    torch.cuda.synchronize()
    results = []
    with torch.no_grad():
        for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 2:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)
                results.append(model())
        torch.cuda.synchronize()
        assert all(torch.equal(result, plain()) for result in results)


@needs_gpu
@pytest.mark.parametrize("pages", [PAGING, FITTING])
def test_a_model_on_the_gpu_can_be_offloaded(pages):
    model = um.torch.offload(made(device="cuda"), manager=manager_of(pages))
    assert same(model, made(device="cuda"))
