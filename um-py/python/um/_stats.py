"""Counters."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a manager, or the buffer behind an array, has done since it was made.

    An array counts faults, evictions, prefetches, in-place maps and bytes copied or resident.
    The two times are a manager's. They differ from run to run, so `==` leaves them out.
    """

    requests: int
    faults: int
    host_faults: int
    evictions: int
    prefetches: int
    prefetches_used: int
    prefetches_wasted: int
    in_place_maps: int
    bytes_to_device: int
    bytes_to_host: int
    bytes_between_devices: int
    resident_bytes: int
    peak_resident_bytes: int
    host_bytes: int
    pinned_bytes: int
    policy_errors: int
    ignored_hints: int
    packs: int = 0
    unpacks: int = 0
    bytes_saved_on_link: int = 0
    bytes_saved_on_device: int = 0
    bytes_saved_on_host: int = 0
    bytes_to_disk: int = 0
    bytes_from_disk: int = 0
    host_wait_seconds: float = field(default=0.0, compare=False)
    device_wait_seconds: float = field(default=0.0, compare=False)
