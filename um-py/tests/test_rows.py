"""Rows by index: on the host, gathered on the device, and leased."""

import numpy as np
import pytest

import um

INDICES = [
    [5, 0, 5, -1, 2999],
    [],
    range(10, 0, -3),
    np.array([[1, 2], [2998, 3]], np.uint16),
    np.arange(3000)[::-7],
    np.arange(3000) % 11 == 0,
    np.array([7]),
]


@pytest.fixture
def items():
    return np.arange(3000 * 5 * 37, dtype=np.int32).reshape(3000, 5, 37)


@pytest.mark.parametrize("indices", INDICES)
def test_a_list_gives_the_rows_as_numpy_would(manager, items, indices):
    table = manager.array(items)
    for got in table[indices], table.gather(indices).numpy():
        assert isinstance(got, np.ndarray)
        np.testing.assert_array_equal(got, items[indices], strict=True)
    np.testing.assert_array_equal(table[9:][[0, -1]], items[9:][[0, -1]])


@pytest.mark.parametrize("indices", INDICES)
def test_assigning_to_a_list_of_rows(manager, items, indices):
    table = manager.array(items)
    values = -np.arange(items[indices].size).reshape(items[indices].shape)
    table[indices] = items[indices] = values
    np.testing.assert_array_equal(table.numpy(), items)


def test_rows_of_one_item_of_none_and_after_a_prefix(manager, tmp_path):
    np.testing.assert_array_equal(manager.array([4, 5, 6])[[2, 0]], [6, 4])
    empty = manager.zeros((3, 0))
    assert empty[[1, 1]].shape == empty.gather([1, 1]).shape == (2, 0)
    rows = np.array([[2, 10, 11], [2, 20, 21], [2, 30, 31]], np.int32)
    rows.tofile(tmp_path / "a.fvecs")
    table = manager.open(tmp_path / "a.fvecs")
    for indices in [2, 0], [[1], [2]]:
        for got in table[indices], table.gather(indices).numpy():
            np.testing.assert_array_equal(got.view(np.int32), rows[:, 1:][indices], strict=True)


def test_a_gather_fills_an_array_that_is_given(manager, items):
    table, out = manager.array(items), manager.zeros((2, 5, 37), "int32")
    assert table.gather([9, 8], out=out) is out
    with pytest.raises(um.InvalidInputError, match=r"\(3, 5, 37\)"):
        table.gather([1, 2, 3], out=out)
    with pytest.raises(um.InvalidInputError, match="float32"):
        table.gather([1, 2], out=manager.zeros((2, 5, 37)))
    np.testing.assert_array_equal(out.numpy(), items[[9, 8]])


def test_a_lease_by_index_moves_only_the_pages_of_its_rows(manager, items):
    table = manager.array(items)
    with table.lease("write", rows=[2999, 3]) as lease:
        assert lease.shape == items.shape
        if manager.backend == "sim":
            np.from_dlpack(lease)[[2999, 3]] += 1
            items[[2999, 3]] += 1
    assert 0 < table.stats().bytes_to_device <= 2 * manager.page_size
    np.testing.assert_array_equal(table.numpy(), items)
    with pytest.raises(um.InvalidInputError, match="read or write"):
        table.lease("overwrite", rows=[0])


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 3000], "no row 3000 among 3000; it is index 1"),
        ([-3001, 0], "no row -3001"),
        (np.array([2**64 - 1], np.uint64), "no row 18446744073709551615"),
        ([2**70], "at most 64 bits"),
        ([1.0], "float64"),
        ([True, False], "mask"),
    ],
)
def test_a_bad_index_is_named(manager, items, indices, message):
    table = manager.array(items)
    for use in table.__getitem__, table.gather, lambda rows: table.lease(rows=rows):
        with pytest.raises(IndexError, match=message):
            use(indices)


def test_a_tensor_is_a_list_too(manager, items):
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(manager.array(items)[torch.tensor([4, 2])], items[[4, 2]])
