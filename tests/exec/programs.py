"""Ordinary GPU programs, which know nothing of um.

    programs.py NAME[,NAME...] [STEPS] [--small]
    torchrun --standalone --nproc-per-node 2 programs.py ranks

Each prints one line of JSON. `results` has each step's value and `ms` its time. `digest` covers
the exact bits of the results and of a small program's arrays, and `parts` has a digest for each.
"""

import argparse
import contextlib
import gc
import hashlib
import json
import os
import statistics
import struct
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any


@dataclass
class Job:
    step: Callable[[], float]
    arrays: Callable[[], Iterable[Any]] = tuple


Program = Callable[[Any, bool], Job]
PROGRAMS: dict[str, tuple[str, Program]] = {}

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
LLAMA_7B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_key_value_heads": 32,
}
TINY = {
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 4000,
}


def uses(framework: str) -> Callable[[Program], Program]:
    """Lists a program. It is called with the framework's module, and whether to be small."""

    def register(program: Program) -> Program:
        PROGRAMS[program.__name__] = framework, program
        return program

    return register


def train(torch: Any, model: Any, loss: Callable[[], Any], fused: bool | None = None) -> Job:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused)

    def step() -> float:
        value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return Job(step, lambda: [torch.cat([p.detach().cpu().flatten() for p in model.parameters()])])


def shrink_output(torch: Any, model: Any, forward: Callable[[], Any]) -> Job:
    return train(torch, model, lambda: forward().square().mean())


def language_model(
    torch: Any, small: bool, shape: dict[str, int], kind: str = "Llama", checkpoint: bool = False
) -> tuple[Any, Any]:
    transformers = import_module("transformers")
    config = getattr(transformers, f"{kind}Config")(**(TINY if small else shape))
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if checkpoint:
        model.gradient_checkpointing_enable()
    return model.train(), torch.randint(4000, (2, 256) if small else (4, 2048), device="cuda")


def fine_tune(
    torch: Any,
    model: Any,
    tokens: Any,
    fused: bool | None = True,
    around_forward: Callable[[], Any] = contextlib.nullcontext,
) -> Job:
    def loss() -> Any:
        with around_forward():
            return model(tokens, labels=tokens, use_cache=False).loss

    return train(torch, model, loss, fused)


@uses("torch")
def llama(torch: Any, small: bool) -> Job:
    return fine_tune(torch, *language_model(torch, small, LLAMA_1B))


@uses("torch")
def llama_foreach(torch: Any, small: bool) -> Job:
    return fine_tune(torch, *language_model(torch, small, LLAMA_1B, checkpoint=True), fused=None)


@uses("torch")
def llama_7b(torch: Any, small: bool) -> Job:
    return fine_tune(torch, *language_model(torch, small, LLAMA_7B, checkpoint=True))


@uses("torch")
def mixtral(torch: Any, small: bool) -> Job:
    shape = LLAMA_1B | {"num_hidden_layers": 4}
    return fine_tune(torch, *language_model(torch, small, shape, "Mixtral"))


@uses("torch")
def generate(torch: Any, small: bool) -> Job:
    model, tokens = language_model(torch, small, LLAMA_1B)
    greedy = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    return Job(
        lambda: model.eval().generate(tokens[:1, :64], **greedy).sum().item(),
        lambda: [model(tokens).logits],
    )


@uses("torch")
def resnet(torch: Any, small: bool) -> Job:
    models = import_module("torchvision.models")
    torch.backends.cudnn.benchmark = small
    layout = {"memory_format": torch.channels_last}
    model = (models.resnet18() if small else models.resnet50()).cuda().to(**layout)
    images = torch.randn(8 if small else 512, 3, 224, 224, device="cuda").to(**layout)

    def loss() -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return model(images).float().square().mean()

    return train(torch, model, loss)


