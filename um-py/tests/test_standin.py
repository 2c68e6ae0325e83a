"""Stream rules on the stand-in driver, which runs queued work only when something waits for it.

LD_LIBRARY_PATH=$(cargo run -q -p um-standin) pytest um-py/tests/test_{standin,arrays,replay}.py
"""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ON_GPU, PAGE, manager_of

import um
import um._hooks

driver = ctypes.CDLL("libcuda.so.1") if ON_GPU else None
pytestmark = pytest.mark.skipif(
    not hasattr(driver, "um_standin_marker"), reason="needs the stand-in driver"
)


def call(name, *arguments):
    wide = (ctypes.c_uint64(each) if type(each) is int else each for each in arguments)
    assert getattr(driver, name)(*wide) == 0, name


def made_by(name, *arguments):
    handle = ctypes.c_uint64()
    call(name, ctypes.byref(handle), *arguments)
    return handle.value


@pytest.fixture
def streams(manager):
    call("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))
    yield [made_by("cuStreamCreate", 1) for _ in range(2)]
    problems = ctypes.create_string_buffer(4096)
    driver.um_standin_problems(0, problems, ctypes.c_size_t(len(problems)))
    assert problems.value == b""


@pytest.mark.parametrize("export", ["dlpack", "dlpack on a framework's stream", "interface"])
def test_both_streams_work_is_ordered_and_kept(manager, streams, monkeypatch, export):
    own, consumer = streams
    if export != "dlpack":
        cuda = SimpleNamespace(get_current_stream=lambda _: SimpleNamespace(ptr=consumer))
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    array = manager.zeros(PAGE, "u1")
    with array.lease("write", stream=own) as lease:
        call("cuMemsetD8Async", address := lease.ptr, 1, PAGE, own)
        if export == "interface":
            exported = lease.__cuda_array_interface__
            assert (exported["data"], exported["stream"]) == ((address, False), own)
        else:
            exported = lease.__dlpack__(stream=consumer)
        call("cuMemsetD8Async", address, 2, PAGE // 2, consumer)
    del exported
    array.evict()
    np.testing.assert_array_equal(array.numpy(), np.repeat([2, 1], PAGE // 2))


def test_the_default_stream_is_exported_as_1(manager):
    with manager.zeros(4).lease() as lease:
        assert lease.__dlpack_device__() == (2, 0)
        assert lease.__cuda_array_interface__["stream"] == 1


def test_the_exported_hooks_allocate_from_the_manager():
    manager = manager_of(2, devices=[1], host_limit=4 * PAGE)
    um._hooks.serve(manager)
    size, pointer = ctypes.c_size_t, ctypes.c_void_p
    alloc = ctypes.CFUNCTYPE(pointer, size, ctypes.c_int, pointer)
    alloc = alloc(um._hooks.address("um_torch_alloc"))
    assert alloc(3 * PAGE, 1, None)
    assert (manager.stats().resident_bytes, manager.stats().in_place_maps) == (2 * PAGE, 1)
    assert alloc(64 * PAGE, 1, None) is None
    assert "limit" in um._hooks.last_error()
