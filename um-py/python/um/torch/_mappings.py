"""Which file a CPU tensor's bytes are in.

Loaders map their files, and a tensor that they have not converted still points into the mapping. So
its address says where it is, under whatever name and in whatever format it was saved.
"""

import bisect
import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch

_MAPPING = re.compile(
    rb"^(?P<start>\w+)-(?P<end>\w+) \S+ (?P<offset>\w+) \S+ \d+ +(?P<path>/.*)\n"
    rb"(?P<fields>(?:[A-Z].*\n)*)",
    re.MULTILINE,
)
# A write to a private mapping leaves a page of the process's own, in memory or in swap.
_WRITTEN = re.compile(rb"^(?:Anonymous|Swap): +[1-9]", re.MULTILINE)
_PIECE_BYTES = 16 << 20


@dataclass(frozen=True)
class _Mapping:
    start: int
    end: int
    path: Path
    offset: int
    written: bool


class MappedFiles:
    """The files that this process has mapped at one moment."""

    def __init__(self) -> None:
        self._mappings = [
            _Mapping(
                int(found["start"], 16),
                int(found["end"], 16),
                Path(os.fsdecode(found["path"])),
                int(found["offset"], 16),
                bool(_WRITTEN.search(found["fields"])),
            )
            for found in _MAPPING.finditer(Path("/proc/self/smaps").read_bytes())
        ]

    def find(self, data: torch.Tensor) -> tuple[Path, int] | None:
        """The file and offset that hold the same bytes as a uint8 tensor, if it maps them."""
        address = data.data_ptr()
        after = bisect.bisect(self._mappings, address, key=lambda mapping: mapping.start)
        if not data.is_cpu or after == 0:
            return None
        mapping = self._mappings[after - 1]
        # The name of a file that has been removed or replaced ends in "(deleted)".
        if address + len(data) > mapping.end or not mapping.path.is_file():
            return None
        place = mapping.path, mapping.offset + address - mapping.start
        return None if mapping.written and _differs(data, *place) else place


def _differs(data: torch.Tensor, path: Path, offset: int) -> bool:
    with path.open("rb") as file:
        file.seek(offset)
        pieces = data.split(_PIECE_BYTES)
        return any(file.read(len(piece)) != piece.numpy().tobytes() for piece in pieces)