@uses("torch")
def convolutions(torch: Any, small: bool) -> Job:
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(32, 64, 3, padding=1),
        nn.GroupNorm(8, 64),
        nn.Conv2d(64, 64, 5, padding=2, groups=64),
        nn.ConvTranspose2d(64, 32, 4, 2, 1),
        nn.Conv2d(32, 32, 7, padding=6, dilation=2),
    ).cuda()
    images = torch.randn(8, 32, 64, 64, device="cuda")
    return shrink_output(torch, model, lambda: model(images))


@uses("torch")
def lstm(torch: Any, small: bool) -> Job:
    model = torch.nn.LSTM(256, 256, 2).cuda()
    sequences = torch.randn(32, 64, 256, device="cuda")
    return shrink_output(torch, model, lambda: model(sequences)[0])


def perceptron(torch: Any, wrap: Callable[[Any], Any]) -> Job:
    nn = torch.nn
    layers = nn.Linear(512, 2048), nn.GELU(), nn.LayerNorm(2048), nn.Linear(2048, 512)
    model = nn.Sequential(*layers).cuda()
    rows = torch.randn(1024, 512, device="cuda") + int(os.environ.get("RANK", 0))
    wrapped = wrap(model)
    return shrink_output(torch, model, lambda: wrapped(rows))


@uses("torch")
def compiled(torch: Any, small: bool) -> Job:
    return perceptron(torch, torch.compile)


@uses("torch")
def reduce_overhead(torch: Any, small: bool) -> Job:
    job = perceptron(torch, lambda model: torch.compile(model, mode="reduce-overhead"))
    # The first call warms up and the second records, so each timed step replays graphs.
    for _ in range(2):
        job.step()
    return job


@uses("torch")
def captured(torch: Any, small: bool) -> Job:
    """The forward pass is a graph, captured by hand. Other work comes between its launches."""
    nn = torch.nn
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(3))).cuda().requires_grad_(False)
    rows, other = torch.randn(1024, 2048, device="cuda"), torch.randn(16, 1 << 22, device="cuda")
    others, graph = [row.clone() for row in other], torch.cuda.CUDAGraph()
    model(rows)
    with torch.cuda.graph(graph):
        output = model(rows)

    def step() -> float:
        rows.add_(sum(row.mean() for row in others))
        graph.replay()
        return output.square().mean().item()

    # The graph holds no reference to the weights.
    return Job(step, lambda: [output, *model.parameters()])


@uses("torch")
def ranks(torch: Any, small: bool) -> Job:
    """Under torchrun. NCCL refuses two ranks on one card, so the gradients go through gloo."""
    torch.distributed.init_process_group("gloo")
    return perceptron(torch, torch.nn.parallel.DistributedDataParallel)


def join_alone(torch: Any, backend: str) -> None:
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)


@uses("torch")
def nccl(torch: Any, small: bool) -> Job:
    join_alone(torch, "nccl")
    job, group = perceptron(torch, torch.nn.parallel.DistributedDataParallel), torch.distributed
    sent = torch.randn(1 << 22, device="cuda")

    def step() -> float:
        received = torch.empty_like(sent)
        group.all_reduce(sent, op=group.ReduceOp.AVG)
        group.all_to_all_single(received, sent)
        group.all_gather_into_tensor(sent, received + 1)
        return job.step() + sent.mean().item()

    return Job(step, lambda: [*job.arrays(), sent])


@uses("torch")
def data_loader(torch: Any, small: bool) -> Job:
    """Each step forks its workers anew, from a process that is using the GPU."""
    nn, data = torch.nn, torch.utils.data
    model = nn.Sequential(nn.Linear(2048, 4096), nn.ReLU(), nn.Linear(4096, 64)).cuda()
    rows = data.TensorDataset(torch.randn(4096, 2048))
    workers = {"num_workers": 2, "multiprocessing_context": "fork", "pin_memory": True}
    loader = data.DataLoader(rows, batch_size=512, shuffle=True, **workers)
    return shrink_output(
        torch, model, lambda: torch.cat([model(x.cuda(non_blocking=True)) for (x,) in loader])
    )


