#!/usr/bin/env python3
"""Times PyTorch and CuPy on um beside their plain runs, and checks that the results are equal.

    pip install . torch transformers accelerate cupy-cuda13x
    python benches/frameworks.py
    python benches/frameworks.py --cases 80 50 --depth 4 8 16 --page-size 16MiB 32MiB

It needs a GPU with 32 GB and no network, and allocates no managed memory. Decoding uses a model of
Llama-2-7B's shape with random bf16 weights. Its floor is the larger of the all-resident time and
the weights beyond the budget over the link's rate, both measured here. Decoding, training and CuPy
each run in a process of their own, so that a failure in one leaves the others.
"""

import argparse
import copy
import faulthandler
import gc
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import um

FAMILIES = {
    "decode": ["fits", "80", "50", "accelerate80", "accelerate50", "files80"],
    "torch": ["torch"],
    "cupy": ["cupy"],
}
CASES = [case for cases in FAMILIES.values() for case in cases]
# Tokens that are not timed: the prefill, and those in which the order is being learned.
SETTLING = 8

say = partial(print, flush=True)


def attempt(name: str, case: Callable[[], bool]) -> bool:
    start = time.perf_counter()
    try:
        right = case()
    except Exception:
        traceback.print_exc()
        right = False
    gc.collect()
    say(f"  [{name}: {'right' if right else 'FAILED'}, {time.perf_counter() - start:.1f} s in all]")
    return right


def against(value: float, target: float, *, at_least: bool = False) -> str:
    met = value >= target if at_least else value <= target
    return f"{value:.3f}x (target {target}: {'met' if met else 'MISSED'})"


@dataclass
class Decoding:
    """Steady figures for one token."""

    ms: float
    text: str
    logits: Any


