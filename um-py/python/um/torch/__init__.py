"""PyTorch models larger than the GPU, and an allocator for unchanged PyTorch programs."""

from ._allocator import allocator, mem_pool
from ._files import empty_weights
from ._offload import manager_of, offload, restore

__all__ = ["allocator", "empty_weights", "manager_of", "mem_pool", "offload", "restore"]
