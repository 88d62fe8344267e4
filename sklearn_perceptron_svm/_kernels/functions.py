"""The scalar functions that turn inner products or negated distances into kernel values, on SIMD vectors.

They work in float32 and in float64. numba's exp and tanh do not vectorise, and are ten times slower.
"""

import math
from typing import Any, NamedTuple

from .._numba.jit import jit_inline, jit_subroutine
from .._numba.simd import broadcast_scalar, get_lane_count, load_vector, shift_bits, store_vector
from .._utils.typing import Floats

IDENTITY = 0  # x. The other fields of the `KernelFunction` must keep their defaults.
EXP = 1  # exp(scale·x), for x ≤ 0
TANH = 2  # tanh(scale·x + offset)
POWER = 3  # (scale·x + offset) ** degree

_LOG2_E = 1 / math.log(2)
# The Taylor coefficients of 2ᶠ − 1 at 0, for the powers 1 to 12 of f.
_TAYLOR_COEFFICIENTS = tuple(math.log(2) ** n / math.factorial(n) for n in range(1, 13))
# tanh(z) rounds to 1 before exp(2z) reaches 2 to this power. The cap prevents overflow.
_MAX_TANH_EXPONENT = 60


class KernelFunction(NamedTuple):
    """The function that a kernel applies to an inner product or negated distance x."""

    kind: int = IDENTITY  # IDENTITY, EXP, TANH or POWER
    scale: float = 1.0
    offset: float = 0.0
    degree: int = 1


@jit_subroutine
def apply_kernel_function(values: Floats, kernel_function: KernelFunction) -> None:
    """Apply `kernel_function` to each element of a contiguous vector, in place."""
    for start in range(0, len(values), get_lane_count(values)):
        store_vector(values, start, evaluate_kernel_vector(values, start, kernel_function))


@jit_inline
def evaluate_kernel_vector(inputs: Floats, start: int, kernel_function: KernelFunction) -> Any:
    """Return `kernel_function` of the SIMD vector that begins at inputs[start]."""
    kind, scale, offset, degree = kernel_function
    x = load_vector(inputs, start)

    if kind == EXP:
        power, excess, min_power = _split_exp2(inputs, min(_LOG2_E * scale * x, 0))
        # Subtracting `min_power` makes the result exactly 0 where the exponent was clamped.
        return power * excess + (power - min_power)

    if kind == TANH:
        # tanh(z) = expm1(2z) / (expm1(2z) + 2), which has no cancellation near z = 0.
        power, excess, min_power = _split_exp2(inputs, min(2 * _LOG2_E * (scale * x + offset), _MAX_TANH_EXPONENT))
        expm1 = power * excess + (power - 1)
        return expm1 / (expm1 + 2)

    # Exponentiation by squaring. `IDENTITY` is the case of degree 1.
    base = scale * x + offset
    result = broadcast_scalar(inputs, 1)
    while degree:
        if degree & 1:
            result = result * base
        base = base * base
        degree = degree >> 1
    return result


@jit_inline
def _split_exp2(prototype: Floats, x: Any) -> tuple[Any, Any, float]:
    """Return (power, excess, min_power), such that 2ˣ = power·(1 + excess) and power = 2 ** round(x).

    `x` is a SIMD vector with the dtype of the array `prototype`. It is clamped so that power ≥ min_power, which is
    about the square root of the smallest normal number: products of smaller values would be subnormal, and slow.
    """
    is_float32 = prototype.dtype.type(1 + 1e-9) == 1
    mantissa_bits = 23 if is_float32 else 52
    exponent_bias = 127 if is_float32 else 1023
    min_exponent = -63 if is_float32 else -511
    min_power = 2.0**-63 if is_float32 else 2.0**-511
    n_terms = 6 if is_float32 else 12

    # Floats near 1.5·2 ** mantissa_bits are 1 apart. So adding `magic` rounds x to an integer k, and leaves
    # k + exponent_bias in the lowest bits. Shifted into the exponent field, these bits are the float 2ᵏ.
    x = max(x, min_exponent)
    magic = 1.5 * (1 << mantissa_bits) + exponent_bias
    rounded = x + magic
    fraction = x - (rounded - magic)

    # Horner's rule for (2 ** fraction − 1) / fraction, where |fraction| ≤ ½.
    polynomial = broadcast_scalar(prototype, _TAYLOR_COEFFICIENTS[n_terms - 1])
    for n in range(n_terms - 2, -1, -1):
        polynomial = polynomial * fraction + _TAYLOR_COEFFICIENTS[n]
    return shift_bits(rounded, mantissa_bits), polynomial * fraction, min_power
