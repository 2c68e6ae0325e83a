#!/usr/bin/env python3
"""Times `um replay` beside libCacheSim, and checks how it scales with the length of the trace.

    pip install numpy libcachesim
    cargo build --release -p um-cli
    python benches/replay_vs_libcachesim.py

Both programs read the same oracleGeneral file of Zipf(1.0) requests. Times are CPU seconds, the
best of some rounds. um's cover its whole process; libCacheSim's cover only its replay call, at the
faster of two hash table sizes. libCacheSim is GPL, so it runs as a separate program.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

PEER_CLASSES = {
    "fifo": "FIFO",
    "sieve": "Sieve",
    "clock": "Clock",
    "lru": "LRU",
    "arc": "ARC",
    "belady": "Belady",
    "s3fifo": "S3FIFO",
    "lirs": "LIRS",
}

PEER = """
import json, sys, time
import libcachesim as lcs
name, path, capacity, power = sys.argv[1:]
start = time.process_time()
cache = getattr(lcs, name)(int(capacity), hashpower=int(power))
ratio, _ = cache.process_trace(lcs.TraceReader(path, lcs.TraceType.ORACLE_GENERAL_TRACE))
print(json.dumps([time.process_time() - start, ratio]))
"""

# A child's peak memory starts from its parent's, so a small process in between takes the measure.
MEASURE = """
import json, resource, subprocess, sys
outcome = json.loads(subprocess.check_output(sys.argv[1:]))[0]
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
ratio = outcome["misses"] / outcome["requests"]
print(json.dumps([usage.ru_utime + usage.ru_stime, ratio, usage.ru_maxrss / 1024]))
"""


@dataclass(order=True)
class Timing:
    seconds: float
    miss_ratio: float
    peak_mib: float = 0.0


def write_trace(path: Path, ids: np.ndarray) -> None:
    """Writes oracleGeneral records with true next uses, which the peer's Belady relies on."""
    layout = [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")]
    records = np.zeros(len(ids), dtype=layout)
    records["id"], records["size"], records["next"] = ids, 1, -1
    order = np.argsort(ids, kind="stable")
    repeats = ids[order[1:]] == ids[order[:-1]]
    records["next"][order[:-1][repeats]] = order[1:][repeats] + 1
    records.tofile(path)


def zipf(requests: int, pages: int) -> np.ndarray:
    random = np.random.default_rng(1)
    weights = np.cumsum(1.0 / np.arange(1, pages + 1))
    ranks = np.searchsorted(weights, random.random(requests) * weights[-1])
    return np.asarray(random.permutation(pages)[ranks] + 1)


def timed(program: str, *arguments: object) -> Timing:
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return Timing(*json.loads(subprocess.check_output(command).splitlines()[-1]))


def time_um(um: Path, trace: Path, policy: str, capacity: int) -> Timing:
    return timed(MEASURE, um, "replay", trace, "--policy", policy, "--capacity", capacity, "--json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--um", type=Path, default=Path(__file__).parents[1] / "target/release/um")
    parser.add_argument("--requests", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hashed-ids", action="store_true", help="scatter the ids over 64 bits")
    args = parser.parse_args()
    rounds, millions, capacity = range(args.rounds), args.requests / 1e6, args.requests // 100

    with tempfile.TemporaryDirectory() as folder:
        trace, short, long = (Path(folder, name) for name in ("zipf", "short", "long"))
        ids = zipf(args.requests, args.requests // 10)
        if args.hashed_ids:
            ids = ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        write_trace(trace, ids)
        print("policy   um M/s  peer M/s  ratio  um misses  peer misses")
        for policy, name in PEER_CLASSES.items():
            ours, theirs = [], []
            for _ in rounds:
                ours.append(time_um(args.um, trace, policy, capacity))
                theirs += [timed(PEER, name, trace, capacity, power) for power in (18, 20)]
            um, peer = min(ours), min(theirs)
            print(
                f"{policy:7} {millions / um.seconds:7.1f} {millions / peer.seconds:9.1f}"
                f" {peer.seconds / um.seconds:6.1f} {um.miss_ratio:10.2%} {peer.miss_ratio:12.2%}",
                flush=True,
            )
        auto = min(time_um(args.um, trace, "auto", capacity) for _ in rounds)
        print(f"auto    {millions / auto.seconds:7.1f} {auto.miss_ratio:27.2%}")

        # The long trace repeats the short one, so both have the same pages.
        write_trace(short, ids[: args.requests // 5])
        long.write_bytes(short.read_bytes() * 10)
        print("\nten times the trace: time ratio, peak MiB before and after")
        for policy in ("lru", "auto", "belady"):
            once, tenfold = (
                min(time_um(args.um, path, policy, capacity) for _ in rounds)
                for path in (short, long)
            )
            print(
                f"{policy:7} {tenfold.seconds / once.seconds:7.1f}"
                f" {once.peak_mib:7.1f} {tenfold.peak_mib:7.1f}"
            )


if __name__ == "__main__":
    main()
