"""Setup for the tests, and for the examples in docstrings and docs."""

import os

# An idle OpenBLAS thread busy-waits for 2**OPENBLAS_THREAD_TIMEOUT cycles before it sleeps. With the default, the idle
# threads of one xdist worker starve the other workers, and some tests take ten times as long. OpenBLAS reads this
# variable when it is loaded, so it is set before NumPy is imported. The number of threads is unchanged.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import matplotlib.pyplot as plt
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150)
settings.register_profile("thorough", derandomize=True, deadline=None, max_examples=5000)
settings.load_profile("seeded")
plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")
