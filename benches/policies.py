#!/usr/bin/env python3
"""Compares the misses of `auto` with those of the best other built-in policy, and with Belady's.

    pip install numpy
    cargo build --release -p um-cli
    python benches/policies.py FOLDER

Each file in the folder is a trace that `um replay` reads with no flags. Generated mixtures are
played too. Every trace runs at 5, 15, 35 and 60% of its distinct pages, from a cold start. If the
folder has an `expected.tsv`, whose first columns are a trace's name and a capacity in pages, those
cases are also set against Belady's optimum.
"""

import argparse
import csv
import json
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int64]
SHARES = ["5%", "15%", "35%", "60%"]
NOT_RIVALS = {"auto", "belady", "nvidia"}


class Mixer:
    """Draws request streams, of sizes that vary with the seed."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def about(self, size: int) -> int:
        return int(size * 2 ** self.random.uniform(-1, 1))

    def zipf(self, pages: int, skew: float, count: int) -> Pages:
        weights = np.cumsum(np.arange(1, pages + 1) ** -skew)
        return np.asarray(np.searchsorted(weights, self.random.random(count) * weights[-1]))

    def loop(self, pages: int, count: int) -> Pages:
        return np.arange(count) % pages

    def drift(self, window: int, uses: int, count: int) -> Pages:
        """A working set that slides, in which each page is used about `uses` times."""
        return (
            np.arange(count) // uses
            + self.random.binomial(8, 0.5, count) * window // 8
            + (self.random.integers(0, window // 8, count))
        )

    def fashions(self, pages: int, count: int) -> Pages:
        """Pages of skewed popularity, each of which appears at some time and then fades."""
        drawn = self.zipf(pages, 0.7, count)
        born, life = self.random.random(pages), self.random.lognormal(-3.5, 1, pages)
        return drawn[np.argsort(born[drawn] + self.random.exponential(life[drawn]))]

    def files(self, files: int, count: int) -> Pages:
        """Whole files of up to 64 pages, of skewed popularity, each read from its start."""
        sizes = self.random.integers(1, 65, files)
        drawn = self.zipf(files, 0.8, count // 32)
        return np.concatenate([64 * file + np.arange(sizes[file]) for file in drawn])

    def interleave(self, *streams: Pages, burst: int = 1) -> Pages:
        """Streams on pages of their own that take random turns, of `burst` requests each."""
        times = [
            np.sort(self.random.random(len(each) // burst + 1)).repeat(burst)[: len(each)]
            for each in streams
        ]
        return self.chain(*streams)[np.argsort(np.concatenate(times), kind="stable")]

    def chain(self, *streams: Pages) -> Pages:
        return np.concatenate([each * len(streams) + at for at, each in enumerate(streams)])

    def mixtures(self) -> Iterator[tuple[str, Pages]]:
        about, zipf, loop, mix = self.about, self.zipf, self.loop, self.interleave
        n = 100_000
        yield "loop+hot", mix(loop(about(2000), n), zipf(about(400), 0, about(n // 2)))
        yield "loop+hot, long", mix(loop(about(1000), 4 * n), zipf(about(300), 0.5, 2 * n))
        yield "loop+zipf", mix(loop(about(3000), n // 2), zipf(about(5000), 0.9, n))
        yield "loop+zipf, large", mix(loop(about(20_000), 2 * n), zipf(about(30_000), 0.8, 2 * n))
        yield "two loops", mix(loop(about(500), n // 2), loop(about(3000), n), burst=20)
        yield "zipf+scan", mix(zipf(about(4000), 0.8, n), np.arange(about(n // 8)), burst=500)
        yield "zipf, flat", zipf(about(5000), 0.5, n)
        yield "zipf, large", zipf(about(60_000), 1.0, 3 * n)
        yield "drift", self.drift(about(1000), about(16), n)
        yield "drift+zipf", mix(self.drift(about(800), about(10), n), zipf(about(4000), 0.9, n))
        yield "drift+loop", mix(self.drift(about(500), about(20), n), loop(about(2000), n // 2))
        yield "fashions", self.fashions(about(20_000), 2 * n)
        yield "files", self.files(about(300), n)
        yield "moving zipf", self.chain(*(zipf(about(2000), 0.9, about(n // 5)) for _ in range(6)))
        parts = [loop(about(1500), n // 4), zipf(about(4000), 0.9, n // 4)]
        parts += [self.drift(about(600), 12, n // 4), self.files(about(100), n // 4)]
        yield "phases, twice", np.tile(self.chain(*parts), 2)


def replay(um: Path, trace: Path, policies: str, capacities: Iterable[str]) -> list[dict[str, int]]:
    """The misses of each policy, for each capacity."""
    command = [str(um), "replay", str(trace), "--json", "--policy", policies]
    printed = subprocess.check_output([*command, "--capacity", ",".join(capacities)])
    misses: dict[int, dict[str, int]] = defaultdict(dict)
    for outcome in json.loads(printed):
        misses[outcome["capacity"]][outcome["policy"]] = outcome["misses"]
    return list(misses.values())


def against_the_best(um: Path, title: str, traces: dict[str, Path]) -> None:
    print(f"\n{title:24}" + "".join(f"{share:>7}{'':10}" for share in SHARES))
    ratios = []
    for name, trace in traces.items():
        row = f"{name:24}"
        for misses in replay(um, trace, "all", SHARES):
            fewest, best = min((misses[rival], rival) for rival in misses.keys() - NOT_RIVALS)
            ratios.append(misses["auto"] / fewest)
            row += f"{ratios[-1]:7.3f} {best:9}"
        print(row, flush=True)
    print(
        f"{len(ratios)} cases: {sum(ratio <= 1.02 for ratio in ratios)} within 2% of the best,"
        f" geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}"
    )


def against_belady(um: Path, table: Path, traces: dict[str, Path]) -> None:
    capacities = defaultdict(set)
    for name, capacity, *_ in list(csv.reader(table.read_text().splitlines(), delimiter="\t"))[1:]:
        capacities[name].add(capacity)
    print("\nover Belady's misses")
    ratios = []
    for name, listed in capacities.items():
        cases = replay(um, traces[name], "auto,belady", sorted(listed, key=int))
        ratios += [misses["auto"] / misses["belady"] for misses in cases]
        print(f"{name:24}" + "".join(f"{ratio:7.3f}" for ratio in ratios[-len(cases) :]))
    print(f"{len(ratios)} cases: geometric mean {geometric_mean(ratios):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", help="traces to play beside the mixtures")
    parser.add_argument("--um", type=Path, default=Path(__file__).parents[1] / "target/release/um")
    parser.add_argument("--seed", type=int, default=0, help="picks the mixtures")
    args = parser.parse_args()

    if args.folder:
        files = sorted(path for path in args.folder.iterdir() if path.is_file())
        traces = {p.name.split(".")[0]: p for p in files if p.suffix not in {".md", ".tsv"}}
        against_the_best(args.um, "traces", traces)
        if (table := args.folder / "expected.tsv").exists():
            against_belady(args.um, table, traces)
    with tempfile.TemporaryDirectory() as folder:
        traces = {}
        for name, pages in Mixer(args.seed).mixtures():
            traces[name] = Path(folder, f"{len(traces)}.txt")
            traces[name].write_text("".join(f"{page}\n" for page in pages.tolist()))
        against_the_best(args.um, "mixtures", traces)


if __name__ == "__main__":
    main()
