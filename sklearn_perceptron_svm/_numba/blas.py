"""SciPy's BLAS and LAPACK routines, callable from compiled loops, and so without the GIL."""

from typing import Any

from llvmlite import ir
from llvmlite.binding import add_symbol
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

# The character options of the Fortran routines. Fortran is column-major, so it sees the transpose of a C-ordered
# matrix, and its lower triangle is the upper triangle of that matrix.
NO_TRANSPOSE = ord("N")
TRANSPOSE = ord("T")
LOWER = ord("L")
UPPER = ord("U")
RIGHT = ord("R")

# Cached code refers to the routines by these symbols, since their addresses change from process to process.
_SYMBOL_PREFIX = "perceptron_svm_"
_ROUTINES = {
    "scipy.linalg.cython_blas": ["sgemm", "dgemm", "sgemv", "dgemv", "ssyrk", "dsyrk", "strsm", "dtrsm"],
    "scipy.linalg.cython_lapack": ["spotrf", "dpotrf", "dpotrs"],
}
for _module, _names in _ROUTINES.items():
    for _name in _names:
        add_symbol(_SYMBOL_PREFIX + _name, get_cython_function_address(_module, _name))

_intrinsic: Any = intrinsic  # numba's annotations would make mypy count `typing_context` as an argument of each call.


@_intrinsic(prefer_literal=True)
def call_fortran(typing_context: Any, routine: Any, arguments: Any) -> Any:
    """Call a routine from compiled code: `call_fortran("gemm", arguments)`, with a tuple in Fortran's order.

    The dtype of the first array selects sgemm or dgemm. Every argument is passed by reference. Integers are stored in
    64 bits, which a little-endian processor also reads correctly as 32.
    """
    float_type = next(argument_type.dtype for argument_type in arguments if isinstance(argument_type, types.Array))
    precision = "s" if float_type == types.float32 else "d"
    symbol = _SYMBOL_PREFIX + precision + routine.literal_value

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def get_pointer(argument_type: Any, value: Any) -> Any:
            if isinstance(argument_type, types.Array):
                return context.make_array(argument_type)(context, builder, value).data
            scalar_type = float_type if isinstance(argument_type, types.Float) else types.int64
            return cgutils.alloca_once_value(builder, context.cast(builder, value, argument_type, scalar_type))

        pointers = map(get_pointer, arguments, cgutils.unpack_tuple(builder, values[1]), strict=True)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(arguments))
        function = cgutils.get_or_insert_function(builder.module, prototype, symbol)
        builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t) for pointer in pointers])

    return types.void(routine, arguments), codegen
