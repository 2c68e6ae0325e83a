"""Lookups and expert layers move only the rows and experts that they choose."""

import copy

import pytest
from conftest import ON_GPU, PAGE, manager_of

import um
from um._layout import Layout

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

DEVICE = "cuda" if ON_GPU else "cpu"
COLUMNS = 64
ROWS = 64 * PAGE // (4 * COLUMNS)
PICKS = torch.tensor([[3, ROWS // 3], [ROWS - 1, 3]], device=DEVICE)


@pytest.fixture(autouse=True)
def unpacked(monkeypatch):
    """These tests count whole pages."""
    monkeypatch.setenv("UM_PACK", "off")


@pytest.fixture(scope="module")
def plain():
    return nn.Embedding(ROWS, COLUMNS, device=DEVICE).requires_grad_(False)


@pytest.fixture(params=["memory", "file"])
def table(request, plain, tmp_path):
    files = None
    if request.param == "file":
        files = tmp_path / "table.safetensors"
        pytest.importorskip("safetensors.torch").save_file(plain.state_dict(), files)
    return um.torch.offload(copy.deepcopy(plain), manager=manager_of(32), files=files)


LOOKUPS = [
    lambda weight: functional.embedding(PICKS, weight),
    lambda weight: functional.embedding_bag(PICKS, weight),
    lambda weight: weight[PICKS.int()],
    lambda weight: weight[PICKS - ROWS, 2:9],
    lambda weight: weight[PICKS, PICKS % COLUMNS],
    lambda weight: weight[5:].index_select(0, PICKS[0]),
    lambda weight: weight[PICKS[:0]],
    lambda weight: weight[[1, ROWS // 2]],
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_lookup_asks_for_the_pages_of_its_rows(table, plain, mode):
    manager = um.torch.manager_of(table)
    for lookup in LOOKUPS:
        table.weight._block.buffer.evict()
        before = manager.stats()
        with mode():
            assert torch.equal(lookup(table.weight), lookup(plain.weight))
        assert manager.stats().requests - before.requests <= 3
        assert manager.stats().bytes_to_device - before.bytes_to_device <= 3 * PAGE


def test_a_few_embeddings_take_no_frame_if_they_are_in_a_file(table, plain):
    table.weight._block.buffer.evict()
    many = torch.arange(0, ROWS, 7, device=DEVICE)
    for picks in (PICKS, PICKS.T.int(), PICKS[0, 1], many):
        assert torch.equal(table(picks), plain(picks))
        in_file = table.weight._block.buffer.read_only and picks is not many
        assert (um.torch.manager_of(table).stats().resident_bytes == 0) == in_file


def test_lookups_that_are_not_by_row_are_right(table, plain):
    mask = torch.arange(ROWS, device=DEVICE) % 1000 == 1
    for lookup in (lambda w: w[mask], lambda w: w.T[PICKS % COLUMNS], lambda w: w[:, PICKS % 7]):
        assert torch.equal(lookup(table.weight), lookup(plain.weight))


def test_an_index_out_of_range_is_named(table):
    with pytest.raises(IndexError, match=f"index {ROWS + 2} .* {ROWS} rows"):
        table(PICKS + 3)
    with pytest.raises(IndexError, match="index -1 "):
        table(PICKS - 4)


@pytest.mark.parametrize("way", ["grouped_mm", "batched_mm", "eager"])
def test_a_token_moves_no_more_than_its_experts_and_those_in_use_stay(way):
    transformers = pytest.importorskip("transformers")
    width = 1024 if ON_GPU else 64
    config = transformers.MixtralConfig(
        vocab_size=64,
        hidden_size=width,
        intermediate_size=PAGE // (2 * width),
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=32,
        num_experts_per_tok=2,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        build = transformers.AutoModelForCausalLM.from_config
        plain = build(config, dtype=torch.bfloat16, experts_implementation=way).eval()
    # An expert is three pages. Of 192, a token chooses 12, and the rest of the model has about 8.
    manager = manager_of(64)
    model = um.torch.offload(copy.deepcopy(plain), manager=manager)

    def moved(tokens):
        before = manager.stats().bytes_to_device
        for token in torch.tensor(tokens, device=DEVICE).view(len(tokens), 1, -1):
            with torch.no_grad():
                assert torch.equal(model(token).logits, plain(token).logits)
        return (manager.stats().bytes_to_device - before) / len(tokens) / PAGE

    moved([[1, 2, 3, 4, 5]])
    assert moved(range(8)) <= 1.2 * 12
    token = torch.tensor([[7]], device=DEVICE)
    with torch.no_grad():
        routes = model(token, output_router_logits=True).router_logits
        for _ in range(20):
            model(token)
    for layer, scores in zip(model.model.layers, routes, strict=True):
        favourite = layer.mlp.experts.down_proj[scores.argmax().item()]
        pages = um.Array(manager, favourite._part, Layout.of(favourite.nbytes, "u1")).residency()
        assert set(pages) == {"resident"}


def test_experts_chosen_in_order_bring_no_other_expert():
    stack = nn.Module()
    stack.num_experts = 32
    plain = torch.randn(32, PAGE // (4 * COLUMNS), COLUMNS, device=DEVICE)
    stack.weight = nn.Parameter(plain.clone(), requires_grad=False)
    manager = um.torch.manager_of(um.torch.offload(stack, manager=manager_of(24)))
    stack.weight._block.buffer.evict()
    before, x = manager.stats().bytes_to_device, torch.randn(3, COLUMNS, device=DEVICE)
    for chosen in range(12):
        expected = functional.linear(x, plain[chosen])
        assert torch.equal(functional.linear(x, stack.weight[chosen]), expected)
    assert manager.stats().bytes_to_device - before == 12 * PAGE
