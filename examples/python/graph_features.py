"""Trains a graph network whose node features lie in shards on disk, and exceed the budget.

Each step samples some nodes and their neighbours, and gathers only those rows onto the device.

    python examples/python/graph_features.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

import um

NODES, WIDTH, CLASSES, FANOUT, BATCH = 300_000, 64, 4, 8, 64
random = np.random.default_rng(0)
torch.manual_seed(0)

# A node's features say little about its class, but its neighbours share that class.
labels = np.arange(NODES) % CLASSES
neighbours = random.integers(NODES // CLASSES, size=(NODES, FANOUT)) * CLASSES + labels[:, None]

with tempfile.TemporaryDirectory() as folder:
    for number, classes in enumerate(np.array_split(labels, 12)):
        noise = random.standard_normal((len(classes), WIDTH), np.float32)
        noise[np.arange(len(classes)), classes] += 1.5
        np.save(Path(folder) / f"features_{number}.npy", noise)

    manager = um.Manager("32MiB")
    features = manager.open(folder)
    device = "cpu" if manager.backend == "sim" else "cuda"
    model = torch.nn.Linear(2 * WIDTH, CLASSES, device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    accuracy = 0.0
    for _ in range(30):
        nodes = random.integers(NODES, size=BATCH)
        sampled = np.column_stack([nodes, neighbours[nodes]])
        with features.gather(sampled).lease() as lease:
            rows = torch.from_dlpack(lease)
            scores = model(torch.cat([rows[:, 0], rows[:, 1:].mean(1)], 1))
        wanted = torch.from_numpy(labels[nodes]).to(device)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, wanted).backward()
        optimizer.step()
        accuracy = (scores.argmax(1) == wanted).float().mean().item()

print(f"accuracy {accuracy:.2f}")
