"""Datasets as people hold them: any rank and type, archives, shards, columns, and in workers."""

import copy
import multiprocessing
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest

import um

ITEMS = np.arange(600, dtype=np.float32).reshape(100, 6)


def assert_holds(array, items):
    np.testing.assert_array_equal(array.numpy(), items, strict=True)
    np.testing.assert_array_equal(array.gather([-1, 0]).numpy(), items[[-1, 0]], strict=True)


@pytest.mark.parametrize(
    "code", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
)
def test_npy_of_any_numeric_type_and_rank(manager, tmp_path, code):
    for shape in (600,), (10, 3, 4, 5):
        items = ITEMS.reshape(shape).astype(code)
        np.save(path := tmp_path / f"{len(shape)}.npy", items)
        assert_holds(manager.open(path), items)
    np.save(tmp_path / "scalar.npy", items[0, 0, 0, 1])
    assert manager.open(tmp_path / "scalar.npy").numpy() == items[0, 0, 0, 1]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(manager, tmp_path, save):
    for number, part in enumerate(np.split(ITEMS, 2)):
        save(tmp_path / f"{number}.npz", x=part, y=part[:, 0].astype(int), names=["a"])
    assert_holds(manager.open(tmp_path), ITEMS)
    assert_holds(manager.open(tmp_path / "1.npz", "y"), ITEMS[50:, 0].astype(int))
    with pytest.raises(um.InvalidInputError, match=r'0\.npz: there is no tensor "z"'):
        manager.open(tmp_path, "z")


def test_a_folder_a_pattern_and_a_list_are_one_table(manager, tmp_path):
    for number, part in enumerate(np.array_split(ITEMS, 40)):
        np.save(tmp_path / f"part_{number}.npy", part)
    np.save(tmp_path / "part_40.npy", np.array([]))
    (tmp_path / "part_41.npy").touch()
    (tmp_path / "README.md").write_text("Vectors")
    (tmp_path / "metadata.parquet").write_text("PAR1")
    for where in tmp_path, str(tmp_path / "part_*"), sorted(tmp_path.glob("*.npy")):
        assert_holds(manager.open(where), ITEMS)
    np.save(tmp_path / "part_7.npy", ITEMS.astype(float))
    with pytest.raises(um.InvalidInputError, match=r"part_7\.npy has rows .* type f64"):
        manager.open(tmp_path)


def test_a_files_array_pickles_until_the_file_changes(manager, tmp_path):
    np.save(tmp_path / "a.npy", ITEMS)
    part = manager.open(tmp_path / "a.npy")[10:][5:20]
    for same in pickle.loads(pickle.dumps(part)), copy.deepcopy(part), copy.copy(part):
        assert same.manager is manager
        assert_holds(same, ITEMS[15:30])
    raw = manager.map_file(tmp_path / "a.npy", 6, "f4", 128)
    assert_holds(pickle.loads(pickle.dumps(raw)), ITEMS[0])
    pickled = pickle.dumps(part)
    np.save(tmp_path / "a.npy", ITEMS[1:])
    with pytest.raises(um.FileError, match=r"a\.npy has changed"):
        pickle.loads(pickled)
    assert copy.copy(manager.zeros(3)).shape == (3,)
    with pytest.raises(TypeError, match="numpy"):
        pickle.dumps(manager.zeros(3))


def test_a_new_process_reads_a_pickled_array(manager, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", ITEMS)
    table = manager.open(tmp_path / "a.npz")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        rows = pool.apply_async(operator.getitem, (table, [7, 3])).get(120)
    np.testing.assert_array_equal(rows, ITEMS[[7, 3]])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_array_is_a_dataset_for_forked_workers(manager, tmp_path):
    torch = pytest.importorskip("torch")
    np.save(tmp_path / "a.npy", ITEMS)
    loader = torch.utils.data.DataLoader(
        manager.open(tmp_path / "a.npy"), 30, num_workers=2, multiprocessing_context="fork"
    )
    np.testing.assert_array_equal(torch.cat(list(loader)), ITEMS)


@pytest.fixture
def pa():
    pytest.importorskip("pyarrow.parquet")
    return pytest.importorskip("pyarrow")


def write(pa, path, **columns):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        return pa.parquet.write_table(table, path, row_group_size=30)
    options = pa.ipc.IpcWriteOptions(compression="zstd" if path.suffix == ".feather" else None)
    new = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
    with new(path, table.schema, options=options) as writer:
        writer.write_table(table, 30)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "ipc", "feather"])
