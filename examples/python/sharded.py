"""Column means of a dataset file, with one manager and one shard of the rows for each rank.

torchrun --nproc-per-node 2 examples/python/sharded.py table.npy 64MiB
"""

import os
import sys

import torch
import torch.distributed as dist

import um

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
# Ranks that outnumber the GPUs share them, each under its own budget.
ordinal = int(os.environ["LOCAL_RANK"]) % max(1, torch.cuda.device_count())
manager = um.Manager(sys.argv[2], devices=[ordinal])
device = "cpu" if manager.backend == "sim" else f"cuda:{ordinal}"

table = manager.open(sys.argv[1])
shard = table[len(table) * rank // ranks : len(table) * (rank + 1) // ranks]
sums = torch.zeros(table.shape[1], dtype=torch.float64, device=device)
for chunk in shard.chunks():
    sums += torch.from_dlpack(chunk).sum(0, dtype=torch.float64)

sums = sums.cpu()
dist.all_reduce(sums)
if rank == 0:
    print((sums / len(table)).tolist())
dist.destroy_process_group()
