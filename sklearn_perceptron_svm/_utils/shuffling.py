"""Visiting rows in a random order: the permutation, and prefetching the rows that come next."""

import numpy as np

from .._numba.jit import jit, jit_subroutine
from .._numba.simd import prefetch_element
from .typing import Ints

# A loop prefetches the row that it will visit this many iterations later.
PREFETCH_DISTANCE = 4
# The number of a row's elements that are prefetched. The processor's own prefetcher detects the rest of the sequence.
_MAX_PREFETCH_LENGTH = 512
_ELEMENTS_PER_CACHE_LINE = 8


def draw_permutation(count: int, seed: int) -> Ints:
    """Return 0 … count − 1 in random order. It is four times as fast as NumPy, and does not depend on its version."""
    order = np.arange(count)
    shuffle_in_place(order, np.uint64(seed % 2**64))
    return order


@jit
def shuffle_in_place(order: Ints, seed: np.uint64) -> None:
    """Apply the Fisher–Yates shuffle, driven by the high 32 bits of Knuth's linear congruential generator."""
    state = (seed + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)  # Consecutive seeds get distant states.
    for last in range(1, len(order)):
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        # Multiplying and shifting maps 32 random bits to 0 … last, without a division.
        other = ((state >> np.uint64(32)) * np.uint64(last + 1)) >> np.uint64(32)
        order[last], order[other] = order[other], order[last]


@jit_subroutine
def prefetch_range(array: np.ndarray, start: int, stop: int) -> None:
    """Start loading elements `start` to `stop` of a contiguous array into the processor's cache."""
    limit = min(np.int64(stop), np.int64(start) + _MAX_PREFETCH_LENGTH)
    for index in range(np.int64(start), limit, _ELEMENTS_PER_CACHE_LINE):
        prefetch_element(array, index)
