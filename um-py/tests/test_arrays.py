import gc
import subprocess
import sys
import threading

import numpy as np
import pytest
from conftest import PAGE, manager_of

import um


def test_an_array_larger_than_the_budget_survives_leases(manager):
    values = np.arange(10 * PAGE, dtype=np.int32).reshape(-1, 64)
    array = manager.array(values)
    assert sum(lease.shape[0] for lease in array.chunks(mode="write")) == len(values)
    np.testing.assert_array_equal(array.numpy(), values)
    stats = manager.stats()
    assert stats.bytes_to_device == stats.bytes_to_host == values.nbytes
    assert 0 < stats.peak_resident_bytes <= manager.budget()


@pytest.mark.parametrize("dtype", ["bool", "u1", "i2", "f2", "f4", "i8", "c16"])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (3, 0), (4, 3, 2)])
def test_every_shape_and_type_reaches_a_lease(sim, dtype, shape):
    values = np.arange(int(np.prod(shape))).reshape(shape).astype(dtype)
    with sim.array(values).lease() as lease:
        np.testing.assert_array_equal(np.from_dlpack(lease), values, strict=True)


def test_awkward_sources_are_copied_by_value(manager):
    values = np.arange(24, dtype=">f4").reshape(4, 6).T[::2]
    np.testing.assert_array_equal(manager.array(values), values)


def test_rows_are_parts_of_the_array(manager):
    array = manager.zeros((6, 2), "i4")
    array[1:3] = 7
    array[-1] = [1, 2]
    array[2:][0][1:] = 9
    assert array.numpy().tolist() == [[0, 0], [7, 7], [7, 9], [0, 0], [0, 0], [1, 2]]
    with pytest.raises(ValueError):
        array[:] = [1, 2, 3]
    assert array[1].numpy().tolist() == [7, 7]


def test_a_view_acts_as_an_array_until_it_ends(manager):
    array = manager.zeros(4)
    with array.write() as view:
        view[:2] = 1
        view += 1
        assert view.sum() == np.sum(view) == 6
    with pytest.raises(um.InvalidInputError, match="ended"):
        view[0]
    with array.read() as view, pytest.raises(ValueError, match="read-only"):
        view[0] = 5
    with array.overwrite() as view:
        assert not view.any()


def test_a_numpy_array_holds_its_view_and_its_manager():
    array = manager_of(16).array([1, 2, 3])
    with array.write() as view:
        kept = np.asarray(view)[1:]
    with pytest.raises(um.ConflictError, match="until it is deleted"):
        array.lease()
    del array
    gc.collect()
    assert kept.tolist() == [2, 3]


def test_an_export_holds_its_lease(sim):
    array = sim.zeros(8)
    with array.lease("write") as lease:
        exported = np.from_dlpack(lease)
        unused = lease.__dlpack__()
    exported += 1
    del exported
    with pytest.raises(um.ConflictError):
        array.read()
    del unused
    assert array.numpy().sum() == 8


def test_a_read_lease_exports_read_only(sim):
    with sim.zeros(8).lease() as lease:
        assert not np.from_dlpack(lease).flags.writeable


def test_an_ended_lease_refuses_every_use(manager):
    with manager.zeros(8).lease() as lease:
        assert lease.ptr % 256 == 0
    lease.release()
    for use in (lambda: lease.ptr, lease.__dlpack__, lease.__enter__):
        with pytest.raises(um.InvalidInputError, match="ended"):
            use()


def test_advice_and_moves_change_residency(manager):
    array = manager.zeros((4, PAGE), "u1")
    array[:3] = 1
    array[:2].prefetch()
    array[:1].advise("pin")
    array.evict()
    assert array.residency() == ["resident", "elsewhere", "elsewhere", "untouched"]
    array[:1].unadvise("pin")
    array[2:3].advise("preferred_location", "host")
    with array[2:3].lease():
        assert array.residency()[2] == "in_place"
    array.discard()
    assert not array.numpy().any()


def test_dataset_files_are_paged_as_they_are(sim, tmp_path):
    table = np.random.default_rng(0).random((3000, 33), np.float32)
    np.save(tmp_path / "t.npy", table)
    prefixes = np.full((len(table), 1), 33, np.int32).view(np.float32)
    np.hstack([prefixes, table]).tofile(tmp_path / "t.fvecs")
    (tmp_path / "t.raw").write_bytes(b"odd" + table.tobytes())
    raw = sim.map_file(tmp_path / "t.raw", table.shape, "f4", offset=3)
    for array in (sim.open(tmp_path / "t.npy"), sim.open(tmp_path / "t.fvecs"), raw):
        chunks = [np.from_dlpack(lease).copy() for lease in array.chunks(700)]
        np.testing.assert_array_equal(np.vstack(chunks), table)
        np.testing.assert_array_equal(array[17], table[17])
        with pytest.raises(um.ReadOnlyError):
            array.lease("write")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: um.Manager("lots"), um.InvalidInputError, "not a size"),
        (lambda m: um.Manager(0.5), TypeError, "10GiB"),
        (lambda m: um.Manager(-1), um.InvalidInputError, "budget"),
        (lambda m: um.Manager(policy="best"), um.InvalidInputError, "lru"),
        (lambda m: um.Manager(backend="tpu"), um.InvalidInputError, "sim"),
        (lambda m: m.zeros(3, object), um.InvalidInputError, "cannot use"),
        (lambda m: m.zeros((1 << 40, 1 << 40)), um.InvalidInputError, "size"),
        (lambda m: m.zeros(-3), um.InvalidInputError, "length"),
        (lambda m: m.zeros(3)[3], IndexError, "no row"),
        (lambda m: m.zeros(3)[::2], um.InvalidInputError, "step"),
        (lambda m: m.zeros(3).lease("rw"), um.InvalidInputError, "overwrite"),
        (lambda m: m.zeros(3).lease(stream="main"), TypeError, "stream"),
        (lambda m: m.zeros(3).lease(device=5), um.InvalidInputError, "device 5"),
        (lambda m: m.zeros(3).advise("pin", "host"), um.InvalidInputError, "device"),
        (lambda m: next(m.zeros(3).chunks(0)), um.InvalidInputError, "one row"),
        (lambda m: m.open("missing.npy"), um.InvalidInputError, "missing.npy"),
        (lambda m: m.set_budget(1), um.InvalidInputError, "too small"),
    ],
)
def test_bad_input_names_its_cause(manager, call, error, words):
    with pytest.raises(error, match=words):
        call(manager)


def test_threads_share_a_budget(sim):
    arrays = [sim.zeros(40_000, "i4") for _ in range(4)]

    def count(array):
        for _ in range(10):
            for lease in array.chunks(mode="write"):
                np.from_dlpack(lease)[:] += 1

    threads = [threading.Thread(target=count, args=(array,)) for array in arrays]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all((array.numpy() == 10).all() for array in arrays)


def test_exports_outlive_the_interpreter_and_need_no_framework():
    program = """if True:
        import sys, numpy as np, um
        array = um.Manager("1MiB", backend="sim").array([1.0, 2.0])
        sys.kept = np.from_dlpack(array.lease()), array.read().numpy(), array.lease().__dlpack__()
        del array
        print(sys.kept[0].sum(), "torch" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "3.0 False\n", "")
