"""The support vector classifier with ν in place of C."""

from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ._kernels.kernel import KernelName
from ._svm.class_pairs import compute_pair_sums, list_class_pairs
from ._svm.classifier import BaseKernelSVC
from ._svm.dataset import TrainingSet
from ._svm.fitting import fit_estimator, warn_caller
from ._svm.formulations import DualSolution
from ._svm.nu_svc import require_feasible_nu, solve_nu_svc
from ._utils.atomic_fit import as_atomic_fit
from ._utils.typing import Data, Floats
from ._utils.validation import ClassWeight

# A pair's effective ν counts as equal to the parameter `nu` within this relative difference.
_NU_RTOL = 1e-6


class KernelNuSVC(BaseKernelSVC):
    """A kernel support vector classifier, parameterized by the fraction of samples that may violate its margin.

    For each pair of classes it maximizes −½ ΣΣ αᵢαⱼyᵢyⱼK(xᵢ, xⱼ) subject to Σyα = 0, Σα = nu·Σweight and
    0 ≤ αᵢ ≤ weight, where a weight is class weight·sample weight. It then divides the score by the margin ρ that it
    found, which gives `KernelSVC`'s solution for C = 1/ρ. It is a replacement for `sklearn.svm.NuSVC`.

    Parameters
    ----------
    nu : float, default=0.5
        At most this fraction of a pair's weight violates the margin, and at least this fraction is on support
        vectors. It can be at most twice the fraction of the weight in the smaller class. If it leaves a pair no usable
        margin, as on noisy labels, that pair is fitted as the C-classifier at a capped C, and a warning gives its
        effective `nu`.
    tol : float, default=1e-3
        The largest KKT violation to accept, after the division by ρ.
    class_weight : dict, "balanced" or None, default=None
        A factor on the sample weights of each class. With "balanced", every `nu` is feasible.
    kernel, degree, gamma, coef0, shrinking, cache_size, verbose, max_iter, presolve, warm_start
        As in `KernelSVC`.
    probability, decision_function_shape, break_ties, random_state
        As in `KernelSVC`.

    Attributes
    ----------
    dual_coef_ : ndarray of shape (n_classes - 1, n_support)
        y·α/ρ, in the layout of `KernelSVC`, all of whose other attributes it has too.
    dual_objective_ : ndarray of shape (n_pairs,)
        The dual objective, before the division by ρ. For a pair at the capped C, that of `KernelSVC`'s dual.

    Examples
    --------
    >>> from sklearn_perceptron_svm import KernelNuSVC
    >>> svc = KernelNuSVC(nu=0.25, kernel="linear").fit([[-3], [-1], [1], [3]], [0, 0, 1, 1])
    >>> svc.support_, svc.decision_function([[2]]).round(6)
    (array([1, 2], dtype=int32), array([2.]))
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: KernelName = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: ClassWeight = None,
        verbose: int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | np.random.RandomState | None = None,
        presolve: bool = True,
        warm_start: bool = False,
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.presolve = presolve
        self.warm_start = warm_start

    @as_atomic_fit
    def fit(self, X: Data, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Solve the dual for each pair of classes. The arguments are as in `KernelSVC.fit`."""
        self._check_parameters()
        data = TrainingSet.validate(self, X, y, sample_weight, partial(require_feasible_nu, self.nu))
        solution = fit_estimator(self, data, partial(solve_nu_svc, float(self.nu)))
        self._warn_if_fallback_used(data, solution)
        return self

    def _compute_effective_nus(self, data: TrainingSet, solution: DualSolution) -> Floats:
        """Return ν = Σα/(C·total weight) for each pair whose two classes have positive weight."""
        class_count = len(data.classes)
        first, second = list_class_pairs(class_count)
        class_sizes = np.bincount(data.distinct_labels, minlength=class_count)
        alpha_sums = compute_pair_sums(abs(solution.beta), class_sizes, np.ones((class_sizes.sum(), 1)))[:, 0]

        class_totals = self.class_weight_ * np.bincount(data.labels, data.weights, class_count)
        box_sums = solution.certificate.box_factor * (class_totals[first] + class_totals[second])
        is_fitted = (class_totals[first] > 0) & (class_totals[second] > 0)
        return alpha_sums[is_fitted] / box_sums[is_fitted]

    def _warn_if_fallback_used(self, data: TrainingSet, solution: DualSolution) -> None:
        """Warn if any pair was fitted at the capped C, which shows in an effective ν other than `self.nu`."""
        effective_nus = self._compute_effective_nus(data, solution)
        fallback_nus = effective_nus[~np.isclose(effective_nus, self.nu, rtol=_NU_RTOL, atol=0)]
        if not len(fallback_nus):
            return

        pair_count = len(solution.certificate.intercept)
        if pair_count == 1:
            consequence = f", so the model is the C-classifier at a capped C, which has nu={fallback_nus[0]:.3g}"
        else:
            consequence = (
                f" for {len(fallback_nus)} of the {pair_count} pairs of classes, so each of those is the C-classifier "
                f"at a capped C. They have up to nu={fallback_nus.max():.3g}"
            )
        warn_caller(
            f"nu={self.nu} leaves no margin that is usable{consequence}. Raise nu above that, or change the kernel."
        )
