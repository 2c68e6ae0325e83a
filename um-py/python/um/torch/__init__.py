"""PyTorch models larger than the GPU, and an allocator for unchanged PyTorch programs."""

from ._allocator import allocator, mem_pool
from ._files import empty_weights
from ._load import from_pretrained, offload
from ._offload import manager_of, restore

__all__ = [
    "allocator",
    "empty_weights",
    "from_pretrained",
    "manager_of",
    "mem_pool",
    "offload",
    "restore",
]
