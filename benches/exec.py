"""Runs the programs of tests/exec under `um exec` on a GPU: their results, and their times.

    exec.py UM results [NAME...]    every small program, under --check at half its peak
    exec.py UM exact [NAME...]      large programs, paged, with deterministic algorithms: equal bits
    exec.py UM times [NAME...]      the large programs: plain, when they fit, and at their budgets

It prints a line for each run, and exits with 1 if a result is wrong.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any

TESTS = Path(__file__).resolve().parent.parent / "tests" / "exec"
MIB = 1 << 20
STOPPED = 125
LIMIT_SECONDS = float(os.environ.get("LIMIT_SECONDS", 200))

SMALL = [
    *(
        "compiled",
        "reduce_overhead",
        "graph_trees",
        "captured",
        "jax",
        "ranks",
        "nccl",
        "data_loader",
    ),
    *("llama", "llama_foreach", "llama_7b", "mixtral", "generate", "resnet"),
    *("convolutions", "lstm", "graph_network", "torch_arrays", "batched_solve"),
    *("cupy_stencil", "cupy_arrays", "cupy_concatenate"),
]
# About two thirds of each one's peak. `generate` is only timed when it fits.
BUDGETS = {
    "llama": "17200MB",
    "llama_7b": "24GiB",
    "llama_foreach": "7500MB",
    "resnet": "15600MB",
    "mixtral": "10700MB",
    "cupy_stencil": "7700MB",
    "generate": None,
}
# What users pick today, on the models of `llama` and `llama_7b`.
PEERS = ["save_on_cpu", "fsdp_7b"]
STEPS = {"llama_7b": 6, "generate": 30}
# Runs are recorded at these, so that replay has to predict the others.
OTHER_BUDGETS = {
    "llama": "21500MB",
    "llama_7b": "40GiB",
    "llama_foreach": "9400MB",
    "resnet": "19500MB",
    "mixtral": "13400MB",
    "cupy_stencil": "9600MB",
}
# 1.25 times what exceeds the budget.
HOST_LIMITS = {"llama_7b": "37290MB"}
ALSO_UNPACKED = ["llama", "llama_7b"]


@dataclass
class Run:
    status: int
    output: str
    errors: str
    seconds: float
    stats: dict[str, Any]

    def reports(self) -> list[dict[str, Any]]:
        lines = [json.loads(line) for line in self.output.splitlines() if line.startswith("{")]
        return sorted(lines, key=lambda report: report["rank"])

    def notes(self) -> str:
        lines = self.errors.splitlines()
        ours = [line for line in lines if line.startswith("um exec")]
        last = [line for line in lines if line and not line.startswith("frame #")][-8:]
        return "".join(f"\n    {line[:300]}" for line in (last if self.status else ours))


class Started:
    """A command that is running, under `um exec` if `um` is given."""

    def __init__(self, command: list[str], um: str | None = None, *flags: str) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.stats, self.errors = (Path(self.folder.name, name) for name in ("stats", "errors"))
        if um:
            command = [um, "exec", "--stats", str(self.stats), *flags, "--", *command]
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=errors, text=True, start_new_session=True
            )

    def until_ready(self) -> None:
        assert self.process.stdout
        self.process.stdout.readline()

    def finish(self) -> Run:
        start = time.perf_counter()
        try:
            output, _ = self.process.communicate("\n", timeout=LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            output, _ = self.process.communicate()
        seconds = time.perf_counter() - start
        with self.folder:
            stats = json.loads(self.stats.read_text() or "{}") if self.stats.exists() else {}
            return Run(self.process.returncode, output, self.errors.read_text(), seconds, stats)


def run(command: list[str], um: str | None = None, *flags: str) -> Run:
    return Started(command, um, *flags).finish()


def program(name: str, steps: int, *flags: str) -> list[str]:
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    starter = [sys.executable, *(ranks if name == "ranks" else [])]
    name = "reduce_overhead" if name == "graph_trees" else name
    return [*starter, str(TESTS / "programs.py"), name, str(steps), *flags]


def say(right: bool, text: str) -> bool:
    print("ok" if right else "WRONG", text, flush=True)
    return right


def agrees(paged: Run, plain: Run, again: Run) -> tuple[bool, str]:
    """Bits must be equal wherever the two plain runs' are, and the result close in any case."""
    if paged.status or plain.status or again.status or not plain.reports():
        return False, "failed"
    stable = total = 0
    for ours, one, other in zip(paged.reports(), plain.reports(), again.reports(), strict=True):
        for part, first, second in zip(ours["parts"], one["parts"], other["parts"], strict=True):
            if first == second != part:
                return False, f"other bits: {ours['results']} against {one['results']}"
            stable, total = stable + (first == second), total + 1
        if abs(ours["result"] - one["result"]) > 1e-2 * abs(one["result"]):
            return False, f"{ours['result']} against {one['result']}"
    return True, f"equal bits in the {stable} of {total} parts that repeat"


