"""Support vector regression, with a tube of a given width or with a given fraction of the samples outside it."""

from abc import ABCMeta, abstractmethod
from functools import partial
from typing import Self

from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from ._kernels.kernel import KernelName
from ._svm.base import BaseKernelSVM
from ._svm.dataset import TrainingSet, validate_regression_data
from ._svm.fitting import fit_estimator
from ._svm.formulations import Formulation
from ._svm.svr import solve_epsilon_svr, solve_nu_svr
from ._utils.atomic_fit import as_atomic_fit
from ._utils.parameters import check_parameter, check_positive, is_finite_number
from ._utils.typing import Data, Floats


class _BaseKernelSVR(RegressorMixin, BaseKernelSVM, metaclass=ABCMeta):
    """The `fit` and `predict` of both regressors."""

    @abstractmethod
    def _build_formulation(self) -> Formulation:
        """Validate the parameters that are specific to this regressor, and return the function that solves its dual."""

    @as_atomic_fit
    def fit(self, X: Data, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Solve the dual.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            The training samples; for a precomputed kernel, their square Gram matrix.
        y : array of shape (n_samples,)
            Their targets.
        sample_weight : array of shape (n_samples,), default=None
            A weight of k is equivalent to k copies of the sample.

        Returns
        -------
        self
        """
        self._check_parameters()
        formulation = self._build_formulation()
        X, targets = validate_regression_data(self, X, y)
        data = TrainingSet.from_targets(self, X, targets, sample_weight)
        solution = fit_estimator(self, data, formulation, self.C)
        self.epsilon_ = float(solution.epsilon)
        return self

    def predict(self, X: Data) -> Floats:
        """Predict the targets. For a precomputed kernel, X holds kernel values with every training sample."""
        return self._compute_scores(X, lambda model, scores: scores[:, 0])


class KernelSVR(_BaseKernelSVR):
    """Kernel support vector regression, in which errors of up to `epsilon` are not penalized.

    It maximizes Σtβ − epsilon·Σ|β| − ½ ΣΣ βᵢβⱼK(xᵢ, xⱼ) subject to Σβ = 0 and |βᵢ| ≤ C·sample weight, where t is the
    target. It is a replacement for `sklearn.svm.SVR`.

    Parameters
    ----------
    C : float, default=1.0
        The penalty on each unit of error beyond `epsilon`. `numpy.inf` requires the tube to contain every sample.
    epsilon : float, default=0.1
        Half the width of the tube. Like C, it is in the targets' unit.
    tol : float, default=1e-3
        The largest KKT violation to accept, relative to the targets' spread, which is about their standard deviation
        without the outliers.
    kernel, degree, gamma, coef0, shrinking, cache_size, verbose, max_iter, presolve, warm_start
        As in `KernelSVC`.

    Attributes
    ----------
    epsilon_ : float
        The value of `epsilon` that was used.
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
    >>> from sklearn_perceptron_svm import KernelSVR
    >>> svr = KernelSVR(kernel="linear", epsilon=0.5).fit([[0], [1], [2]], [0, 1, 2])
    >>> svr.coef_.round(6), svr.intercept_.round(6), svr.support_
    (array([[0.5]]), array([0.5]), array([0, 2], dtype=int32))
    """

    def __init__(
        self,
        *,
        kernel: KernelName = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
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
        self.C = C
        self.epsilon = epsilon
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.presolve = presolve
        self.warm_start = warm_start

    def _build_formulation(self) -> Formulation:
        check_positive("C", self.C, allow_inf=True)
        is_valid = is_finite_number(self.epsilon) and self.epsilon >= 0
        check_parameter(is_valid, "epsilon", self.epsilon, "a number that is not negative")
        return partial(solve_epsilon_svr, float(self.epsilon))


class KernelNuSVR(_BaseKernelSVR):
    """Kernel support vector regression that also optimizes the width of its tube.

    It maximizes Σtβ − ½ ΣΣ βᵢβⱼK(xᵢ, xⱼ) subject to Σβ = 0, |βᵢ| ≤ C·sample weight and Σ|β| ≤ C·nu·Σweight, where t is
    the target. That is `KernelSVR`'s solution for `epsilon=epsilon_`. It is a replacement for `sklearn.svm.NuSVR`.

    Parameters
    ----------
    nu : float, default=0.5
        At most this fraction of the weight lies outside the tube. Unless `epsilon_` is 0, at least this fraction is
        on support vectors.
    C : float, default=1.0
        The penalty on each unit of error beyond the tube, in the targets' unit.
    tol : float, default=1e-3
        The largest KKT violation to accept, relative to the targets' spread, which is about their standard deviation
        without the outliers.
    kernel, degree, gamma, coef0, shrinking, cache_size, verbose, max_iter, presolve, warm_start
        As in `KernelSVC`.

    Attributes
    ----------
    epsilon_ : float
        Half the width of the tube that was found.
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
    >>> from sklearn_perceptron_svm import KernelNuSVR
    >>> svr = KernelNuSVR(kernel="linear", nu=1 / 6).fit([[0], [1], [2]], [0, 1, 2])
    >>> svr.coef_.round(6), round(svr.epsilon_, 6)
    (array([[0.5]]), 0.5)
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: KernelName = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: int = False,
        max_iter: int = -1,
        presolve: bool = True,
        warm_start: bool = False,
    ) -> None:
        self.nu = nu
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.presolve = presolve
        self.warm_start = warm_start

    def _build_formulation(self) -> Formulation:
        check_positive("C", self.C)
        return partial(solve_nu_svr, float(self.nu))
