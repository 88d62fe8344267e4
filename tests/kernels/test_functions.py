"""The SIMD kernel functions against NumPy's."""

import numpy as np
import pytest

from sklearn_perceptron_svm._kernels.functions import EXP, POWER, TANH, KernelFunction, apply_kernel_function
from sklearn_perceptron_svm._numba.jit import jit


@jit
def apply_compiled(values, kernel_function):
    """`apply_kernel_function` can only be called from compiled code."""
    apply_kernel_function(values, kernel_function)


@pytest.mark.parametrize(("dtype", "max_magnitude"), [(np.float32, 30), (np.float64, 300)])
def test_kernel_functions_are_accurate_to_machine_precision(dtype, max_magnitude):
    x = -np.geomspace(1e-12, max_magnitude, 1001).astype(dtype)
    x64 = x.astype(np.float64)
    epsilon = np.finfo(dtype).eps
    sentinel = dtype(7)  # It follows the inputs, and detects a write past their end.

    for kernel_function, inputs, expected, condition_number in [
        (KernelFunction(EXP), x, np.exp(x64), 1 - x64),
        (KernelFunction(TANH), x, np.tanh(x64), 3),
        (KernelFunction(TANH), -x, -np.tanh(x64), 3),
        (KernelFunction(POWER, scale=1.0, offset=1.0, degree=11), -x, (1 - x64) ** 11, 11),
        (KernelFunction(EXP), np.full(3, -np.inf, dtype), 0, 0),
    ]:
        padded = np.append(inputs, sentinel)
        apply_compiled(padded[:-1], kernel_function)
        assert (abs(padded[:-1] - expected) <= 2 * epsilon * condition_number * abs(expected)).all()
        assert padded[-1] == sentinel
