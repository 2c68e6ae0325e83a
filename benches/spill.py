"""Times a read-write sweep of four times the budget and the host limit, beside the plain disk.

    python3 benches/spill.py target/release/um FOLDER --budget 1GiB --host-limit 1GiB

The plain time is that of reading all of the data in order and then writing it in place, past the
system's cache. It is taken before and after the sweep, and the shorter one counts. Some virtual
disks are much faster with huge pages, so it is taken with ordinary memory and with those.
"""

import argparse
import json
import mmap
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

BLOCK = 16 << 20
MEMORIES = {"ordinary memory": mmap.MADV_NOHUGEPAGE, "huge pages": mmap.MADV_HUGEPAGE}
UNITS = {"MiB": 1 << 20, "GiB": 1 << 30}


def size(text: str) -> int:
    return int(text[:-3]) * UNITS[text[-3:]]


def plain_seconds(folder: Path, nbytes: int, advice: int) -> tuple[float, float]:
    """The time to read this many bytes, and to write them."""
    block = mmap.mmap(-1, BLOCK, mmap.MAP_PRIVATE)
    block.madvise(advice)
    block.write(os.urandom(BLOCK))
    file = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT, 0o600)

    def timed(call: Callable[..., int]) -> float:
        started = time.perf_counter()
        for offset in range(0, nbytes, BLOCK):
            assert call(file, [block], offset) == BLOCK
        return time.perf_counter() - started

    try:
        timed(os.pwritev)  # so that the blocks exist, as the spill file's do in a steady pass
        return timed(os.preadv), timed(os.pwritev)
    finally:
        os.close(file)


def run(command: list[str]) -> tuple[dict[str, Any], int]:
    """The report, and the most memory that the process held, with shared pages counted once."""
    with tempfile.TemporaryFile() as out:
        process, peak = subprocess.Popen(command, stdout=out), 0
        while process.poll() is None:
            try:
                found = re.search(
                    r"Pss:\s*(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                )
            except OSError:
                continue
            peak = max(peak, int(found[1]) << 10 if found else 0)
            time.sleep(0.25)
        if process.returncode != 0:
            raise SystemExit(process.returncode)
        out.seek(0)
        return json.load(out), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("um", help="the um command")
    parser.add_argument("folder", type=Path, help="a folder on the disk")
    parser.add_argument("--budget", type=size, default="1GiB", help="in MiB or GiB")
    parser.add_argument("--host-limit", type=size, default="1GiB", help="in MiB or GiB")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--passes", type=int, default=4)
    args = parser.parse_args()

    nbytes = 4 * (args.budget + args.host_limit)
    flags = {
        "size": nbytes,
        "budget": args.budget,
        "host-limit": args.host_limit,
        "spill-dir": args.folder,
        "backend": args.backend,
        "passes": args.passes,
    }
    sweep = [args.um, "run", "sweep", "--write", "--json"]
    _, idle = run([*sweep, "--backend", args.backend, "--size=4MiB", "--passes=3000"])
    before = {name: plain_seconds(args.folder, nbytes, how) for name, how in MEMORIES.items()}
    report, peak = run(sweep + [f"--{name}={value}" for name, value in flags.items()])

    steady = statistics.median(report["pass_seconds"][1:])
    share = report["stats"]["bytes_from_disk"] / args.passes / nbytes
    allowed = args.host_limit + (args.budget if report["backend"] == "sim" else 0)
    passes = ", ".join(f"{each:.2f}" for each in report["pass_seconds"])
    print(f"{nbytes >> 20} MiB on {report['backend']}, in pages of {report['page_bytes']} bytes")
    print(f"passes: {passes} s, with the right checksum; each moves {share:.2f} of the data")
    for name, how in MEMORIES.items():
        read, write = min(before[name], plain_seconds(args.folder, nbytes, how), key=sum)
        print(
            f"plain, with {name}: read {nbytes / read / 1e6:.0f} MB/s, "
            f"write {nbytes / write / 1e6:.0f} MB/s; a steady pass takes "
            f"{steady / (share * (read + write)):.2f} of that time for its bytes"
        )
    print(f"memory: {peak >> 20} MiB of {allowed >> 20}; a run with no data holds {idle >> 20}")


if __name__ == "__main__":
    main()