class Decoder:
    def __init__(self, options: argparse.Namespace) -> None:
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        self.options = options
        self.device = "cpu" if options.rehearse else "cuda"
        small = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 1000}
        config = LlamaConfig(**small, num_hidden_layers=8) if options.rehearse else LlamaConfig()
        torch.manual_seed(0)
        torch.set_default_dtype(torch.bfloat16)
        with torch.device(self.device):
            self.model = LlamaForCausalLM(config).eval()
            self.prompt = torch.randint(0, config.vocab_size, (1, 32))
        torch.set_default_dtype(torch.float32)
        self.nbytes = sum(weight.nbytes for weight in self.model.parameters())
        self.rate = float("inf") if options.rehearse else self.link_rate()
        card = "no card: a rehearsal on sim" if options.rehearse else torch.cuda.get_device_name()
        say(f"{card}; torch {torch.__version__}; link {self.rate / 1e9:.1f} GB/s to the device")

        # The first run also chooses the kernels for each length.
        first = self.decode(self.model, options.tokens)
        self.resident = self.decode(self.model, options.tokens)
        repeats = torch.equal(first.logits, self.resident.logits)
        say(f"all resident, {self.nbytes / 1e9:.2f} GB: {self.resident.text}; repeats: {repeats}")
        self.best: dict[int, float] = {}

    @staticmethod
    def link_rate() -> float:
        """The best of plain copies from PyTorch's pinned memory and from um's, which can differ."""
        import torch

        host = torch.randint(256, (1 << 30,), dtype=torch.uint8).pin_memory()
        device = host.cuda()
        manager = um.Manager("2GiB", backend="cuda", page_size="64MiB")
        array = manager.array(host.numpy())
        best = 0.0
        uploads: list[Callable[[], object]] = [
            partial(device.copy_, host, non_blocking=True),
            array.prefetch,
        ]
        for upload in uploads * 5:
            array.evict()
            manager.synchronize()
            start = time.perf_counter()
            upload()
            manager.synchronize()
            best = max(best, host.nbytes / (time.perf_counter() - start))
        return best

    def twin(self) -> Any:
        """Another model with the same weight tensors, which offloading replaces in it alone."""
        return copy.deepcopy(self.model, {id(weight): weight for weight in self.model.parameters()})

    def decode(
        self, model: Any, tokens: int, manager: um.Manager | None = None, skip: int = SETTLING
    ) -> Decoding:
        import torch

        starts: list[float] = []
        ends: list[float] = []
        counts: list[um.Stats] = []

        def begin(*_: object) -> None:
            counts.extend([manager.stats()] if manager else [])
            starts.append(time.perf_counter())

        # generate() waits for each token, so one start to the next is a whole token.
        with (
            model.register_forward_pre_hook(begin),
            model.register_forward_hook(lambda *_: ends.append(time.perf_counter())),
        ):
            out = model.generate(
                self.prompt,
                attention_mask=torch.ones_like(self.prompt),
                max_new_tokens=tokens,
                min_new_tokens=tokens,
                do_sample=False,
                pad_token_id=0,
                output_logits=True,
                return_dict_in_generate=True,
            )
        each = [1e3 * (after - before) for before, after in itertools.pairwise(starts)]
        ms = statistics.mean(each[skip:])
        host = statistics.mean(
            1e3 * (e - s) for s, e in zip(starts[skip:], ends[skip:], strict=True)
        )
        text = f"{ms:.1f} ms a token (host in forward {host:.1f})"
        if manager:

            def steady(counter: str) -> float:
                moved = getattr(counts[-1], counter) - getattr(counts[skip], counter)
                return moved / len(each[skip:])

            text += (
                f"; a token moves {steady('bytes_to_device') / 1e9:.3f} GB in and "
                f"{steady('bytes_to_host') / 1e9:.3f} out, with {steady('faults'):.1f} faults, "
                f"{steady('prefetches'):.1f} prefetches, {steady('in_place_maps'):.1f} in place"
            )
        say("  each token, prefill first:", *(f"{one:.0f}" for one in each))
        return Decoding(ms, text, torch.stack(out.logits).cpu())

    def is_equal(self, run: Decoding) -> bool:
        import torch

        expected = self.resident.logits[: len(run.logits)]
        equal = torch.equal(run.logits, expected)
        say(f"  logits equal: {equal} (largest difference {(run.logits - expected).abs().max():g})")
        return equal

    def offloaded(self, percent: int, depth: int, page: str | None, files: str | None) -> bool:
        import torch

        budget, start = self.nbytes * percent // 100, time.perf_counter()
        backend: Any = "sim" if self.options.rehearse else "cuda"
        manager = um.Manager(budget, backend=backend, depth=depth, page_size=page)
        model = um.torch.offload(self.twin(), manager=manager, files=files)
        say(
            f"um at {percent}%{' from files' if files else ''}, depth {depth}, pages of "
            f"{manager.page_size >> 10} KiB: offloaded in {time.perf_counter() - start:.1f} s"
        )
        run = self.decode(model, self.options.tokens, manager)
        say(f"  {run.text}")
        if percent > 100:
            say(f"  over all resident: {against(run.ms / self.resident.ms, 1.10)}")
        else:
            floor = max(self.resident.ms, 1e3 * (self.nbytes - budget) / self.rate)
            say(f"  floor {floor:.1f} ms; over it: {against(run.ms / floor, 1.25)}")
            self.best.setdefault(percent, run.ms)
        peak = manager.stats().peak_resident_bytes
        say(f"  peak {peak / 1e9:.3f} GB of a budget of {budget / 1e9:.3f}")
        torch.cuda.empty_cache()
        return self.is_equal(run) and peak <= budget

    def from_files(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder, max_shard_size=self.nbytes // 3)
            return self.offloaded(80, self.options.depth[0], self.options.page_size[0], folder)

    def accelerated(self, percent: int) -> bool:
        import torch
        from accelerate import dispatch_model

        model = self.twin()
        layers = model.model.layers
        layer_bytes = sum(weight.nbytes for weight in layers[0].parameters())
        # Rounded in accelerate's favour, and with no room set aside for the layer in transit.
        away = self.nbytes * (100 - percent) // 100 // layer_bytes
        places: dict[str, int | str] = dict.fromkeys(
            ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0
        )
        for number, layer in enumerate(layers):
            stays = number < len(layers) - away
            places[f"model.layers.{number}"] = 0 if stays else "cpu"
            if not stays:
                on_host = {name: weight.cpu() for name, weight in layer.state_dict().items()}
                layer.load_state_dict(on_host, assign=True)
        say(f"accelerate at {percent}%, {away * layer_bytes / 1e9:.2f} GB offloaded")
        run = self.decode(dispatch_model(model, places, main_device=0), 5, skip=1)
        say(f"  {run.text}")
        if percent in self.best:
            say(f"  um is as fast by: {against(run.ms / self.best[percent], 7, at_least=True)}")
        torch.cuda.empty_cache()
        return self.is_equal(run)


def decoding(options: argparse.Namespace) -> bool:
    decoder, cases = Decoder(options), {}
    settings = list(itertools.product(options.depth, options.page_size))
    for name in options.cases:
        if name == "fits":
            cases[name] = partial(decoder.offloaded, 105, *settings[0], None)
        elif name == "files80":
            cases[name] = partial(decoder.from_files)
        elif name.startswith("accelerate"):
            cases[name] = partial(decoder.accelerated, int(name[-2:]))
        else:
            for depth, page in settings:
                case = partial(decoder.offloaded, int(name), depth, page, None)
                cases[f"{name}, depth {depth}, page size {page or 'derived'}"] = case
    return all([attempt(name, case) for name, case in cases.items()])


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
    usual = [case for case in CASES if case != "files80"]
    parser.add_argument("--cases", nargs="+", choices=CASES, default=usual)
    parser.add_argument("--tokens", type=int, default=28)
    parser.add_argument("--depth", nargs="+", type=int, default=[8], help="offload's own is 8")
    parser.add_argument("--page-size", nargs="+", default=[None])
    parser.add_argument("--limit", type=int, default=150, help="seconds for each process")
    parser.add_argument("--rehearse", action="store_true", help="decode a tiny model on sim")
    parser.add_argument("--family", choices=FAMILIES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tokens < SETTLING + 2:
        parser.error(f"--tokens must be at least {SETTLING + 2}")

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
    return int(not decoding(options))


if __name__ == "__main__":
    sys.exit(main())
