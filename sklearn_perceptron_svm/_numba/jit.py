"""The decorators that compile functions with numba: on first use, without the GIL, and cached on disk."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import numba
import numpy as np
from numba.extending import register_jitable

from .cache import ChecksumCache

# Sums may be reordered and fused, which lets loops vectorise. NaN and infinity keep their meaning, and a division by
# zero gives one of them, as in NumPy.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
    "no_cfunc_wrapper": True,
}


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a hot loop that Python code calls.

    It should return at most one array, since numba turns Ctrl-C into a SystemError while it returns several.
    """
    dispatcher: Any = numba.njit(nogil=True, **_OPTIONS)(function)
    if dispatcher is function:  # NUMBA_DISABLE_JIT is set.
        return cast(Function, _raise_jit_disabled)
    dispatcher.compile = _disable_garbage_collection()(dispatcher.compile)
    with suppress(OSError):  # A function whose source cannot be read, as in a zip file, is not cached.
        dispatcher._cache = ChecksumCache(function)
    return dispatcher


def jit_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Let compiled code call a function. Called from Python, it runs as plain Python.

    It cannot allocate arrays. In return, numba does no reference counting on its array arguments.
    """
    return register_jitable(_nrt=False, **_OPTIONS)(function)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_subroutine`, for a short function that must be inlined into its caller's innermost loop."""
    return register_jitable(_nrt=False, forceinline=True, **_OPTIONS)(function)


def jit_inline_strict[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_inline`, but its operations keep their order, and so round identically on every processor."""
    return register_jitable(_nrt=False, forceinline=True, fastmath=False)(function)


@jit_subroutine
def get_index_range(offsets: Any, k: int) -> range:
    """Return the indices from offsets[k] to offsets[k + 1].

    They are unsigned, since numba's handling of negative indices would prevent a loop over them from vectorising.
    """
    return range(np.uint64(offsets[k]), np.uint64(offsets[k + 1]))


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. numba compiles separately for writable arrays, and a user's array may be either."""
    view = array.view()
    view.setflags(write=False)
    return view


def _raise_jit_disabled(*args: Any, **kwargs: Any) -> None:
    # As plain Python the loops would be far too slow, and their calls to BLAS could silently do nothing.
    raise RuntimeError("sklearn_perceptron_svm needs numba's compiler: unset NUMBA_DISABLE_JIT.")


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Compiling creates many objects and few reference cycles, so the collector would only add a sixth to its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