def check_small(um: str, name: str, plain: Run, again: Run) -> bool:
    peak = max((report["peak_bytes"] for report in plain.reports()), default=0)
    budget = 8 * MIB if name == "jax" else max(peak // 2, 8 * MIB)
    # With PyTorch's own pool, Inductor's graphs stay on.
    pool = ["env", "PYTORCH_CUDA_ALLOC_CONF=backend:native"] * (name == "graph_trees")
    paged = run([*pool, *program(name, 2, "--small")], um, "--check", "--budget", str(budget))
    right, how = agrees(paged, plain, again)
    evictions = paged.stats.get("stats", {}).get("evictions", 0)
    right &= evictions > 0
    notes = (plain if plain.status else paged).notes()
    return say(right, f"{name}: {how}; {evictions} evictions; {paged.seconds:.0f} s{notes}")


def check_cuda(um: str, folder: str) -> bool:
    built = run(["make", "-j", "8", "-C", str(TESTS / "cuda"), f"BUILD={folder}"])
    if built.status:
        return say(False, f"the C++ programs do not build{built.notes()}")
    programs = f"{folder}/programs"
    names = run([programs, "--list"]).output.split()
    ordinary = [name for name in names if not name.startswith(("stray", "ipc"))]
    stray = ["--touches-all", "follow_disguised"]
    cases = [([name], ["--check"], 0) for name in ordinary]
    cases += [
        (["ipc"], [], 3),
        (["stray_first"], [], STOPPED),
        (["stray_later"], ["--check"], STOPPED),
        (["stray_first", "stray_later"], ["--check", *stray], 0),
    ]

    def check(case: tuple[list[str], list[str], int]) -> bool:
        chosen, flags, status = case
        done = run([programs, *chosen], um, "--budget", "128MiB", *flags)
        return done.status == status or say(False, f"{case}: {done.output}{done.notes()}")

    with ThreadPoolExecutor(6) as pool:
        passed = sum(pool.map(check, cases))
    return say(passed == len(cases), f"{passed} of {len(cases)} runs of C++ programs")


def check_cudarc(um: str) -> bool:
    done = run([str(Path(um).with_name("cudarc_program"))], um, "--check", "--budget", "128MiB")
    right = done.status == 0 and done.stats["stats"]["evictions"] > 0
    return say(right, f"cudarc{done.notes()}")


def results(um: str, names: list[str]) -> bool:
    names = names or ["cuda", "cudarc", *SMALL]
    small = [name for name in names if name in SMALL]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # XLA chooses kernels by timing them, so its bits would differ from run to run.
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(len(names)) as pool, tempfile.TemporaryDirectory() as folder:
        checks = [pool.submit(check_cuda, um, folder)] if "cuda" in names else []
        checks += [pool.submit(check_cudarc, um)] if "cudarc" in names else []

        def check(name: str) -> bool:
            both = [Started(program(name, 2, "--small")) for _ in range(2)]
            plain, again = (started.finish() for started in both)
            return check_small(um, name, plain, again)

        checks += [pool.submit(check, name) for name in small]
        return all([check.result() for check in checks])


def show_times(label: str, done: Run, plain: Run | None = None) -> bool:
    if done.status or not done.reports():
        return say(False, f"{label}: status {done.status}{done.notes()}")
    (report,) = done.reports()
    line = f"{label}: {report['steady_ms']:.1f} ms a step, peak {report['peak_bytes'] / 1e9:.1f} GB"
    right = True
    for base in plain.reports() if plain else []:
        # Training amplifies any difference between runs, so only `exact` judges later steps.
        ours, theirs = report["results"][1], base["results"][1]
        right = abs(ours - theirs) <= 2e-2 * abs(theirs)
        line += f", {report['steady_ms'] / base['steady_ms']:.3f} x plain"
        line += f", result {ours:.6g} against {theirs:.6g}"
    each = [round(ms) for ms in report["ms"]]
    return say(right, f"{line}; {each}; {done.seconds:.0f} s{done.notes()}")


def times(um: str, names: list[str], modes: list[str], out: Path) -> bool:
    """All the programs make their imports at once, and then have the GPU in turn."""
    waiting = []
    for name in names or [*BUDGETS, *PEERS]:
        command = program(name, 3 if name in PEERS else STEPS.get(name, 10), "--wait")
        ways: dict[str, list[str]] = {"plain": []} if name in PEERS else {"plain": [], "fits": [um]}
        if budget := BUDGETS.get(name):
            ways["paged"] = [um, "--budget", budget]
            if name in ALSO_UNPACKED:
                ways["unpacked"] = [*ways["paged"], "--pack", "off"]
            if name in HOST_LIMITS:
                ways["limited"] = [*ways["paged"], "--host-limit", HOST_LIMITS[name]]
            trace = str(out / f"{name}.umtrace")
            ways["recorded"] = [um, "--budget", OTHER_BUDGETS[name], "--record", trace]
        for mode in (mode for mode in modes if mode in ways):
            waiting.append((name, mode, Started(command, *ways[mode])))
    for _, _, started in waiting:
        started.until_ready()
    right = True
    plain: dict[str, Run] = {}
    for name, mode, started in waiting:
        done = started.finish()
        right &= show_times(f"{name} {mode}", done, plain.get(name))
        if mode == "plain":
            plain[name] = done
    return right


def exact(um: str, names: list[str]) -> bool:
    """`--check` waits after every launch, so only a run without it can show a race."""

    def check(name: str) -> bool:
        command = program(name, 6, "--exact", "--wait")
        ways = {
            f"at {budget}, packing {pack}": Started(
                command, um, "--budget", str(budget), "--pack", pack
            )
            for budget, pack in [(BUDGETS[name], "on"), (OTHER_BUDGETS[name], "off")]
        }
        plain, right = run(command), True
        for way, started in ways.items():
            paged = started.finish()
            agreed, how = agrees(paged, plain, plain)
            right &= say(agreed, f"{name} {way}: {how}{paged.notes()}")
        return right

    with ThreadPoolExecutor(3) as pool:
        return all(list(pool.map(check, names or ["llama", "llama_7b", "mixtral"])))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("um")
    parser.add_argument("what", choices=["results", "exact", "times"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--modes", default="plain,fits,paged,unpacked,limited,recorded")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for recordings")
    options = parser.parse_args()
    if options.what == "results":
        right = results(options.um, options.names)
    elif options.what == "exact":
        right = exact(options.um, options.names)
    else:
        right = times(options.um, options.names, options.modes.split(","), options.out)
    sys.exit(0 if right else 1)


if __name__ == "__main__":
    main()
