"""Laying groups out in buffers: back to back, so that no page is wasted, and each one aligned."""

from pathlib import Path

from ._block import Block, Site
from ._weights import ALIGNMENT, Group

# Small weights are kept on the device, as plain tensors. Norms and biases are half of a model's
# operations on weights, and are seldom declared in the order of their use.
_SMALL_BYTES = 128 << 10
_SMALL_SHARE_OF_BUDGET = 64


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def _smallest(groups: list[Group], room: int) -> list[Group]:
    chosen = []
    for group in sorted(groups, key=lambda group: group.nbytes):
        room -= _round_up(group.nbytes, ALIGNMENT)
        if room < 0 or group.nbytes > _SMALL_BYTES:
            break
        chosen.append(group)
    return chosen


def pack(site: Site, groups: list[Group]) -> tuple[dict[Group, Block], int]:
    """An unfilled block for each group, and the device memory that all of them take together."""
    core, page = site.manager._core, site.manager.page_size
    small = dict.fromkeys(_smallest(groups, core.budget(site.index) // _SMALL_SHARE_OF_BUDGET))
    large = [group for group in groups if group not in small]
    blocks: dict[Group, Block] = {}

    in_memory = [*small, *(group for group in large if not group.file)]
    footprint = _round_up(sum(_round_up(group.nbytes, ALIGNMENT) for group in in_memory), page)
    buffer, at = core.alloc(footprint), 0
    for group in in_memory:
        blocks[group] = Block(site, buffer.part(at, at + group.nbytes), group in small)
        at += _round_up(group.nbytes, ALIGNMENT)

    for path, run in _aligned_runs(large):
        first, end = run[0][0], max(offset + group.nbytes for offset, group in run)
        buffer = core.map_file(path, first, end - first)
        footprint += _round_up(end - first, page)
        for offset, group in run:
            part = buffer.part(offset - first, offset - first + group.nbytes)
            blocks[group] = Block(site, part, False, group.file)
    return blocks, footprint


def _aligned_runs(groups: list[Group]) -> list[tuple[Path, list[tuple[int, Group]]]]:
    """Runs of tensors in a file that are all aligned if the first is.

    A mapped range starts on a page of the device whatever its offset in the file. So one range for
    each run aligns every tensor, and most files are one run.
    """
    runs: list[tuple[Path, list[tuple[int, Group]]]] = []
    placed = [(*group.file, group) for group in groups if group.file]
    for path, offset, group in sorted(placed, key=lambda place: place[:2]):
        if not runs or runs[-1][0] != path or (offset - runs[-1][1][0][0]) % ALIGNMENT:
            runs.append((path, []))
        runs[-1][1].append((offset, group))
    return runs
