"""An estimator's kernel parameters, their translation into a metric and a function, and gamma="scale"."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize
from sklearn.utils.validation import check_non_negative

from .._utils.tolerances import TINY
from .._utils.typing import Data, Floats, Matrix
from .distances import CHI2, EUCLIDEAN, INNER_PRODUCT, MANHATTAN
from .functions import EXP, IDENTITY, POWER, TANH, KernelFunction
from .hybrid_matrix import ColumnLayout, HybridMatrix
from .operators import ComputedKernel, KernelOperator, LinearKernel

# For each built-in kernel, the metric that compares two rows, and the kind of function that is applied to the result.
_BUILTIN_KERNELS = {
    "linear": (INNER_PRODUCT, IDENTITY),
    "poly": (INNER_PRODUCT, POWER),
    "rbf": (EUCLIDEAN, EXP),
    "sigmoid": (INNER_PRODUCT, TANH),
    "laplacian": (MANHATTAN, EXP),
    "cosine": (INNER_PRODUCT, IDENTITY),
    "chi2": (CHI2, EXP),
}
KERNEL_NAMES = (*_BUILTIN_KERNELS, "precomputed")
type KernelName = str | Callable[[Data, Data], Any]

# The entries of a dense X that are centred at a time to compute its variance, so that X is not copied whole.
_VARIANCE_CHUNK_ENTRIES = 2**16
# X counts as constant if its standard deviation is below this fraction of its mean, which is about 2 ulps.
_CONSTANT_RTOL = 4e-16


@dataclass(frozen=True)
class Kernel:
    """An estimator's `kernel`, `gamma`, `degree` and `coef0`, with gamma resolved to a number.

    `centred` makes a linear kernel subtract the column medians from X, which reduces round-off. The solution of the
    dual is the same if its coefficients sum to 0.
    """

    name: KernelName
    gamma: float
    degree: int
    coef0: float
    centred: bool = False

    @property
    def takes_vectors(self) -> bool:
        """Whether this is a built-in kernel on feature vectors, and neither precomputed nor a callable."""
        return isinstance(self.name, str) and self.name != "precomputed"

    @property
    def uses_gamma(self) -> bool:
        return self.kernel_function.kind != IDENTITY

    @property
    def is_indefinite(self) -> bool:
        """Whether this is a built-in kernel that does not satisfy Mercer's condition in general."""
        return self.name == "sigmoid" or (self.name == "poly" and self.coef0 < 0 and self.degree > 1)

    @property
    def kernel_function(self) -> KernelFunction:
        """The function that turns an inner product or negated distance into a kernel value."""
        if not self.takes_vectors:
            return KernelFunction()
        metric, kind = _BUILTIN_KERNELS[str(self.name)]
        if kind == IDENTITY:
            return KernelFunction()
        # The Euclidean metric is ½‖x − x′‖², so the RBF kernel needs a factor of 2.
        scale = 2 * self.gamma if metric == EUCLIDEAN else self.gamma
        return KernelFunction(kind, scale, self.coef0, self.degree)

    def to_hybrid_matrix(self, X: Matrix, reference: HybridMatrix | None = None) -> HybridMatrix:
        """Prepare the rows of X for comparison with each other, or with the rows of `reference` if it is given.

        The result holds the centred rows, split into dense and sparse columns as its `layout` specifies.
        """
        if self.name == "chi2":
            check_non_negative(X, "the chi2 kernel")
        if self.name == "cosine":
            X = normalize(X)

        if reference is not None:
            layout = reference.layout
        else:
            metric, _ = _BUILTIN_KERNELS[str(self.name)]
            # Centring changes no Euclidean distance, and reduces the cancellation in computing one.
            centred = self.name == "rbf" or self.centred
            layout = ColumnLayout.choose(X, metric, centred, self.gamma)
        return layout.transform(X, self.gamma)

    def build_operator(self, points: HybridMatrix) -> KernelOperator:
        """Return the kernel matrix of `points`, which `to_hybrid_matrix` prepared for this gamma or a larger one."""
        if self.kernel_function.kind == IDENTITY:
            # `has_features` lets the solver work on X directly, with the weight vector w as a variable.
            return LinearKernel(points, has_features=self.name == "linear")
        return ComputedKernel(self.kernel_function, points)


def compute_scale_gamma(X: Matrix, weights: Floats) -> float:
    """Return 1 / (n_features · X.var()), where a row of weight k counts as k rows, or 1 if X is constant."""
    n_features = X.shape[1]
    row_fractions = weights / weights.sum()

    # Compute the mean of all entries, and each row's sum of squared deviations from it.
    if isinstance(X, np.ndarray):
        mean = (row_fractions @ X).sum() / n_features
        chunk_size = max(1, _VARIANCE_CHUNK_ENTRIES // n_features)
        chunks = (X[start : start + chunk_size] - mean for start in range(0, len(X), chunk_size))
        squared_deviations = np.concatenate([np.einsum("ij,ij->i", chunk, chunk) for chunk in chunks])
    else:
        n_rows = X.shape[0]
        entry_counts = np.diff(X.indptr)
        entry_rows = np.repeat(np.arange(n_rows), entry_counts)
        mean = row_fractions[entry_rows] @ X.data / n_features
        stored_terms = np.bincount(entry_rows, (X.data - mean) ** 2, n_rows)
        implicit_zero_terms = (n_features - entry_counts) * mean**2
        squared_deviations = stored_terms + implicit_zero_terms

    total_variance = row_fractions @ squared_deviations  # n_features · variance
    if not np.isfinite(total_variance):
        raise ValueError('The variance of X overflows float64, so gamma="scale" is undefined. Scale the features.')
    # `TINY` is 1e-300. A smaller variance counts as 0.
    is_constant = total_variance <= max(n_features * (_CONSTANT_RTOL * mean) ** 2, TINY)
    return 1.0 if is_constant else float(1 / total_variance)
