"""Tests run on the back end that a manager chooses: `cuda` with a GPU, and `sim` without."""

import pytest

import um

_PROBE = um.Manager("64MiB")
ON_GPU = _PROBE.backend != "sim"
PAGE = 2 << 20 if ON_GPU else 16 << 10
del _PROBE

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def manager_of(pages, **settings):
    return um.Manager(pages * PAGE, page_size=PAGE, **settings)


@pytest.fixture
def manager():
    return manager_of(16)


@pytest.fixture
def sim():
    """A manager whose leases NumPy can use."""
    return um.Manager("256KiB", page_size="16KiB", backend="sim")
