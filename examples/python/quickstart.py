"""Doubles and sums an array of four times the budget: on the GPU with CuPy, or on the simulator."""

import importlib

import um

manager = um.Manager("16MiB")
xp = importlib.import_module("numpy" if manager.backend == "sim" else "cupy")

array = manager.zeros((16384, 1024), "float32")
array[:] = 1
for chunk in array.chunks(mode="write"):
    xp.from_dlpack(chunk)[:] *= 2

print(int(array.numpy().sum()), manager.stats().peak_resident_bytes <= manager.budget())
