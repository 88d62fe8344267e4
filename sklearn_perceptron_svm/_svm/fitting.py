"""The fit pipeline of all five kernel SVMs, from a validated training set to the fitted attributes and any warnings.

A *formulation* is the function that states and solves one kind of SVM's dual. A *weighting* holds each row's upper
bound C·weight on its dual coefficient, and a *certificate* each dual problem's measures of optimality. The *distinct
rows* are the training rows after duplicates are merged. The *presolve* finds the approximate solution that cvxopt
refines.
"""

import os
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._utils.parallel import limit_blas_threads
from .._utils.progress import show_progress
from .base import BaseKernelSVM
from .classifier import BaseKernelSVC
from .dataset import TrainingSet
from .formulations import Certificate, DualSolution, Formulation
from .trainers import ClassifierTrainer, SingleProblemTrainer, build_kernel
from .warm_start import compute_C_ratio

# The prefix of the path of every source file in this package.
_PACKAGE_PATH_PREFIX = os.path.dirname(os.path.dirname(__file__)) + os.sep


def fit_estimator(
    estimator: BaseKernelSVM, data: TrainingSet, formulation: Formulation, C: float = 1.0
) -> DualSolution:
    """Solve `formulation` on `data`, set the fitted attributes of `estimator`, and warn if the solver fell short.

    An estimator without the parameter C leaves it at 1. The returned solution has a column for each distinct row.
    """
    # NumPy's floating-point warnings are disabled, since overflow is detected in the results and reported from there.
    with (
        limit_blas_threads(),
        np.errstate(all="ignore"),
        # The total is None, since the number of iterations is not known in advance.
        show_progress(estimator, estimator.verbose, None, "iteration") as report_progress,
    ):
        kernel = build_kernel(estimator, data.resolve_gamma(estimator.gamma, estimator.kernel))
        trainer: ClassifierTrainer | SingleProblemTrainer
        if isinstance(estimator, BaseKernelSVC):
            trainer = ClassifierTrainer(
                estimator, data, kernel, n_fits=1, report=report_progress, formulation=formulation
            )
            class_weight = estimator.class_weight
        else:
            trainer = SingleProblemTrainer(estimator, data, kernel, report_progress, formulation)
            class_weight = None

        weighting = data.compute_weighting(C, class_weight, data.weights)
        solution = trainer.solve(weighting, estimator._get_warm_start_model(), compute_C_ratio(estimator._fitted_C, C))
        model, attributes = trainer.build_fitted_state(weighting, solution)
        estimator._set_fitted_attributes(model, attributes)
        estimator._fitted_C = float(C)

    _warn_if_cvxopt_failed(solution.certificate)
    _warn_if_not_converged(estimator)
    return solution


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Emit a warning that is attributed to the first caller outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_PATH_PREFIX,))


def _warn_if_cvxopt_failed(certificate: Certificate) -> None:
    failure_count = np.count_nonzero(certificate.has_cvxopt_failed)
    if failure_count:
        warn_caller(
            f"cvxopt failed numerically in every call for {failure_count} of {len(certificate.intercept)} dual "
            "problems, so their solutions come from the presolve alone. kkt_violation_ gives their accuracy. "
            "Scale the features, or use less extreme parameters."
        )


def _warn_if_not_converged(estimator: BaseKernelSVM) -> None:
    """Warn if a fitted estimator's KKT violation exceeds `tol`, and name the parameters that can reduce it."""
    if estimator.fit_status_ == 0:
        return

    if np.max(estimator.n_iter_) == estimator.max_iter:
        advice = "Raise max_iter."
    else:
        regularization_advice = "lower C" if hasattr(estimator, "C") else "raise nu"
        advice = (
            f"float64 round-off prevents further progress: scale the features, {regularization_advice}, "
            "lower gamma or degree, or raise tol."
        )
    max_violation = float(estimator.kkt_violation_.max())
    warn_caller(
        f"The KKT violation is {max_violation:.3g}, above tol={estimator.tol:.3g}. {advice}", ConvergenceWarning
    )
