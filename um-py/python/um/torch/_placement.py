"""Laying groups out in buffers: back to back, so that no page is wasted, and each one aligned."""

from collections import defaultdict
from pathlib import Path

from ._block import Block
from ._site import Site, expert_bytes
from ._weights import Group

# Of CUDA's own allocations. cuBLAS may choose other kernels for less, and round differently.
ALIGNMENT = 256
# Small weights are kept on the device, as plain tensors. Norms and biases are half of a model's
# operations on weights, and are seldom declared in the order of their use.
SMALL_BYTES = 128 << 10
_SMALL_SHARE_OF_BUDGET = 64


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def alignment(expert: int, page: int) -> int:
    """A stack of experts starts a page, so that each of them spans as few as it can."""
    return page if expert >= page // 2 else ALIGNMENT


def _expert_bytes_of(group: Group) -> int:
    weight = group.members[0][0]
    return expert_bytes(weight.slots[0][0], weight.get())


def _alignment_of(group: Group, page: int) -> int:
    return alignment(_expert_bytes_of(group), page)


def _smallest(groups: list[Group], room: int) -> list[Group]:
    chosen = []
    for group in sorted(groups, key=lambda group: group.nbytes):
        room -= round_up(group.nbytes, ALIGNMENT)
        if room < 0 or group.nbytes > SMALL_BYTES:
            break
        chosen.append(group)
    return chosen


def lay_out(site: Site, groups: list[Group]) -> tuple[dict[Group, Block], int]:
    """A block for each group, and the device memory that all of them take together.

    Blocks that are neither in files nor shelved have yet to be filled.
    """
    core, page = site.manager._core, site.manager.page_size
    small = dict.fromkeys(_smallest(groups, core.budget(site.index) // _SMALL_SHARE_OF_BUDGET))
    large = [group for group in groups if group not in small]

    offsets, end = {}, 0
    for group in [*small, *(group for group in large if not (group.file or group.shelved))]:
        offsets[group] = round_up(end, _alignment_of(group, page))
        end = offsets[group] + group.nbytes
    buffer = core.alloc(round_up(end, page))
    blocks = {
        group: Block(site, buffer, at, group.nbytes, small=group in small)
        for group, at in offsets.items()
    }
    for group in large:
        if shelved := group.shelved:
            blocks[group] = Block(site, shelved.whole, shelved.start, group.nbytes)

    # A mapped range starts on a page of the device whatever its offset in the file. So one range
    # aligns all the tensors whose offsets have one remainder, and most files need only one.
    ranges: dict[tuple[Path, int, int], list[tuple[int, Group]]] = defaultdict(list)
    for group in large:
        if group.file:
            (path, offset), unit = group.file, _alignment_of(group, page)
            ranges[path, unit, offset % unit].append((offset, group))
    for (path, _, _), placed in ranges.items():
        first = min(offset for offset, _ in placed)
        end = max(offset + group.nbytes for offset, group in placed)
        buffer = core.map_file(path, first, end - first)
        for offset, group in placed:
            blocks[group] = Block(site, buffer, offset - first, group.nbytes)
    for group, block in blocks.items():
        block.expert_bytes = _expert_bytes_of(group)
    return blocks, page * len({each for block in blocks.values() for each in block.pages()})
