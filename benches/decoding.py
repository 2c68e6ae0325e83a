"""The decoding cases of frameworks.py: an offloaded model and the plain one, taking turns."""

import argparse
import copy
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
import transformers
from reporting import against, attempt, say

import um

# Tokens that are not timed: the prefill, and those in which the order is being learned.
SETTLING = 8
TINY = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 1000, "num_hidden_layers": 4}


@dataclass
class Run:
    """The steady tokens of one call of `generate`."""

    ms: list[float]
    host_ms: list[float]
    # What each counter rises by in a token.
    counts: dict[str, float]
    logits: Any


def link_rate() -> float:
    """The best of plain copies from PyTorch's pinned memory and from um's, which can differ."""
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


class Decoder:
    """One model with random weights, which its offloaded twins are compared with."""

    def __init__(self, config: Any, options: argparse.Namespace) -> None:
        self.options = options
        torch.manual_seed(0)
        with torch.device("cpu" if options.rehearse else "cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            self.prompt = torch.randint(0, config.vocab_size, (1, 32))
        if hasattr(config, "num_experts"):
            # Otherwise what attention averages drowns the token, and all choose the same experts.
            self.model.get_input_embeddings().weight.data *= 256
        self.nbytes = sum(weight.nbytes for weight in self.model.eval().parameters())
        card = "no card: a rehearsal on sim" if options.rehearse else torch.cuda.get_device_name()
        say(f"{card}; torch {torch.__version__}; {config.model_type}, {self.nbytes / 1e9:.2f} GB")
        # It also chooses the kernels for each length.
        self.expected = self.decode(self.model, options.tokens).logits

    def twin(self) -> Any:
        """Another model with the same weight tensors, which offloading replaces in it alone."""
        return copy.deepcopy(self.model, {id(weight): weight for weight in self.model.parameters()})

    def decode(
        self, model: Any, tokens: int, manager: um.Manager | None = None, skip: int = SETTLING
    ) -> Run:
        starts: list[float] = []
        ends: list[float] = []
        stats: list[um.Stats] = []

        def begin(*_: object) -> None:
            if manager and len(starts) in (skip, tokens - 1):
                stats.append(manager.stats())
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
                # A model with random weights would repeat a few tokens, and so choose few experts.
                no_repeat_ngram_size=int(hasattr(model.config, "num_experts")),
                pad_token_id=0,
                output_logits=True,
                return_dict_in_generate=True,
            )
        ms = [1e3 * (after - before) for before, after in itertools.pairwise(starts[skip:])]
        host_ms = [1e3 * (end - start) for start, end in zip(starts, ends, strict=True)][skip:]
        names = [field.name for field in fields(um.Stats)] if stats else []
        counts = {
            name: (getattr(stats[1], name) - getattr(stats[0], name)) / len(ms) for name in names
        }
        return Run(ms, host_ms, counts, torch.stack(out.logits).cpu())

    def is_right(self, run: Run) -> bool:
        return torch.equal(run.logits, self.expected[: len(run.logits)])

    def compare(
        self, load: Callable[[int], Any], percent: int, pack: str
    ) -> tuple[Run, float, bool]:
        """All of a twin's steady tokens, the plain model's time, and whether the twin was right."""
        budget, start = self.nbytes * percent // 100, time.perf_counter()
        os.environ["UM_PACK"] = pack
        model, plain = load(budget), self.twin()
        manager = um.torch.manager_of(model)
        say(f"{manager}, pack {pack}: offloaded in {time.perf_counter() - start:.1f} s")
        runs, plain_runs = [], []
        for _ in range(self.options.rounds):
            plain_runs.append(self.decode(plain, self.options.tokens))
            runs.append(self.decode(model, self.options.tokens, manager))
        for name, each in (("plain", plain_runs), ("um", runs)):
            times = (
                f"{statistics.mean(run.ms):.1f} ({statistics.mean(run.host_ms):.1f})"
                for run in each
            )
            say(f"  {name}, ms a token in each round (of it, the host in forward):", *times)
        say("  each token of the first round:", *(f"{ms:.0f}" for ms in runs[0].ms))
        middle = sorted(runs, key=lambda run: statistics.mean(run.ms))[(len(runs) - 1) // 2]
        say("  a token:", ", ".join(f"{name} {n:.4g}" for name, n in middle.counts.items() if n))
        peak, right = manager.stats().peak_resident_bytes, all(map(self.is_right, runs))
        say(f"  logits equal: {right}; peak {peak / 1e9:.3f} GB of {budget / 1e9:.3f}")
        plain_ms = statistics.median_low(statistics.mean(run.ms) for run in plain_runs)
        return middle, plain_ms, right and peak <= budget

    def from_memory(self, budget: int) -> Any:
        return um.torch.offload(self.twin(), budget)

    def accelerated(self, percent: int) -> bool:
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
        run = self.decode(dispatch_model(model, places, main_device=0), 4, skip=1)
        say(
            f"accelerate at {percent}%, {away * layer_bytes / 1e9:.2f} GB offloaded: "
            f"{statistics.mean(run.ms):.0f} ms a token; logits equal: {self.is_right(run)}"
        )
        return self.is_right(run)


def operation(options: argparse.Namespace) -> bool:
    """The host's time for one operation on a weight that is on the device already."""
    device = "cpu" if options.rehearse else "cuda"
    with torch.device(device):
        plain = torch.nn.ModuleList(torch.nn.Linear(512, 512, bias=False) for _ in range(64))
        x = torch.ones(0 if options.rehearse else 1, 512)
    paged = um.torch.offload(copy.deepcopy(plain), "32MiB")
    um.torch.manager_of(paged).set_budget("256MiB")
    best = [float("inf")] * 2
    with torch.no_grad():
        for _, (side, layers) in itertools.product(range(30), enumerate([plain, paged])):
            start = time.perf_counter()
            for layer in layers:
                layer(x)
            best[side] = min(best[side], 1e6 * (time.perf_counter() - start) / len(layers))
        say(f"a linear layer takes the host {best[0]:.1f} us plain, and {best[1]:.1f} paged")
        return torch.equal(paged[9](x), plain[9](x))


def dense(options: argparse.Namespace) -> bool:
    decoder = Decoder(transformers.LlamaConfig(**TINY if options.rehearse else {}), options)
    rate = float("inf") if options.rehearse else link_rate()
    say(f"link {rate / 1e9:.1f} GB/s to the device")

    def timed(percent: int, pack: str, load: Callable[[int], Any] = decoder.from_memory) -> bool:
        run, plain_ms, right = decoder.compare(load, percent, pack)
        ms = statistics.mean(run.ms)
        floor = max(plain_ms, 1e3 * decoder.nbytes * (100 - percent) / 100 / rate)
        if percent > 100:
            verdict = f"over plain {against(ms / plain_ms, 1.03)}"
        elif (percent, pack) == (80, "auto"):
            moved = run.counts["bytes_to_device"] / 1e6
            verdict = f"over plain {against(ms / plain_ms, 1.35)}; {moved:.1f} MB in (target 0)"
        else:
            verdict = f"over the floor {against(ms / floor, 0.65 if pack == 'auto' else 1.25)}"
        say(f"  {ms:.1f} ms a token, plain {plain_ms:.1f}, unpacked floor {floor:.1f}; {verdict}")
        return right

    def from_files() -> bool:
        with tempfile.TemporaryDirectory() as folder:
            decoder.model.save_pretrained(folder, max_shard_size=decoder.nbytes // 3)
            return timed(80, "auto", partial(um.torch.from_pretrained, folder, None))

    cases: dict[str, Callable[[], bool]] = {
        "operation": partial(operation, options),
        "fits": partial(timed, 105, "auto"),
        "files80": from_files,
    }
    for percent in (80, 50):
        cases[f"{percent}"] = partial(timed, percent, "auto")
        cases[f"unpacked{percent}"] = partial(timed, percent, "off")
        cases[f"accelerate{percent}"] = partial(decoder.accelerated, percent)
    return all([attempt(name, cases[name]) for name in options.cases])


def experts(options: argparse.Namespace) -> bool:
    sizes = TINY if options.rehearse else {"intermediate_size": 1024}
    config = transformers.OlmoeConfig(**sizes, eos_token_id=2)
    decoder = Decoder(config, options)
    stacks = [each for name, each in decoder.model.named_parameters() if ".experts." in name]
    chosen = sum(each.nbytes for each in stacks) * config.num_experts_per_tok / config.num_experts

    with torch.no_grad():
        routes = decoder.model(
            decoder.expected.argmax(-1).T.to(decoder.prompt), output_router_logits=True
        )
    picks = (each.topk(config.num_experts_per_tok).indices for each in routes.router_logits)
    used = statistics.mean(len(each.unique()) for each in picks)
    say(f"its {options.tokens} tokens choose {used:.0f} of a layer's {config.num_experts} experts")

    def timed() -> bool:
        run, plain_ms, right = decoder.compare(decoder.from_memory, 50, "off")
        moved = run.counts["bytes_to_device"]
        say(
            f"  {statistics.mean(run.ms):.1f} ms a token, plain {plain_ms:.1f}; "
            f"{moved / 1e9:.3f} GB in, over the chosen experts' {chosen / 1e9:.3f}: "
            f"{against(moved / chosen, 1.2)}"
        )
        return right

    cases: dict[str, Callable[[], bool]] = {
        "experts": timed,
        "accelerate-experts": partial(decoder.accelerated, 50),
    }
    return all([attempt(name, cases[name]) for name in options.cases])
