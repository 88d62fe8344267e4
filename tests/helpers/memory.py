"""Measurement of memory allocations."""

import tracemalloc


def measure_peak_megabytes(function):
    """Call `function`, and return the peak of the memory that it allocated, in MiB."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()
