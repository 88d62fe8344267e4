"""Estimated durations, in nanoseconds, by which work is divided into tasks.

They come from array sizes and never from a clock, so a loaded host takes the same path as an idle one.
"""

# A shorter task does not repay waking a thread.
MIN_TASK_COST = 3e5
# Ctrl-C is handled only between tasks, so none is longer than this.
MAX_TASK_COST = 3e7
# One multiply-add in a matrix product.
MULTIPLY_ADD_COST = 0.01
# Reading one entry of a kernel matrix that the solver has stored.
STORED_ENTRY_COST = 0.25