def test_columns(manager, tmp_path, pa, suffix):
    cubes = ITEMS.reshape(100, 2, 3)
    for number, rows in (10, slice(70, 100)), (9, slice(70)), (8, slice(0)):
        write(
            pa,
            tmp_path / f"train-{number}.{suffix}",
            text=pa.array(["a"] * 100)[rows],
            id=pa.array(range(100))[rows],
            odd=pa.array(np.arange(100) % 2 == 1)[rows],
            lists=pa.array(list(ITEMS))[rows],
            fixed=pa.array(list(ITEMS), pa.list_(pa.float32(), 6))[rows],
            nested=pa.array(cubes.tolist(), pa.large_list(pa.list_(pa.float64())))[rows],
            tensors=pa.FixedShapeTensorArray.from_numpy_ndarray(cubes)[rows],
        )
    for name, items in {
        "id": np.arange(100),
        "odd": np.arange(100) % 2 == 1,
        "lists": ITEMS,
        "fixed": ITEMS,
        "nested": cubes.astype(float),
        "tensors": cubes,
    }.items():
        assert_holds(manager.open(tmp_path, name), items)
    for name, cause in (None, "tensor="), ("x", "no column 'x'.*'fixed'"), ("text", "holds string"):
        with pytest.raises(um.InvalidInputError, match=f"train-9.*{cause}"):
            manager.open(tmp_path, name)
    pieces = manager.open(tmp_path, "lists")._source[0].pieces
    assert all(path.endswith(suffix) for path, _, _ in pieces) == (suffix in ("arrow", "ipc"))


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize(
    ("last", "cause"),
    [([1.0], "ragged: row 40 has a list of 1"), (None, "row 40 is null"), ([1, None], "row 40 ho")],
)
def test_bad_rows_are_named(manager, tmp_path, pa, suffix, last, cause):
    write(pa, tmp_path / f"a.{suffix}", id=range(41), x=[[1.0, 2.0]] * 40 + [last])
    with pytest.raises(um.InvalidInputError, match=f"a.{suffix}: .*{cause}"):
        manager.open(tmp_path)


def test_bad_columnar_files_are_named(manager, tmp_path, pa):
    write(pa, tmp_path / "a.parquet", x=[[1.0, 2.0]])
    write(pa, tmp_path / "b.parquet", x=[[1.0]])
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    for names, cause in [
        (["a.parquet", "b.parquet"], r"disagree: .*b\.parquet has rows of shape \(1,\)"),
        (["a.parquet", "c.npy"], "disagree in format"),
        (["cut.parquet"], r"cut\.parquet"),
        (["none.arrow"], r"none\.arrow"),
    ]:
        with pytest.raises(um.InvalidInputError, match=cause):
            manager.open([tmp_path / name for name in names])


def test_a_folder_that_datasets_saved(manager, tmp_path, pa):
    write(pa, tmp_path / "data-00000-of-00001.arrow", x=[1, 2])
    write(pa, tmp_path / "cache-0af3.arrow", x=[2])
    assert_holds(manager.open(tmp_path), np.array([1, 2]))
    write(pa, tmp_path / "data.parquet", x=[1, 2])
    with pytest.raises(um.InvalidInputError, match=r"both \.arrow and \.parquet"):
        manager.open(tmp_path)


def test_a_missing_pyarrow_is_named():
    program = "import sys, um; sys.modules['pyarrow'] = None; um.Manager('64MiB').open('a.parquet')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "a.parquet needs the package pyarrow" in done.stderr
