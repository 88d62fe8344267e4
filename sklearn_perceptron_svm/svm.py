"""The kernel support vector classifier with the regularization parameter C."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ._kernels.kernel import KernelName
from ._svm.c_svc import solve_c_svc
from ._svm.classifier import BaseKernelSVC
from ._svm.dataset import TrainingSet
from ._svm.fitting import fit_estimator
from ._utils.atomic_fit import as_atomic_fit
from ._utils.parameters import check_positive
from ._utils.typing import Data
from ._utils.validation import ClassWeight


class KernelSVC(BaseKernelSVC):
    """A kernel support vector classifier, trained by solving the Wolfe dual with cvxopt.

    For each pair of classes it maximizes Σα − ½ ΣΣ αᵢαⱼyᵢyⱼK(xᵢ, xⱼ) subject to Σyα = 0 and
    0 ≤ αᵢ ≤ C·class weight·sample weight. It is a replacement for `sklearn.svm.SVC`, and also reports the KKT
    violation and the duality gap of its solution.

    Parameters
    ----------
    C : float, default=1.0
        The penalty on margin violations. `numpy.inf` gives a hard margin.
    kernel : str or callable, default="rbf"
        One of "linear", "poly", "rbf", "sigmoid", "laplacian", "cosine", "chi2" and "precomputed". A callable
        takes two collections of samples, without conversion, and returns the matrix of their kernel values.
    degree : int, default=3
        The degree of the polynomial kernel, (gamma·x·x′ + coef0)^degree.
    gamma : "scale", "auto" or float, default="scale"
        The kernel's coefficient. "scale" is 1/(n_features·X.var()), and "auto" is 1/n_features.
    coef0 : float, default=0.0
        The constant in the polynomial kernel and in the sigmoid kernel, tanh(gamma·x·x′ + coef0).
    shrinking : bool, default=True
        Whether the presolve temporarily excludes samples that are far from the margin. The solution is the same.
    probability : bool, default=False
        Whether to fit `predict_proba`, by five-fold cross-validation. It changes nothing else, so `predict` need not
        be its argmax. SVC's default, "deprecated", means False.
    tol : float, default=1e-3
        The largest KKT violation to accept. Most fits end far below it.
    cache_size : float, default=200
        The memory for cached kernel values, in megabytes.
    class_weight : dict, "balanced" or None, default=None
        A factor on C for each class. "balanced" gives every class the same total weight.
    verbose : bool, default=False
        Whether to show a progress bar.
    max_iter : int, default=-1
        The maximum number of outer iterations, each of which is a presolve and a call to cvxopt. With -1 there is no
        limit, and a fit ends when it converges or stops improving.
    decision_function_shape : "ovr" or "ovo", default="ovr"
        Whether `decision_function` has a column per class or per pair. It never affects `predict`.
    break_ties : bool, default=False
        Whether tied votes go to the class with the largest sum of pairwise scores, and not to the first class.
    random_state : int, RandomState or None, default=None
        Seeds the folds of `probability=True`, and nothing else.
    presolve : bool, default=True
        Whether to identify the bounded multipliers first, so that cvxopt solves only for the others. Without it,
        cvxopt solves the whole dual, which needs O(n²) memory and O(n³) time unless the kernel is linear.
    warm_start : bool, default=False
        Whether `fit` starts from the previous solution. Unless the kernel is indefinite, the optimum is the same.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels. Pairs come in the order (0, 1), (0, 2), …, (1, 2), … A positive score favors the first
        class of a pair, except that with two classes a score ≥ 0 means `classes_[1]`.
    support_ : ndarray of shape (n_support,)
        The indices of the training samples with α > 0, grouped by class.
    support_vectors_ : ndarray or sparse matrix of shape (n_support, n_features)
        Those samples; empty for a precomputed kernel.
    n_support_ : ndarray of shape (n_classes,)
        The number of support vectors of each class.
    dual_coef_ : ndarray of shape (n_classes - 1, n_support)
        The dual coefficients y·α. Pair (i, j) keeps class i's in row j - 1, and class j's in row i.
    intercept_ : ndarray of shape (n_pairs,)
        The constant in each pair's score.
    coef_ : ndarray of shape (n_pairs, n_features)
        The weights of a linear kernel. Read-only: it is derived from `dual_coef_` and `support_vectors_`.
    kkt_violation_ : ndarray of shape (n_pairs,)
        The violation of the optimality conditions over all samples, including a bound on round-off.
    dual_objective_ : ndarray of shape (n_pairs,)
        The value of the dual objective.
    relative_gap_ : ndarray of shape (n_pairs,)
        (primal − dual)/primal, which bounds the distance from the optimum.
    margin_ : ndarray of shape (n_pairs,)
        2/‖w‖. NaN for an indefinite kernel, or a pair with a class of zero weight.
    n_iter_ : ndarray of shape (n_pairs,)
        The number of outer iterations.
    fit_status_ : int
        0 if every pair met `tol`, and otherwise 1.
    gamma_ : float
        The value of gamma that was used.
    class_weight_ : ndarray of shape (n_classes,)
        The factor on C for each class.
    probA_, probB_ : ndarray of shape (n_pairs,), or empty
        The probability of a pair's first class is 1/(1 + exp(A·score + B)). With two classes, as in SVC, that score
        is minus `decision_function`.
    shape_fit_ : tuple of int
        The shape of the training data.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had any.

    Examples
    --------
    >>> from sklearn_perceptron_svm import KernelSVC
    >>> X, y = [[1, 1], [-1, -1], [1, -1], [-1, 1]], [0, 0, 1, 1]
    >>> svc = KernelSVC(kernel="poly", degree=2, gamma=1, coef0=1, C=float("inf")).fit(X, y)
    >>> svc.dual_coef_.round(6)
    array([[-0.125, -0.125,  0.125,  0.125]])
    >>> svc.predict([[2, 3], [2, -3]])
    array([0, 1])
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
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
        self.C = C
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
        """Solve the dual for each pair of classes.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            The training samples; for a precomputed kernel, their square Gram matrix.
        y : array of shape (n_samples,)
            Their labels.
        sample_weight : array of shape (n_samples,), default=None
            A weight of k is equivalent to k copies of the sample.

        Returns
        -------
        self : KernelSVC
        """
        self._check_parameters()
        data = TrainingSet.validate(self, X, y, sample_weight)
        fit_estimator(self, data, solve_c_svc, self.C)
        return self

    def _check_parameters(self) -> None:
        check_positive("C", self.C, allow_inf=True)
        super()._check_parameters()
