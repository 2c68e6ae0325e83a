"""Arrays that outgrow the host limit: spilled, or at home in a file that they write."""

import pickle

import numpy as np
import pytest
from conftest import PAGE, manager_of

import um

VALUES = np.arange(100 * PAGE // 4, dtype="u4").reshape(-1, 5, 16)


def test_an_array_spills_and_comes_back(tmp_path):
    manager = manager_of(16, host_limit=8 * PAGE, spill_dir=tmp_path)
    array = manager.array(VALUES)
    for _ in array.chunks(mode="write"):
        pass
    array[3:] = VALUES[3:] + 1
    assert (array[:3].numpy() == VALUES[:3]).all()
    assert (array[3:].numpy() == VALUES[3:] + 1).all()
    stats = manager.stats()
    assert min(stats.bytes_to_disk, stats.bytes_from_disk) > VALUES.nbytes
    assert stats.host_bytes <= 8 * PAGE and not list(tmp_path.iterdir())
    with pytest.raises(um.InvalidInputError, match="absent"):
        manager_of(16, spill_dir=tmp_path / "absent")


def test_with_no_disk_a_refused_assignment_changes_nothing():
    array = manager_of(16, host_limit=8 * PAGE).zeros(VALUES.shape, "u4")
    with pytest.raises(um.OutOfMemoryError, match="spill"):
        array[:] = 1
    assert not array.numpy().any()


@pytest.mark.parametrize("shape", [(40, 1 << 18), (2, 5 << 20)])
def test_a_long_assignment_near_the_host_limit_is_whole_or_refused(shape):
    manager = um.Manager("32MiB", page_size="2MiB", host_limit="44MiB")
    values = np.arange(10 << 20, dtype="u4").reshape(shape)
    first, second = (manager.zeros(shape, "u4") for _ in range(2))
    first[:] = values
    with pytest.raises(um.OutOfMemoryError, match="limit"):
        second[:] = 1
    assert (first.numpy() == values).all() and not second.numpy().any()


def test_a_new_npy_file_is_numpys_and_can_be_updated(tmp_path):
    manager, path = manager_of(16, host_limit=8 * PAGE), tmp_path / "result.npy"
    array = manager.create(path, VALUES.shape, "u4")
    array[:] = VALUES
    array.flush()
    assert (np.load(path) == VALUES).all()
    with pytest.raises(um.ConflictError, match="in use"):
        manager.open(path, writable=True)
    with pytest.raises(TypeError, match="read-only"):
        pickle.dumps(array)
    del array
    manager.open(path, writable=True)[[7, 2]] = 0
    expected = VALUES.copy()
    expected[[7, 2]] = 0
    assert (manager.open(path).numpy() == expected).all()


def test_other_names_give_plain_files(manager, tmp_path):
    path = tmp_path / "result.bin"
    manager.create(path, 4, "bfloat16")[:] = np.uint16([1, 2, 3, 4])
    manager.map_file(path, 2, "u2", offset=2, writable=True)[:] = [8, 9]
    assert np.fromfile(path, "u2").tolist() == [1, 8, 9, 4]


def test_what_cannot_be_written_is_refused(manager, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones(3))
    with pytest.raises(um.InvalidInputError, match=r"a\.npz.*cannot be updated"):
        manager.open(tmp_path / "a.npz", writable=True)
    with pytest.raises(um.InvalidInputError, match="no bfloat16"):
        manager.create(tmp_path / "b.npy", 3, "bfloat16")
    assert not (tmp_path / "b.npy").exists()
