"""The one-class support vector machine, which finds outliers and novelties."""

from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin

from ._kernels.kernel import KernelName
from ._kernels.precomputed import count_rows
from ._svm.base import BaseKernelSVM
from ._svm.dataset import TrainingSet, validate_training_rows
from ._svm.fitting import fit_estimator, warn_caller
from ._svm.formulations import DualSolution
from ._svm.one_class import solve_one_class
from ._utils.atomic_fit import as_atomic_fit
from ._utils.typing import Data, Floats, Ints


class KernelOneClassSVM(OutlierMixin, BaseKernelSVM):
    """An outlier detector: the hyperplane that separates most training samples from the origin of feature space.

    It maximizes −½ ΣΣ βᵢβⱼK(xᵢ, xⱼ) subject to Σβ = nu·Σweight and 0 ≤ βᵢ ≤ sample weight. It is a replacement for
    `sklearn.svm.OneClassSVM`. Training samples on the boundary are ranked by β/weight, and a second solve lowers the
    scores of the most outlying ones, by at most 2e-4 of the scores' range, so that they are flagged.

    Parameters
    ----------
    nu : float, default=0.5
        Close to this fraction of the training weight is flagged as outliers, and never more. At least this fraction is
        on support vectors. If ties leave no sample to flag, `fit` warns. If no hyperplane separates the samples from
        the origin, every sample scores 0, with a warning.
    tol : float, default=1e-3
        The largest KKT violation to accept, relative to `offset_`.
    kernel, degree, gamma, coef0, shrinking, cache_size, verbose, max_iter, presolve, warm_start
        As in `KernelSVC`.

    Attributes
    ----------
    offset_ : ndarray of shape (1,)
        The minimum `score_samples` of an inlier, which is minus `intercept_`. It lies in a gap between the training
        samples' scores. Assign it to move the boundary.
    support_, support_vectors_, n_support_, dual_coef_, intercept_, coef_
        The model, as in `KernelSVC` with one pair: `dual_coef_` has the shape (1, n_support), and holds β.
    kkt_violation_, relative_gap_, dual_objective_ : ndarray of shape (1,)
        The measures of optimality, as in `KernelSVC`. The violation is in the unit of `tol`.
    n_iter_ : int
        The number of outer iterations.
    fit_status_, gamma_, shape_fit_, n_features_in_, feature_names_in_
        As in `KernelSVC`.

    Examples
    --------
    >>> from sklearn_perceptron_svm import KernelOneClassSVM
    >>> detector = KernelOneClassSVM(nu=0.1, gamma=0.1).fit([[0], [1], [2], [3]])
    >>> detector.predict([[0], [1.5], [3], [4]])
    array([ 1,  1,  1, -1])
    """

    def __init__(
        self,
        *,
        kernel: KernelName = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: int = False,
        max_iter: int = -1,
        presolve: bool = True,
        warm_start: bool = False,
    ) -> None:
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.nu = nu
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.presolve = presolve
        self.warm_start = warm_start

    @as_atomic_fit
    def fit(self, X: Data, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Solve the dual. `y` is ignored, and the other arguments are as in `KernelSVC.fit`."""
        self._check_parameters()
        X = validate_training_rows(self, X)
        signs = np.ones(count_rows(X))
        data = TrainingSet.from_targets(self, X, signs, sample_weight)
        formulation = partial(solve_one_class, float(self.nu), data.compute_point_ids())
        solution = fit_estimator(self, data, formulation)
        self._warn_if_no_outliers(data.weights, solution)
        return self

    def _warn_if_no_outliers(self, weights: Floats, solution: DualSolution) -> None:
        """Warn if there is no margin, or if no training row is flagged although `nu` allows it."""
        # The decision value is Kβ + intercept, and `neg_gradient` is 1 − Kβ.
        training_decisions = 1 - solution.neg_gradient + solution.certificate.intercept
        allows_outlier = self.nu * weights.sum() >= weights[weights > 0].min()
        if not solution.beta.any():
            message = (
                f"nu={self.nu} leaves no margin between the training rows and the origin, so every row scores 0. "
                "Raise nu, or use another kernel, such as rbf."
            )
        elif allows_outlier and training_decisions.min() >= 0:
            message = (
                f"No training row is flagged as an outlier: the most outlying rows tie, and together exceed "
                f"nu={self.nu} of the weight. Raise nu, or lower gamma."
            )
        else:
            return
        warn_caller(message)

    @property
    def offset_(self) -> Floats:
        """The minimum `score_samples` of an inlier."""
        return -np.ravel(self.intercept_)

    @offset_.setter
    def offset_(self, offset: ArrayLike) -> None:
        self.intercept_ = -np.ravel(offset).astype(np.float64)

    def decision_function(self, X: Data) -> Floats:
        """Return `score_samples` minus `offset_`, which is negative for an outlier."""
        return self._compute_scores(X, lambda model, scores: scores[:, 0])

    def score_samples(self, X: Data) -> Floats:
        """Return Σβ·K(support vector, x) for each row. For a precomputed kernel, X is as in `KernelSVC`."""
        return self._compute_scores(X, lambda model, scores: scores[:, 0] - model.intercept)

    def predict(self, X: Data) -> Ints:
        """Return 1 for each inlier and −1 for each outlier."""
        return self._compute_scores(X, lambda model, scores: np.where(scores[:, 0] < 0, -1, 1))
