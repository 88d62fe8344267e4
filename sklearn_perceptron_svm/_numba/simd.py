"""A SIMD vector type and a prefetch instruction for compiled code. LLVM maps both onto any processor.

Plain loops vectorise too, but they pass every partial result through memory, and wait for one register at a time.

Most functions here are numba intrinsics. Such a function is called at compile time with the types of its arguments,
after a `typing_context` that its callers do not pass. It returns a signature, and a `codegen` function that emits the
LLVM instructions for the argument `values`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .jit import jit_subroutine

# The features of the processor that numba compiles for, which is also what the disk cache is keyed on.
_CPU_FEATURES = vars(config)["CPU_FEATURES"]
if _CPU_FEATURES is None:
    _CPU_FEATURES = get_host_cpu_features()
# A vector spans several registers. At this size, six of them occupy three quarters of the vector registers.
VECTOR_BYTES = 256 if "+avx512f" in _CPU_FEATURES else 64

_intrinsic: Any = intrinsic  # numba's annotations would make mypy count `typing_context` as an argument of each call.
_INT32 = ir.IntType(32)


class SimdVector(types.Type):
    """The numba type of `VECTOR_BYTES` of floats. Vectors support +, −, *, /, min and max, also with a scalar."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lane_count = 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    """Tells numba to represent a `SimdVector` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