@uses("torch")
def graph_network(torch: Any, small: bool) -> Job:
    model = import_module("torch_geometric.nn").GAT(64, 128, 2).cuda()
    nodes = torch.randn(20000, 64, device="cuda")
    edges = torch.randint(20000, (2, 100000), device="cuda")
    return shrink_output(torch, model, lambda: model(nodes, edges))


@uses("torch")
def torch_arrays(torch: Any, small: bool) -> Job:
    x = torch.randn(1024, 1024, device="cuda")

    def arrays() -> list[Any]:
        return [
            x.sort().values,
            x.topk(9).values,
            x.int().unique(),
            torch.cat([x] * 70),
            x.cumsum(0),
            torch.fft.rfft2(x).abs(),
            x[x > 1],
            torch.cdist(x, x),
            torch.sparse.mm(x.relu().to_sparse_csr(), x),
            torch.linalg.svdvals(x[:256]),
            torch.linalg.qr(x).R,
        ]

    return Job(lambda: sum(array.double().abs().mean().item() for array in arrays()), arrays)


@uses("torch")
def batched_solve(torch: Any, small: bool) -> Job:
    a = torch.randn(512, 16, 16, device="cuda") + 9 * torch.eye(16, device="cuda")

    def arrays() -> list[Any]:
        return [torch.linalg.solve(a, a.mT), torch.linalg.cholesky(a @ a.mT)]

    return Job(lambda: torch.add(*(array.sum() for array in arrays())).item(), arrays)


@uses("cupy")
def cupy_stencil(cupy: Any, small: bool) -> Job:
    cells = cupy.arange(1 << (20 if small else 26), dtype=cupy.float32)
    fields = [cupy.sin(cells * wave) for wave in range(1, 9 if small else 41)]

    def step() -> float:
        for field in fields:
            field[1:-1] = (field[:-2] + field[2:]) * 0.25 + field[1:-1] * 0.5
        return float(sum((field * field).sum() for field in fields))

    return Job(step, lambda: fields)


@uses("cupy")
def cupy_arrays(cupy: Any, small: bool) -> Job:
    images, sparse = import_module("cupyx.scipy.ndimage"), import_module("cupyx.scipy.sparse")
    x = cupy.random.default_rng(0).standard_normal((1024, 1024), dtype=cupy.float32)

    def arrays() -> list[Any]:
        return [
            cupy.sort(x),
            cupy.fft.fft2(x),
            x @ x,
            cupy.linalg.solve(x, x[0]),
            x[x > 1],
            images.gaussian_filter(x, 2),
            sparse.csr_matrix(x * (x > 1)) @ x,
        ]

    return Job(lambda: sum(float(abs(array).mean()) for array in arrays()), arrays)


@uses("cupy")
def cupy_concatenate(cupy: Any, small: bool) -> Job:
    rows = [cupy.full(1 << 16, value, cupy.float32) for value in range(20)]
    return Job(lambda: float(cupy.concatenate(rows).sum()), lambda: [cupy.concatenate(rows)])


@uses("jax")
def jax(jax: Any, small: bool) -> Job:
    weights = jax.random.normal(jax.random.key(0), (1024, 1024))
    gradient = jax.jit(jax.grad(lambda w: jax.numpy.tanh(w @ w / 32).var()))
    return Job(lambda: float(abs(gradient(weights)).sum()), lambda: [gradient(weights)])


@uses("torch")
def save_on_cpu(torch: Any, small: bool) -> Job:
    """`llama`, changed to keep its activations on the host."""
    return fine_tune(
        torch,
        *language_model(torch, small, LLAMA_1B),
        around_forward=lambda: torch.autograd.graph.save_on_cpu(pin_memory=True),
    )


def sharded(torch: Any, model: Any, tokens: Any) -> Job:
    fsdp = import_module("torch.distributed.fsdp")
    join_alone(torch, "cpu:gloo,cuda:nccl")
    for module in [*model.model.layers, model]:
        fsdp.fully_shard(module, offload_policy=fsdp.CPUOffloadPolicy())
    torch.cuda.reset_peak_memory_stats()
    return Job(fine_tune(torch, model, tokens).step)


