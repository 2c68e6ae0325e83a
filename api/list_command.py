"""The flags of every subcommand, read from its help, and the JSON fields of small real runs."""

import json
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from places import PROGRAMS, ROOT

SMALL = "--backend sim --budget 1MiB"
# Between them these print every field. The last case of `bench` fails, for its `error`.
RUNS = [
    f"run knn --data rows.fbin --queries rows.fbin -k 1 {SMALL}",
    f"run kmeans --data rows.fbin -k 1 {SMALL}",
    f"run sweep --size 64KiB --record sweep.umtrace {SMALL}",
    f"run gather --size 64KiB --rows 10 {SMALL}",
    f"run matmul --n 8 {SMALL}",
    "replay sweep.umtrace",
    f"bench {SMALL} --warm-up 0 --passes 1 --dir missing --only "
    "kmeans-1.25,fits,lease,small-buffers,file-ring",
    "doctor",
    "doctor --check sim",
]


def _flags(words: list[str]) -> Iterator[str]:
    text = subprocess.check_output([PROGRAMS / "um", *words, "-h"], text=True)
    command = " ".join(["um", *words])
    for argument in re.findall(r"^  (<\S+>)", text, re.M):
        yield f"{command} {argument}"
    for line in text.splitlines():
        if flag := re.match(r" +((-\w, )?--[\w-]+( <\S+>)?)", line):
            choices = re.search(r" \[possible values: .*?]", line)
            yield f"{command} {flag[1]}{choices[0] if choices else ''}"
    for name in re.findall(r"^  ([a-z][\w-]*) ", text, re.M):
        if name != "help":
            yield from _flags([*words, name])


def _fields(value: object, path: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield f"{path}.{name}"
            yield from _fields(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner, f"{path}[]")


def surface() -> list[str]:
    lines = set(_flags([]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.fbin").write_bytes(struct.pack("<2I2f", 2, 1, 0, 1))
        # The stand-in driver and a mock of NVML give `doctor` the same cards on any machine.
        driver = subprocess.check_output([PROGRAMS / "um-standin"], text=True).strip()
        nvml = ["-shared", "-fPIC", "-o", "libnvidia-ml.so.1", str(ROOT / "um-cli/tests/nvml.c")]
        subprocess.run(["cc", *nvml], cwd=folder, check=True)
        variables = {"LD_LIBRARY_PATH": f"{driver}:{folder}", "UM_STANDIN": "memory=8MiB"}
        for run in RUNS:
            command = [str(PROGRAMS / "um"), *run.split(), "--json"]
            done = subprocess.run(command, cwd=folder, env=variables, capture_output=True)
            if not done.stdout:
                raise SystemExit(f"um {run}: {done.stderr.decode()}")
            name = re.sub(r" (--(?!check)|sweep\.|sim).*", "", run)
            lines |= {f"um {name} --json {field}" for field in _fields(json.loads(done.stdout))}
    return sorted(lines)