@jit_subroutine
def get_lane_count(array: Any) -> int:
    """Return how many elements of this array's dtype a vector holds."""
    return int(VECTOR_BYTES // array.itemsize)


@jit_subroutine
def find_aligned_index(array: Any) -> int:
    """Return the first index whose address is a multiple of `VECTOR_BYTES`, so that no load straddles a cache line."""
    return int(-np.int64(array.ctypes.data) % VECTOR_BYTES // array.itemsize)


def _emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Emit a vector that holds `scalar` in every lane."""
    in_first_lane = builder.insert_element(ir.VectorType(scalar.type, lane_count)(None), scalar, _INT32(0))
    zero_indices = ir.VectorType(_INT32, lane_count)(None)
    return builder.shuffle_vector(in_first_lane, in_first_lane, zero_indices)


def _emit_llvm_call(
    builder: Any, name: str, llvm_vector: Any, return_type: Any, *arguments: Any, **options: Any
) -> Any:
    """Emit a call of the LLVM intrinsic `name`, in its overload for the vector type `llvm_vector`."""
    prototype = ir.FunctionType(return_type, [argument.type for argument in arguments])
    overload = f"llvm.{name}.v{llvm_vector.count}{llvm_vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, overload), arguments, **options)


def _emit_address(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> tuple[Any, Any, Any]:
    """Emit the address of the vector at array[start], whether all its lanes are in bounds, and the mask of those."""
    vector_type = SimdVector(array_type.dtype)
    lane_count = vector_type.lane_count
    array = context.make_array(array_type)(context, builder, array)
    address = builder.bitcast(builder.gep(array.data, [start]), context.get_value_type(vector_type).as_pointer())

    remaining_count = builder.sub(array.nitems, start)
    lane_indices = ir.VectorType(_INT32, lane_count)(list(range(lane_count)))
    lane_limits = _emit_broadcast(builder, builder.trunc(remaining_count, _INT32), lane_count)
    mask = builder.icmp_signed("<", lane_indices, lane_limits)
    is_in_bounds = builder.icmp_signed(">=", remaining_count, remaining_count.type(lane_count))
    return address, is_in_bounds, mask


@_intrinsic
def load_vector(typing_context: Any, array: Any, start: Any) -> Any:
    """Return the vector at `start` in a contiguous array. Lanes past the end of the array are 0."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, is_in_bounds, mask = _emit_address(context, builder, array, *values)
        llvm_vector = context.get_value_type(signature.return_type)
        result = cgutils.alloca_once(builder, llvm_vector)
        with builder.if_else(is_in_bounds, likely=True) as (in_bounds, past_end):
            with in_bounds:
                builder.store(builder.load(address, align=1), result)
            with past_end:
                arguments = address, _INT32(1), mask, llvm_vector(None)  # The 1 is the alignment.
                builder.store(_emit_llvm_call(builder, "masked.load", llvm_vector, llvm_vector, *arguments), result)
        return builder.load(result)

    return SimdVector(array.dtype)(array, types.int64), codegen


@_intrinsic
def store_vector(typing_context: Any, array: Any, start: Any, vector: Any) -> Any:
    """Write a vector at `start` in a contiguous array. Lanes past the end of the array are dropped."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array_value, start_value, vector_value = values
        address, is_in_bounds, mask = _emit_address(context, builder, array, array_value, start_value)
        with builder.if_else(is_in_bounds, likely=True) as (in_bounds, past_end):
            with in_bounds:
                builder.store(vector_value, address, align=1)
            with past_end:
                arguments = vector_value, address, _INT32(1), mask  # The 1 is the alignment.
                _emit_llvm_call(builder, "masked.store", vector_value.type, ir.VoidType(), *arguments)

    return types.void(array, types.int64, SimdVector(array.dtype)), codegen


@_intrinsic
def broadcast_scalar(typing_context: Any, array: Any, scalar: Any) -> Any:
    """Return a vector that holds `scalar` in every lane. `array` only supplies the dtype."""
    vector_type = SimdVector(array.dtype)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_broadcast(builder, values[1], vector_type.lane_count)

    return vector_type(array, array.dtype), codegen


@_intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum of a vector's lanes, added in any order."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        llvm_vector = values[0].type
        element_type = llvm_vector.element
        arguments = element_type(-0.0), values[0]  # −0 is the identity of floating-point addition.
        return _emit_llvm_call(
            builder, "vector.reduce.fadd", llvm_vector, element_type, *arguments, fastmath=["reassoc"]
        )

    return vector.dtype(vector), codegen


@_intrinsic
def reduce_max(typing_context: Any, vector: Any) -> Any:
    """Return the largest of a vector's lanes, none of which may be NaN."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        llvm_vector = values[0].type
        return _emit_llvm_call(
            builder, "vector.reduce.fmax", llvm_vector, llvm_vector.element, *values, fastmath=["nnan"]
        )

    return vector.dtype(vector), codegen


@_intrinsic
def _find_lane(typing_context: Any, vector: Any, scalar: Any) -> Any:
    """Return the index of the first lane that equals `scalar`, or the number of lanes if none does."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        matches = builder.fcmp_ordered("==", values[0], _emit_broadcast(builder, values[1], vector.lane_count))
        match_bits = builder.bitcast(matches, ir.IntType(vector.lane_count))
        trailing_zero_count = builder.cttz(match_bits, cgutils.false_bit)
        return builder.zext(trailing_zero_count, ir.IntType(64))

    return types.int64(vector, vector.dtype), codegen


@jit_subroutine
def find_index(array: Any, value: Any) -> int:
    """Return the first index of `value`, which must occur in the array."""
    for start in range(0, len(array), get_lane_count(array)):
        lane = _find_lane(load_vector(array, start), value)
        if lane < get_lane_count(array):
            break
    return int(start + lane)


@_intrinsic
def shift_bits(typing_context: Any, vector: Any, bit_count: Any) -> Any:
    """Return a vector with the bit pattern of each float shifted left by `bit_count`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shifts = _emit_broadcast(builder, values[1], vector.lane_count)
        integers = builder.bitcast(values[0], shifts.type)
        return builder.bitcast(builder.shl(integers, shifts), values[0].type)

    return vector(vector, types.Integer.from_bitwidth(vector.dtype.bitwidth)), codegen


@_intrinsic
def prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of element `index` of a contiguous array. An index out of bounds is harmless."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        # LLVM's options: 0 is a read, 3 keeps the line in every cache level, and 1 is the data cache.
        arguments = [builder.bitcast(address, cgutils.voidptr_t), *map(_INT32, (0, 3, 1))]
        prototype = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0"), arguments)

    return types.void(array, index), codegen


def _register_operator(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Let compiled code apply the binary `function` to two vectors, or to a vector and a scalar in either order.

    `emit(builder, a, b)` emits the operation on two LLVM vectors.
    """

    def typer(a: Any, b: Any = None) -> Any:
        return next((operand for operand in (a, b) if isinstance(operand, SimdVector)), None)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_type = signature.return_type
        operands = []
        for operand_type, value in zip(signature.args, values, strict=True):
            if operand_type != vector_type:
                scalar = context.cast(builder, value, operand_type, vector_type.dtype)
                value = _emit_broadcast(builder, scalar, vector_type.lane_count)
            operands.append(value)
        return emit(builder, *operands)

    type_callable(function)(lambda context: typer)
    for operand_types in (SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector):
        lower_builtin(function, *operand_types)(codegen)


# "contract" lets a product and a sum fuse into one instruction. The order of the operations is kept.
_register_operator(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_register_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_register_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_register_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b, flags=["contract"]))
_register_operator(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
_register_operator(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
