"""Upper bounds on the fraction of seeded random problems that an SVM fails to solve.

The certificate tests accept any fit that warns, so without these bounds a solver that always warned would pass.
"""

import warnings
from collections import Counter

import pytest
from sklearn.exceptions import ConvergenceWarning

from sklearn_perceptron_svm import KernelNuSVC, KernelNuSVR, KernelOneClassSVM, KernelSVC, KernelSVR
from tests.helpers.random_problems import draw_svc_problem, draw_svm_problem
from tests.helpers.svm_reference import SKLEARN_EQUIVALENTS

PROBLEM_COUNT = 60  # For each estimator.

# Over 3,000 seeds, at most 2% of an estimator's fits warn of convergence. The bounds allow for the small sample.
MAX_CONVERGENCE_WARNING_RATE = 0.08
MAX_CVXOPT_FAILURE_RATE = 0.05


def iter_random_fits(Estimator):
    """Yield PROBLEM_COUNT tuples of an unfitted `Estimator`, X, y and sample weights."""
    for index in range(PROBLEM_COUNT):
        if Estimator is KernelSVC:
            X, y, weights, parameters = draw_svc_problem(index)
            yield KernelSVC(**parameters), X, y, weights
        else:
            # The seed modulo the number of estimators selects the estimator.
            estimators = list(SKLEARN_EQUIVALENTS)
            yield draw_svm_problem(index * len(estimators) + estimators.index(Estimator))


def record_fit_failures(model, X, y, weights):
    """Fit `model`, and return the set of the kinds of failure that it reported."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            model.fit(X, y, weights)
        except ValueError as error:
            if "C=inf has no solution" in str(error) or "not separable" in str(error):
                return {"unbounded"}
            raise

    failures = set()
    for warning in caught:
        if "cvxopt failed" in str(warning.message):
            failures.add("cvxopt")
        elif issubclass(warning.category, ConvergenceWarning):
            failures.add("convergence")
        elif "leaves no margin" in str(warning.message):
            failures.add("no margin")
    return failures


# Some problems have no solution. Over 3,000 seeds, 30% of the KernelNuSVC problems and 11% of the one-class problems
# have no margin. 8% of the KernelSVC and KernelSVR problems have C=inf, and their duals may be unbounded.
@pytest.mark.parametrize(
    ("Estimator", "max_no_margin_rate", "max_unbounded_rate"),
    [
        (KernelSVC, 0, 0.15),
        (KernelNuSVC, 0.45, 0),
        (KernelSVR, 0, 0.15),
        (KernelNuSVR, 0, 0),
        (KernelOneClassSVM, 0.2, 0),
    ],
)
def test_fit_rarely_fails_on_random_problems(Estimator, max_no_margin_rate, max_unbounded_rate):
    counts = Counter()
    for model, X, y, weights in iter_random_fits(Estimator):
        assert type(model) is Estimator
        counts.update(record_fit_failures(model, X, y, weights))

    assert counts["convergence"] / PROBLEM_COUNT <= MAX_CONVERGENCE_WARNING_RATE, counts
    assert counts["cvxopt"] / PROBLEM_COUNT <= MAX_CVXOPT_FAILURE_RATE, counts
    assert counts["no margin"] / PROBLEM_COUNT <= max_no_margin_rate, counts
    assert counts["unbounded"] / PROBLEM_COUNT <= max_unbounded_rate, counts