@uses("torch")
def fsdp(torch: Any, small: bool) -> Job:
    """`llama`, changed to use FSDP2's offload to the CPU."""
    return sharded(torch, *language_model(torch, small, LLAMA_1B))


@uses("torch")
def fsdp_7b(torch: Any, small: bool) -> Job:
    """`llama_7b`, changed in the same way."""
    return sharded(torch, *language_model(torch, small, LLAMA_7B, checkpoint=True))


class Torch:
    def __init__(self) -> None:
        self.module: Any = import_module("torch")
        self.module.manual_seed(0)
        self.module.backends.cudnn.benchmark = False
        if self.module.cuda.is_initialized():
            self.module.cuda.empty_cache()
            self.module.cuda.reset_peak_memory_stats()

    def peak(self) -> int:
        return self.module.cuda.max_memory_allocated()

    def bits(self, tensor: Any) -> bytes:
        return tensor.detach().cpu().flatten().view(self.module.uint8).numpy().tobytes()

    def close(self) -> None:
        if self.module.distributed.is_initialized():
            self.module.distributed.destroy_process_group()


class Cupy:
    def __init__(self) -> None:
        self.module: Any = import_module("cupy")
        self.module.get_default_memory_pool().free_all_blocks()

    def peak(self) -> int:
        return self.module.get_default_memory_pool().total_bytes()

    def bits(self, array: Any) -> bytes:
        return array.get().tobytes()


class Jax:
    def __init__(self) -> None:
        self.module: Any = import_module("jax")

    def peak(self) -> int:
        return (self.module.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)

    def bits(self, array: Any) -> bytes:
        return array.tobytes()


FRAMEWORKS: dict[str, Callable[[], Torch | Cupy | Jax]] = {"torch": Torch, "cupy": Cupy, "jax": Jax}


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def run(name: str, steps: int, small: bool) -> dict[str, Any]:
    gc.collect()
    kind, program = PROGRAMS[name]
    framework = FRAMEWORKS[kind]()
    job = program(framework.module, small)
    results, times = [], []
    for _ in range(steps):
        start = time.perf_counter()
        results.append(float(job.step()))
        times.append(round(1e3 * (time.perf_counter() - start), 2))
    peak = framework.peak()
    parts = [digest(struct.pack(f"{steps}d", *results))]
    parts += [digest(framework.bits(array)) for array in (job.arrays() if small else [])]
    if isinstance(framework, Torch):
        framework.close()
    return {
        "name": name,
        "rank": int(os.environ.get("RANK", 0)),
        "digest": digest("".join(parts).encode()),
        "parts": parts,
        "result": results[-1],
        "results": results,
        "ms": times,
        "steady_ms": statistics.median(times[steps // 2 :]),
        "peak_bytes": peak,
    }


def import_for(name: str) -> None:
    """Imports take longer than the programs, and need no turn on the GPU."""
    kind, program = PROGRAMS[name]
    import_module(kind)
    if kind == "torch":
        import_module(
            "torchvision" if program is resnet else "transformers.models.llama.modeling_llama"
        )
        import_module("torch._dynamo")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", help=", ".join(PROGRAMS))
    parser.add_argument("steps", nargs="?", type=int, default=2)
    parser.add_argument("--exact", action="store_true", help="have PyTorch repeat its bits")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--wait", action="store_true", help="import, and wait for a line of input")
    options = parser.parse_intermixed_args()
    names = options.names.split(",")
    if unknown := [name for name in names if name not in PROGRAMS]:
        parser.error(f"no program is called {unknown[0]}")
    if options.exact:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        import_module("torch").use_deterministic_algorithms(True)
    if options.wait:
        for name in names:
            import_for(name)
        print("ready", flush=True)
        if not sys.stdin.readline():
            return
    for name in names:
        # One write, so that the lines of two ranks do not mix.
        sys.stdout.write(json.dumps(run(name, options.steps, options.small)) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
