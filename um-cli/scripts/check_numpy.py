#!/usr/bin/env python3
"""Checks `um run knn` and `um run kmeans` on one tensor against NumPy in float64.

    check_numpy.py target/release/um model.safetensors --backend sim

The tensor defaults to the word embeddings of sentence-transformers/all-MiniLM-L6-v2. With no file,
that model is downloaded, which needs huggingface_hub. `--extract` writes a file that holds the
tensor's first 10,000 rows, which checks the same way.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TENSOR = "embeddings.word_embeddings.weight"
TYPES = {"U8": "u1", "F16": "<f2", "BF16": "<u2", "F32": "<f4", "F64": "<f8"}
QUERIES, NEIGHBORS, CLUSTERS, ITERATIONS = 40, 10, 40, 4
TOLERANCE = 1e-9
EXTRACTED_ROWS = 10_000

Table = NDArray[np.float64]


def read_tensor(path: Path, name: str) -> tuple[dict[str, Any], bytes]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        if name not in header:
            sys.exit(f"{path} has no tensor {name}; choose one with --tensor")
        start, end = header[name]["data_offsets"]
        file.seek(start, 1)
        return header[name], file.read(end - start)


def write_tensor(path: Path, name: str, info: dict[str, Any], data: bytes) -> None:
    rows, *rest = info["shape"]
    kept = min(rows, EXTRACTED_ROWS)
    info, data = {**info, "shape": [kept, *rest]}, data[: len(data) // rows * kept]
    header = json.dumps({name: {**info, "data_offsets": [0, len(data)]}}).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def widen(info: dict[str, Any], data: bytes) -> Table:
    values = np.frombuffer(data, TYPES[info["dtype"]]).reshape(info["shape"])
    if info["dtype"] == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float64)


def distances(table: Table, points: Table) -> Table:
    """For each point, its squared distance to each row. Blocks keep the gaps in cache."""
    out = np.empty((len(points), len(table)))
    for start in range(0, len(table), 256):
        for point, row in zip(points, out, strict=True):
            gaps = table[start : start + 256] - point
            row[start : start + 256] = np.einsum("ij,ij->i", gaps, gaps)
    return out


def lloyd(table: Table) -> tuple[list[int], float]:
    centres = table[:CLUSTERS].copy()
    for _ in range(ITERATIONS):
        squares = distances(table, centres)
        labels = squares.argmin(axis=0)
        for cluster in np.unique(labels):
            centres[cluster] = table[labels == cluster].mean(axis=0)
    counts: list[int] = np.bincount(labels, minlength=CLUSTERS).tolist()
    return counts, float(squares.min(axis=0).sum())


def um_run(args: argparse.Namespace, *workload: object) -> Any:
    data = [] if "--data" in workload else ["--data", args.file, "--tensor", args.tensor]
    paging = ["--backend", args.backend, "--budget", args.budget, "--json"]
    command = [str(word) for word in (args.um, "run", *workload, *data, *paging)]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(f"exit status {done.returncode} from: {' '.join(command)}")
    report = json.loads(done.stdout)
    stats, budget = report["stats"], report["budget_bytes"]
    print(f"{workload[0]} on {report['backend']}: {report['seconds']:.3f} s, {stats}")
    if stats["peak_resident_bytes"] > budget:
        sys.exit(f"it held more than its budget of {budget} bytes")
    return report["result"]


def verdict(what: str, same: bool, found: Any, expected: Any) -> bool:
    scale = np.maximum(expected, np.finfo(np.float64).tiny)
    error = float(np.max(np.abs(np.subtract(found, expected)) / scale))
    print(f"  {what} {'equal' if same else 'DIFFER'}; relative error {error:.1e}")
    return same and error < TOLERANCE


def check_knn(args: argparse.Namespace, table: Table) -> bool:
    random = np.random.default_rng(0)
    queries = table[random.choice(len(table), QUERIES)]
    queries[::2] += random.normal(scale=table.std(), size=queries[::2].shape)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "queries.npy")
        np.save(path, queries)
        found = um_run(args, "knn", "--queries", path, "-k", NEIGHBORS)
    squares = distances(table, queries)
    rows = np.argsort(squares, axis=1, kind="stable")[:, :NEIGHBORS]
    expected = np.take_along_axis(squares, rows, axis=1)
    same = found["neighbors"] == rows.tolist()
    return verdict("neighbours", same, found["distances"], expected)


def check_kmeans(args: argparse.Namespace, table: Table) -> bool:
    found = um_run(args, "kmeans", "-k", CLUSTERS, "--iters", ITERATIONS)
    counts, inertia = lloyd(table)
    return verdict("counts", found["counts"] == counts, found["inertia"], inertia)


def check_cosine(args: argparse.Namespace, table: Table, kind: str) -> bool:
    """Over two shards of the first rows, scaled to an integer type."""
    part = table[:4000] if kind.startswith("i") else np.abs(table[:4000])
    rows = (part * (np.iinfo(kind).max / 2 / np.abs(part).max())).astype(kind)
    lengths = np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)
    units = rows / np.where(lengths > 0, lengths, 1)
    with tempfile.TemporaryDirectory() as folder:
        for number, shard in enumerate(np.array_split(rows, 2)):
            np.save(Path(folder, f"rows_{number}.npy"), shard)
        np.save(query := Path(folder, "query.npy"), table[-1])
        out = Path(folder, "out.npz")
        shared = ["--data", Path(folder, "rows_*"), "--metric", "cosine", "--output", out]
        small = argparse.Namespace(**{**vars(args), "budget": "64MiB"})
        um_run(small, "knn", "--queries", query, *shared)
        nearest = dict(np.load(out))
        inertia = um_run(small, "kmeans", "-k", CLUSTERS, *shared)["inertia"]
        clusters = dict(np.load(out))
    gaps = 1 - units @ table[-1] / np.linalg.norm(table[-1])
    order = np.argsort(gaps, kind="stable")[:NEIGHBORS]
    same = np.array_equal(nearest["neighbors"], [order])
    found = verdict(f"{kind} neighbours", same, 1 + nearest["distances"], 1 + gaps[order])
    gaps = 1 - units @ clusters["centers"].T
    same = np.allclose(gaps[np.arange(len(gaps)), clusters["labels"]], gaps.min(1), 0, TOLERANCE)
    same &= np.allclose(np.linalg.norm(clusters["centers"], axis=1).max(), 1)
    return verdict(f"{kind} labels", same, inertia, gaps.min(1).sum()) and found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("um", type=Path, help="the um binary")
    parser.add_argument("file", type=Path, nargs="?", help="a .safetensors file")
    parser.add_argument("--tensor", default=TENSOR)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--budget", default="50%")
    parser.add_argument(
        "--extract", type=Path, metavar="OUT", help="write its first rows to OUT, and stop"
    )
    args = parser.parse_args()
    if args.file is None:
        hub = import_module("huggingface_hub")
        args.file = Path(hub.hf_hub_download(MODEL, "model.safetensors"))

    info, data = read_tensor(args.file, args.tensor)
    if args.extract:
        write_tensor(args.extract, args.tensor, info, data)
        return
    table = widen(info, data)
    cosines = [check_cosine(args, table, kind) for kind in ("i1", "i2", "u4", "i8")]
    if not all([check_knn(args, table), check_kmeans(args, table), *cosines]):
        sys.exit("um and NumPy disagree")
    print("um agrees with NumPy")


if __name__ == "__main__":
    main()
