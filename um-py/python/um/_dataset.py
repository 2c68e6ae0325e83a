"""Finding the bytes of a dataset in its files, and finding them again in another process."""

import os
import pathlib
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike

from . import _core
from ._errors import FileError, InvalidInputError
from ._layout import Layout

Path = str | PathLike[str]
# A file, an offset in it and a length.
Piece = tuple[str, int, int]

_COLUMNAR = ["parquet", "pq", "arrow", "feather", "ipc"]


def _identity(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


@dataclass(frozen=True)
class Source:
    """The pieces of files behind a read-only array, and how those files looked when it was made."""

    pieces: tuple[Piece, ...]
    identities: tuple[tuple[str, object], ...]
    # Keeps the temporary file of a converted dataset open.
    owner: object = field(default=None, compare=False)

    @staticmethod
    def of(pieces: Sequence[tuple[Path, int, int]], owner: object = None) -> "Source":
        whole = tuple((str(pathlib.Path(at).absolute()), start, size) for at, start, size in pieces)
        paths = dict.fromkeys(path for path, _, _ in whole)
        return Source(whole, tuple((path, _identity(path)) for path in paths), owner)

    def __reduce__(self) -> tuple[type["Source"], tuple[object, ...]]:
        return Source, (self.pieces, self.identities)

    def check(self) -> None:
        for path, identity in self.identities:
            if _identity(path) == identity:
                continue
            if path.startswith("/proc/"):
                raise FileError(
                    "the array was converted to a temporary file, which has gone with the array "
                    "that was pickled; open the dataset again"
                )
            raise FileError(f"{path} has changed or gone since the array was opened")


class Converted:
    """A file with no name, for rows that cannot be paged as they are stored."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, items: memoryview) -> Piece:
        offset = self._file.tell()
        try:
            self._file.write(items)
            self._file.flush()
        except OSError as error:
            raise FileError(f"cannot write a converted column ({error}); set TMPDIR") from error
        # With the process's number in it, this name serves its children too.
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}", offset, items.nbytes


def _listed(where: Path | Sequence[Path]) -> list[Path]:
    return [where] if isinstance(where, str | PathLike) else list(where)


def _shards(paths: list[Path], formats: list[str] | None) -> list[str]:
    """The files of these formats, or of um's own; none if the paths do not name one such table."""
    try:
        found = [os.fspath(path) for path in _core.find_shards(paths, formats)]
    except InvalidInputError:
        return []
    columnar = [path.rpartition(".")[2].lower() in _COLUMNAR for path in found]
    if any(columnar) and not all(columnar):
        one, other = found[columnar.index(True)], found[columnar.index(False)]
        raise InvalidInputError(f"the shards disagree in format: {one} and {other}")
    return found if all(columnar) == bool(formats) else []


def _without_caches(paths: list[str]) -> list[str]:
    """`datasets` leaves changed copies of a table beside its shards."""
    names = [pathlib.Path(path) for path in paths]
    saved = any(name.match("data-*.arrow") for name in names)
    return [str(name) for name in names if not (saved and name.match("cache-*.arrow"))]


def find(where: Path | Sequence[Path], tensor: str | None) -> tuple[Source, Layout]:
    """Reads the headers of a dataset, and converts what cannot be paged as it is."""
    paths = _listed(where)
    if columnar := _shards(paths, _COLUMNAR):
        # Vectors often lie beside their metadata, and only a name can mean one of its columns.
        native = _shards(paths, None)
        if not native or (tensor and not native[0].lower().endswith((".npz", ".safetensors"))):
            return _open_column(_without_caches(columnar), tensor)
    elif not _shards(paths, None) and any(_shards(paths, [one]) for one in _COLUMNAR):
        # There are several formats of columns, and this says which.
        _core.find_shards(paths, _COLUMNAR)
    table, layout = open_native(paths, tensor)
    return Source.of(table.pieces(), table), layout


def open_native(where: Path | Sequence[Path], tensor: str | None) -> tuple[_core.Dataset, Layout]:
    """Reads the headers of a dataset in one of um's own formats."""
    table = _core.Dataset(_listed(where), tensor)
    dtype, shape, prefix = table.layout()
    return table, Layout.of(shape, dtype or "bfloat16", prefix)


def _open_column(paths: list[str], name: str | None) -> tuple[Source, Layout]:
    try:
        from ._columns import open_column
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "pyarrow":
            raise
        message = f"reading {paths[0]} needs the package pyarrow: pip install pyarrow"
        raise ModuleNotFoundError(message, name="pyarrow") from error
    converted = Converted()
    pieces, layout = open_column(paths, name, converted.append)
    return Source.of(pieces, converted), layout
