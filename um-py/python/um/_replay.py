"""Replaying a trace under built-in policies and policies written in Python."""

import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike

from . import _core, _numbers
from ._dataset import Path
from ._numbers import Size, optional_count, optional_size


class Policy(ABC):
    """Chooses which page leaves a full device. Pages are numbered from 0 in order of first use.

    A request for a resident page is a `hit`. Any other is a `miss`; then, while the device is
    full, `victim` and `remove`; then `insert`.
    """

    def configure(self, capacity: int, depth: int, seed: int) -> None:  # noqa: B027
        """Called first, and whenever the capacity changes."""

    def locate(self, page: int, buffer: int, offset: int) -> None:  # noqa: B027
        """The page lies `offset` pages into `buffer`. In a trace, buffer 0 holds all ids."""

    def will_write(self, page: int) -> None:  # noqa: B027
        """The request whose `hit` or `miss` comes next writes the page."""

    def mark_dirty(self, page: int, dirty: bool) -> None:  # noqa: B027
        """A resident page became dirty, or clean again. Each is clean when it is inserted."""

    def hit(self, page: int) -> None:  # noqa: B027
        """A resident page was requested."""

    def miss(self, page: int) -> None:  # noqa: B027
        """A page that is not resident was requested."""

    @abstractmethod
    def insert(self, page: int) -> None:
        """The page became resident."""

    def prefetched(self, page: int) -> None:
        """The page became resident ahead of any request."""
        self.insert(page)

    @abstractmethod
    def victim(self, evictable: Callable[[int], bool]) -> int | None:
        """Names a resident page that is `evictable`, or None. It stays until `remove`."""

    @abstractmethod
    def remove(self, page: int) -> None:
        """The page is no longer resident."""

    def forget(self, page: int) -> None:  # noqa: B027
        """The page was freed, and its number may be given to another."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The counts of one policy at one capacity, which is in pages.

    `modelled_seconds` is a card's time only with pages of 2 MiB or more, as a card has.
    `step_seconds` is the modelled time of one steady step, for a whole program that has such steps.
    `reading` says in one line how the trace was read.
    """

    policy: str
    capacity: int
    requests: int
    misses: int
    evictions: int
    bytes_to_device: int
    bytes_to_host: int
    modelled_seconds: float
    page_bytes: int
    prefetch: str
    prefetches: int
    prefetches_used: int
    prefetches_wasted: int
    policy_errors: int
    remaps: int = 0
    step_seconds: float | None = None
    reading: str = field(default="", compare=False)


Maker = Callable[[], Policy]
Column = str | int


def _candidate(policy: str | Maker) -> tuple[str, Maker | None]:
    if isinstance(policy, str):
        return policy, None
    if not callable(policy):
        raise TypeError(f"a policy is a name, or a class to make one for each run, not {policy!r}")
    return getattr(policy, "__name__", "custom"), policy


def _flag(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def replay(
    trace: Path | Iterable[int],
    policy: str | Maker | Sequence[str | Maker] = (),
    capacity: Size | Sequence[Size] = (),
    *,
    prefetch: str | None = None,
    page_size: Size | None = None,
    depth: int | None = None,
    seed: int | None = None,
    warm_up: int | str | None = None,
    format: str | None = None,
    column: Column | Sequence[Column] | None = None,
    addresses: bool = False,
    keys: str | None = None,
    base: int | None = None,
    unit: Size | None = None,
    size: Column | None = None,
    size_unit: Size | None = None,
    count: Column | None = None,
    repeat: Column | None = None,
    op: Column | None = None,
    ops: str | None = None,
    ignore: Column | Sequence[Column] | None = None,
    header: int | None = None,
    separator: str | None = None,
    calibration: Path | None = None,
    report: Path | None = None,
    timeline: Path | None = None,
) -> list[Outcome]:
    """Plays a recording, a trace file or page ids under each policy at each capacity.

    A policy is a built-in one's name or a subclass of `Policy`, whose exceptions come out of this
    call. A capacity is pages (122), a size ("64MiB") or a share ("50%"). The other arguments and
    all defaults are those of the `um replay` command.
    """
    policies = policy if isinstance(policy, Sequence) and not isinstance(policy, str) else [policy]
    capacities = capacity if isinstance(capacity, list | tuple | range) else [capacity]
    path, pages = (trace, ()) if isinstance(trace, str | PathLike) else (None, trace)
    if addresses and keys is not None:
        raise TypeError("pass addresses or keys, not both")
    flags = {
        "format": format,
        "column": column,
        "keys": "addresses" if addresses else keys,
        "base": base,
        "unit": unit,
        "size": size,
        "size-unit": size_unit,
        "count": count,
        "repeat": repeat,
        "op": op,
        "ops": ops,
        "ignore": ignore,
        "header": header,
        "separator": separator,
    }
    plan = {
        "path": path,
        "pages": [_numbers.count(page, "a page id") for page in pages],
        "policies": [_candidate(each) for each in policies],
        "capacities": [str(each) for each in capacities],
        "prefetch": prefetch,
        "page_size": optional_size(page_size, "page_size"),
        "depth": optional_count(depth, "depth"),
        "seed": optional_count(seed, "seed"),
        "warm_up": None if warm_up is None else str(warm_up),
        "flags": [(name, _flag(value)) for name, value in flags.items() if value is not None],
        "calibration": calibration,
        "report": report,
        "timeline": timeline,
    }
    outcomes, reading, notes = _core.replay(plan)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return [Outcome(**fields, reading=reading) for fields in json.loads(outcomes)]
