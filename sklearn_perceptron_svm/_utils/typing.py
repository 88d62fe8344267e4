"""Type aliases for the arrays that the modules pass to each other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

type Floats = NDArray[np.floating[Any]]  # float64, except for kernel values, which may be float32
type Ints = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Labels = NDArray[Any]
type Matrix = Floats | csr_array  # validated rows: C-ordered, or canonical CSR
type Data = Any  # rows as a caller gives them: an array, a list, a data frame or a sparse matrix
