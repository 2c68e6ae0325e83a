"""Finds the rows of a Parquet column that are nearest to some of its rows, by cosine.

python examples/python/parquet_search.py FILE_OR_FOLDER COLUMN ROW [ROW ...]
"""

import sys

import torch
from torch.nn.functional import normalize

import um

K = 5
path, column, *asked = sys.argv[1:]
manager = um.Manager("64MiB")
vectors = manager.open(path, tensor=column)
device = "cpu" if manager.backend == "sim" else "cuda"
queries = normalize(torch.from_numpy(vectors[[int(row) for row in asked]]).to(device).float())

scores = torch.empty(len(queries), 0, device=device)
rows = torch.empty(len(queries), 0, dtype=torch.int64, device=device)
first = 0
for lease in vectors.chunks():
    found = queries @ normalize(torch.from_dlpack(lease).float()).T
    numbers = torch.arange(first, first + found.shape[1], device=device).expand_as(found)
    first += found.shape[1]
    scores, best = torch.cat([scores, found], 1).topk(min(K, first))
    rows = torch.cat([rows, numbers], 1).gather(1, best)

for nearest in rows.tolist():
    print(*nearest)
