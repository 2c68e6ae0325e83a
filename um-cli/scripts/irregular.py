#!/usr/bin/env python3
"""Times the bfs and stencil workloads at twice the budget, beside all resident and all in place.

    python um-cli/scripts/irregular.py target/release/um [--backend cuda] [--budget-mib N]

Each figure is the median of the passes after those that warm up. Every run checks its own result.
"""

import argparse
import json
import statistics
import subprocess
from typing import Any

# The flag that counts a workload's passes, how many um gets, and how many of those warm up.
WORKLOADS = {"bfs": ("--searches", 3, 1), "stencil": ("--iters", 9, 5)}
# A baseline needs one pass to warm up, and a stencil in place takes seconds for each.
BASELINE = 2, 1


def um(program: str, *arguments: str) -> Any:
    command = [program, *arguments, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def link_seconds(link: dict[str, float], moved: int) -> float:
    """The least time in which the link takes this many bytes in and as many out."""
    return moved / min(link["to_device"], link["to_host"], link["both_ways"] / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time bfs and stencil beside their baselines.")
    parser.add_argument("um")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--budget-mib", type=int, default=2048)
    parser.add_argument("--only", choices=WORKLOADS)
    args = parser.parse_args()
    budget = args.budget_mib << 20
    for name in [args.only] if args.only else WORKLOADS:
        flag, *paged = WORKLOADS[name]
        run = ["run", name, "--backend", args.backend, "--size", str(2 * budget)]
        seconds = {}
        paged_ways = {"um": ["--budget", str(budget)]}
        # A search takes one lease of all the edges, so it packs nothing.
        if name == "stencil":
            paged_ways["packing off"] = [*paged_ways["um"], "--pack", "off"]
        for way, settings in {
            **paged_ways,
            "all in place": ["--budget", str(budget), "--access", "in-place"],
            "all resident": ["--budget", str(3 * budget)],
        }.items():
            count, warm_up = paged if way in paged_ways else BASELINE
            report = um(args.um, *run, flag, str(count), *settings)
            passes = report["pass_seconds"]
            seconds[way] = statistics.median(passes[warm_up:])
            listed = ", ".join(f"{1e3 * one:.1f}" for one in passes)
            print(f"{name}, {way}: {1e3 * seconds[way]:.1f} ms a pass ({listed})", flush=True)
        print(f"{name}: {seconds['all in place'] / seconds['um']:.2f} times as fast as in place")
        if name == "stencil" and (link := um(args.um, "doctor")["link"]):
            floor = max(seconds["all resident"], link_seconds(link, report["data_bytes"] - budget))
            print(f"{name}: {seconds['um'] / floor:.2f} times its floor of {1e3 * floor:.1f} ms")


if __name__ == "__main__":
    main()
