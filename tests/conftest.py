"""Fill the package's uninitialized arrays with signaling NaNs, so that a read before a write fails every time."""

import sys

import numpy as np
import pytest
from numba.extending import overload

pytest.register_assert_rewrite("tests.helpers")

SIGNALING_NAN_BITS = {np.float32: np.uint32(0x7F800001), np.float64: np.uint64(0x7FF0000000000001)}
ORIGINAL_EMPTY = np.empty


def allocate_poisoned(*args, **kwargs):
    """Act as `np.empty`, but fill a float array with signaling NaNs if the caller is a module of the package."""
    array = ORIGINAL_EMPTY(*args, **kwargs)
    caller_module = sys._getframe(1).f_globals.get("__name__", "")
    nan_bits = SIGNALING_NAN_BITS.get(array.dtype.type)
    if caller_module.startswith("sklearn_perceptron_svm") and nan_bits is not None:
        array.view(nan_bits.dtype).fill(nan_bits)
    return array


@overload(allocate_poisoned)
def _overload_allocate_poisoned(shape, dtype=np.float64):
    """Use the original `np.empty` in compiled code, which is cached on disk and reused outside the tests."""
    return lambda shape, dtype=np.float64: ORIGINAL_EMPTY(shape, dtype)


@pytest.fixture(autouse=True)
def poison_uninitialized_arrays(monkeypatch):
    monkeypatch.setattr(np, "empty", allocate_poisoned)
