"""Assertions that several test modules use."""

import numpy as np
from numpy.testing import assert_allclose


def assert_close_within_range(actual, expected, fraction):
    """Assert that no element differs by more than `fraction` of the range of `expected`."""
    assert_allclose(actual, expected, rtol=0, atol=fraction * np.ptp(expected), strict=True)
