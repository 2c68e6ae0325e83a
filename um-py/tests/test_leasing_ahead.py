import copy
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ON_GPU, PAGE, manager_of

import um

torch = pytest.importorskip("torch")
nn = torch.nn

DEVICE = "cuda" if ON_GPU else "cpu"
LAYERS = 40
# A layer is a little over a page, so neighbours share one.
WIDTH = int((PAGE * 1.1 / 4) ** 0.5) // 8 * 8 + 8


def settled(pages):
    """A paged model that has run in order under this budget, and its plain twin."""
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for layer in plain:
        nn.init.orthogonal_(layer.weight)
    model = um.torch.offload(copy.deepcopy(plain), manager=manager_of(16))
    um.torch.manager_of(model).set_budget(pages * PAGE)
    for _ in range(16):
        run(model, range(LAYERS))
    return model, plain.to(DEVICE)


@torch.no_grad()
def run(model, order):
    x = torch.ones(1, WIDTH, device=DEVICE)
    for number in order:
        x = model[number](x)
    return x


def requests(model, order):
    um.torch.manager_of(model).synchronize()
    before = um.torch.manager_of(model).stats().requests
    run(model, order)
    return um.torch.manager_of(model).stats().requests - before


def test_weights_that_follow_each_other_share_a_lease():
    model, plain = settled(256)
    together = requests(model, range(LAYERS))
    singly = requests(model, reversed(range(LAYERS)))
    assert together < singly - LAYERS // 2
    assert torch.equal(run(model, range(LAYERS)), run(plain, range(LAYERS)))


def test_a_model_that_waits_for_the_link_leases_only_what_it_uses():
    model, _ = settled(256)
    assert requests(model, [0]) > 3
    for _ in range(8):
        for layer in model:
            layer.weight._part.evict()
        run(model, range(LAYERS))
    assert requests(model, [0]) <= 3


@pytest.mark.parametrize("order", [[0], [0, 1, 7, 8, 2], [3, 3, 3], range(39, -1, -1)])
def test_another_order_and_a_write_to_a_weight_leased_ahead(order):
    model, plain = settled(256)
    assert torch.equal(run(model, order), run(plain, order))
    with torch.no_grad():
        for each in (model, plain):
            for layer in each:
                layer.weight.mul_(2)
    assert torch.equal(run(model, range(8)), run(plain, range(8)))


def test_a_weight_that_is_being_written_stops_only_its_own_operation():
    model, plain = settled(256)
    lease = model[2].weight._block.site.lease(model[2].weight._part, "write")
    assert torch.equal(run(model, [0, 1]), run(plain, [0, 1]))
    with pytest.raises(um.ConflictError):
        run(model, [2])
    lease.release()


def test_a_deleted_model_leaves_no_lease():
    model, _ = settled(256)
    manager = um.torch.manager_of(model)
    requests(model, [0])
    del model
    gc.collect()
    assert manager.stats().resident_bytes == 0


def test_another_thread_writes_a_weight_of_the_run_that_is_in_use():
    model, plain = settled(256)
    x = torch.ones(4096, WIDTH, device=DEVICE)

    def double():
        with torch.no_grad():
            model[1].weight.mul_(2)

    for _ in range(10):
        for _ in range(16):
            run(model, range(LAYERS))
        um.torch.manager_of(model).synchronize()
        with ThreadPoolExecutor(1) as pool, torch.no_grad():
            written = pool.submit(double)
            while not written.done():
                model[0](x)
            written.result()
    assert torch.equal(run(model, [1]), run(plain, [1]) * 1024)


@pytest.mark.skipif(ON_GPU, reason="PyTorch cannot use CUDA after a fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_continue_a_run():
    model, _ = settled(256)
    requests(model, [0])
    if (child := os.fork()) == 0:
        try:
            run(model, [1])
        except um.DeviceError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("percent", "least"), [(79, 1 / 64), (90, 1 / 20)])
def test_runs_take_the_room_that_packing_leaves_and_move_no_page(percent, least):
    torch.manual_seed(0)
    layers, width = 300, int((PAGE / 2) ** 0.5) // 8 * 8
    with torch.device(DEVICE):
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        x = torch.zeros(1, width, dtype=torch.bfloat16)
    for layer in model:
        nn.init.normal_(layer.weight)
    pages = layers * width * width * 2 * percent // 100 // PAGE
    manager = manager_of(pages, pack="on")
    um.torch.offload(model.bfloat16(), manager=manager)
    with torch.no_grad():
        for _ in range(10):
            before = manager.stats()
            model(x)
        manager.synchronize()
        after = manager.stats()
        model[100](x)
    assert after.bytes_to_device - before.bytes_to_device < PAGE
    assert least * pages <= manager.stats().requests - after.requests <= pages / 12 + 2
