#!/usr/bin/env python3
"""Times PyTorch and CuPy on um beside their plain runs, and checks that the results are equal.

    pip install . torch transformers accelerate cupy-cuda13x
    python benches/frameworks.py
    python benches/frameworks.py --cases fits 80 experts --rounds 9

It needs a GPU with 32 GB and no network, and allocates no managed memory. Decoding uses models of
Llama-2-7B's and OLMoE's shapes with random bf16 weights, and reports the median round. The unpacked
floor is the larger of the plain time and the weights beyond the budget over the link's rate, both
measured here. Each family runs in a process of its own, so that a failure in one leaves the others.
"""

import argparse
import faulthandler
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from reporting import against, attempt, say

import um

FAMILIES = {
    "dense": [
        *("operation", "fits", "80", "50", "files80"),
        *("unpacked80", "unpacked50", "accelerate80", "accelerate50"),
    ],
    "experts": ["experts", "accelerate-experts"],
    "torch": ["torch"],
    "cupy": ["cupy"],
}
CASES = [case for cases in FAMILIES.values() for case in cases]

# A program gives its results, the milliseconds of a steady step, and its peak in bytes.
Program = Callable[[], tuple[list[float], float, int]]


def timed_steps(step: Callable[[], float], count: int) -> tuple[list[float], float]:
    """Each step's result, and the median time of those after the first two."""
    results, times = [], []
    for _ in range(count):
        start = time.perf_counter()
        results.append(step())
        times.append(1e3 * (time.perf_counter() - start))
    return results, statistics.median(times[2:])


def train() -> tuple[list[float], float, int]:
    import torch
    from torch import nn

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(4096, 4096), nn.GELU())))
        inputs, targets = torch.randn(2, 512, 4096)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    losses, ms = timed_steps(step, 12)
    sums = [weight.sum().item() for weight in model.parameters()]
    peak = torch.cuda.max_memory_reserved()
    return losses + sums, ms, peak


def diffuse() -> tuple[list[float], float, int]:
    import cupy

    cells = cupy.arange(1 << 26, dtype=cupy.float32)
    fields = [cupy.sin(cells * (number + 1)) for number in range(8)]

    def step() -> float:
        for field in fields:
            field[1:-1] = (field[:-2] + field[2:]) * 0.25 + field[1:-1] * 0.5
        return sum(float((field * field).sum()) for field in fields)

    energies, ms = timed_steps(step, 12)
    peak = cupy.get_default_memory_pool().total_bytes()
    cupy.get_default_memory_pool().free_all_blocks()
    return energies, ms, peak


def unchanged(name: str, program: Program, allocator: Callable[..., Any]) -> bool:
    expected, plain_ms, peak = program()
    say(f"{name}, plain: {plain_ms:.2f} ms a step, peak {peak / 1e9:.2f} GB")

    def under(budget: int) -> bool:
        with allocator(manager=um.Manager(budget, backend="cuda")) as manager:
            results, ms, _ = program()
        stats, fits = manager.stats(), budget > peak
        ratio = against(ms / plain_ms, 1.05) if fits else f"{ms / plain_ms:.1f}x"
        say(
            f"{name}, peak at {peak / budget:.2f}x the budget: {ms:.2f} ms a step, {ratio}; "
            f"results equal: {results == expected}; {stats.peak_resident_bytes / 1e9:.2f} GB of "
            f"{budget / 1e9:.2f} on the device, {stats.in_place_maps} pages mapped in place"
        )
        within = 0 < stats.peak_resident_bytes <= budget
        return results == expected and within and fits == (stats.in_place_maps == 0)

    budgets = {"fitting": peak * 5 // 4, "oversubscribed": peak * 2 // 3}
    return all([attempt(f"{name} {how}", partial(under, size)) for how, size in budgets.items()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--tokens", type=int, default=20, help="the first eight are not timed")
    parser.add_argument("--rounds", type=int, default=5, help="turns of the plain model and um's")
    parser.add_argument("--limit", type=int, default=240, help="seconds for each process")
    parser.add_argument("--rehearse", action="store_true", help="decode a tiny model on sim")
    parser.add_argument("--family", choices=FAMILIES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tokens < 10 or options.rounds < 1:
        parser.error("give at least 10 tokens and one round")

    if options.family is None:
        chosen = [name for name, cases in FAMILIES.items() if set(cases) & set(options.cases)]
        command = [sys.executable, *sys.argv, "--family"]
        codes = {name: subprocess.run([*command, name]).returncode for name in chosen}
        say("exit codes:", codes)
        return int(any(codes.values()))
    faulthandler.enable()
    faulthandler.dump_traceback_later(options.limit, exit=True)
    options.cases = [case for case in FAMILIES[options.family] if case in options.cases]
    if options.family == "torch":
        return int(not unchanged("training", train, um.torch.allocator))
    if options.family == "cupy":
        return int(not unchanged("CuPy", diffuse, um.cupy.allocator))
    import decoding

    return int(not getattr(decoding, options.family)(options))


if __name__ == "__main__":
    sys.exit(main())
