"""Stream rules and allocators, with PyTorch and CuPy on a GPU."""

import gc
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from conftest import PAGE, manager_of, needs_gpu

import um

pytestmark = needs_gpu
torch = pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def dawdle():
    """Delays the current stream, so that a missing wait shows."""
    torch.cuda._sleep(100_000_000)


def evict_all(manager):
    for _ in manager.zeros((40, PAGE), "u1").chunks(mode="overwrite", stream=torch.cuda.Stream()):
        pass


@pytest.mark.parametrize("same_stream", [True, False])
@pytest.mark.parametrize("wrap", [torch.from_dlpack, lambda x: torch.as_tensor(x, device="cuda")])
def test_a_slow_torch_kernel_ends_before_its_pages_move(manager, wrap, same_stream):
    array, stream = manager.array(np.ones(PAGE, np.float32)), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        lease = array.lease("write", stream=stream if same_stream else None)
        dawdle()
        wrap(lease).add_(1)
        lease.release()
    evict_all(manager)
    assert (array.numpy() == 2).all()


@pytest.mark.parametrize("wrap", [torch.from_dlpack, lambda x: torch.as_tensor(x, device="cuda")])
def test_a_lease_ends_after_a_stream_that_its_tensor_has_recorded(manager, wrap):
    array, side = manager.array(np.ones(PAGE, np.float32)), torch.cuda.Stream()
    with array.lease("write") as lease:
        part = wrap(lease)[1:]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dawdle()
            part.add_(1)
        part.record_stream(side)
        del part
    assert (array.numpy()[1:] == 2).all()


@pytest.mark.parametrize("wrap", ["from_dlpack", "asarray"])
def test_a_consumer_waits_for_the_work_on_the_leases_stream(manager, cupy, wrap):
    array, first = manager.zeros(PAGE), torch.cuda.Stream()
    cupy.ones(4, "f4").__imul__(3)
    with array.lease("write", stream=first) as lease:
        with torch.cuda.stream(first):
            dawdle()
            torch.from_dlpack(lease).add_(1)
        with cupy.cuda.Stream(non_blocking=True):
            getattr(cupy, wrap)(lease).__imul__(3)
        gc.collect()
    assert (array.numpy() == 3).all()


@pytest.mark.parametrize("stream", ["null", "ptds"])
def test_cupy_sums_chunks_on_the_default_streams(manager, cupy, stream):
    array = manager.array(np.ones(10 * PAGE, np.float32))
    with getattr(cupy.cuda.Stream, stream) as current:
        sums = [cupy.from_dlpack(lease).sum() for lease in array.chunks(stream=current)]
        assert sum(map(int, sums)) == 10 * PAGE


def test_one_kernel_runs_over_more_than_the_budget(manager):
    array = manager.zeros((24, PAGE // 2), "bfloat16")
    with array.lease("write") as lease:
        torch.from_dlpack(lease).add_(1)
    with array.lease() as lease:
        assert torch.from_dlpack(lease).sum(dtype=torch.float64).item() == 12 * PAGE
    assert "in_place" in array.residency()


def test_the_torch_allocator_covers_the_backward_pass():
    with um.torch.allocator(manager=manager_of(16)) as manager:
        weight = torch.ones(8 * PAGE, device="cuda", requires_grad=True)
        total = weight.sum()
        before = manager.stats().in_place_maps
        (total * 2).backward()
    assert manager.stats().in_place_maps > before
    assert manager.stats().peak_resident_bytes <= 16 * PAGE
    assert (weight.grad == 2).all()


def test_the_cupy_allocator_spills_to_the_host(cupy):
    with um.cupy.allocator(manager=manager_of(16)) as manager:
        ones = cupy.ones(8 * PAGE, "f4")
    assert int(ones.sum()) == 8 * PAGE
    assert manager.stats().in_place_maps > 0


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_freed_blocks_are_given_back_before_the_host_is_used(framework):
    library = pytest.importorskip(framework)
    settings = {"device": "cuda"} if framework == "torch" else {}
    with getattr(um, framework).allocator(manager=manager_of(64)) as manager:
        for pages in range(20, 40, 2):
            ones = library.ones(pages * PAGE // 4, dtype=library.float32, **settings)
            assert float(ones[-1]) == 1
            del ones
    assert manager.stats().in_place_maps == manager.stats().host_bytes == 0


def test_the_torch_allocator_empties_its_cache_from_any_thread_and_on_leaving():
    with um.torch.allocator(manager=manager_of(64)) as manager:
        assert torch.cuda.memory._snapshot()["allocator_settings"]["release_lock_on_cudamalloc"]
        torch.ones(30 * PAGE, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        assert manager.stats().resident_bytes <= 2 * PAGE
        weight = torch.ones(1, device="cuda", requires_grad=True)
        total = weight.expand(7 * PAGE).sum()
        torch.ones(40 * PAGE, dtype=torch.uint8, device="cuda")
        weight.register_hook(lambda grad: grad + torch.ones(11 * PAGE, device="cuda")[0])
        total.backward()
        assert weight.grad.item() == 7 * PAGE + 1 and manager.stats().in_place_maps == 0
        del weight, total
    assert manager.stats().resident_bytes <= 2 * PAGE


def test_past_the_host_limit_the_allocators_raise(cupy):
    manager = manager_of(16, host_limit=4 * PAGE)
    with um.cupy.allocator(manager=manager), pytest.raises(um.OutOfMemoryError) as raised:
        cupy.empty(64 * PAGE, "u1")
    assert isinstance(raised.value, cupy.cuda.memory.OutOfMemoryError)
    with um.torch.allocator(manager=manager), pytest.raises(torch.OutOfMemoryError):
        torch.empty(64 * PAGE, device="cuda")


def test_other_threads_run_while_a_view_waits(manager):
    array, stream = manager.zeros(4), torch.cuda.Stream()
    with torch.cuda.stream(stream), array.lease("write", stream=stream):
        torch.cuda._sleep(2_000_000_000)
    reader = threading.Thread(target=array.numpy)
    reader.start()
    time.sleep(0.05)
    assert not stream.query()
    reader.join()
    assert stream.query()


def test_tensors_outlive_their_pool_their_manager_and_the_interpreter():
    program = """if True:
        import gc, sys, torch, um
        with um.torch.allocator("64MiB"):
            sys.kept = torch.ones(1 << 25, device="cuda")
        sys.model = um.torch.offload(torch.nn.Linear(4, 4), "64MiB")
        gc.collect()
        print(int(sys.kept.sum()))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{1 << 25}\n"), done.stderr
