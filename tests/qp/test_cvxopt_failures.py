"""The warnings and exceptions of `fit` when cvxopt fails."""

import re
from unittest.mock import patch

import cvxopt.solvers
import numpy as np
import pytest

from sklearn_perceptron_svm import KernelNuSVC, KernelNuSVR, KernelOneClassSVM, KernelSVC, KernelSVCCV, KernelSVR
from sklearn_perceptron_svm._qp.interior_point.cvxopt_adapter import _NUMERICAL_FAILURE_MESSAGES
from tests.helpers.datasets import generate_blobs

X, Y = generate_blobs(gap=2)


MODELS = [
    KernelSVC(),
    KernelSVC(presolve=False),
    KernelSVC(kernel="linear", presolve=False),
    KernelSVCCV(Cs=2, gammas=2),
    KernelNuSVC(),
    KernelSVR(),
    KernelNuSVR(),
    KernelOneClassSVM(),
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("error", [ArithmeticError(), ValueError("Rank(A) < p or Rank([P; A; G]) < n")], ids=repr)
def test_fit_warns_if_every_cvxopt_call_fails_numerically(model, error):
    with patch("cvxopt.solvers.qp", side_effect=error), pytest.warns(UserWarning, match="cvxopt failed"):
        model.fit(X, Y)


def test_fit_does_not_warn_if_later_cvxopt_call_succeeds():
    solve_qp = cvxopt.solvers.qp

    def fail_first_call(**arguments):
        if qp.call_count == 1:
            raise ArithmeticError
        return solve_qp(**arguments)

    with patch("cvxopt.solvers.qp", side_effect=fail_first_call) as qp:
        assert KernelSVC().fit(X, Y).kkt_violation_ < 1e-7
    assert qp.call_count > 1


@pytest.mark.parametrize("error", [ValueError("options['maxiters'] must be a positive integer"), TypeError("'h'")])
def test_fit_propagates_non_numerical_cvxopt_errors(error):
    with patch("cvxopt.solvers.qp", side_effect=error), pytest.raises(type(error)) as raised:
        KernelSVC().fit(X, Y)
    assert raised.value is error


@pytest.mark.parametrize(
    "arguments",
    [{"P": [[np.nan]]}, {"P": [[0.0]], "G": [[0.0]]}, {"initvals": "s"}, {"initvals": "z"}],
    ids=["NaN", "singular", "zero slack", "zero dual variable"],
)
def test_cvxopt_reports_numerical_failures_with_expected_messages(arguments):
    values = {"P": [[1.0]], "q": [1.0], "G": [[1.0]], "h": [1.0]} | arguments
    initvals = {values.pop("initvals"): cvxopt.matrix(0.0)} if "initvals" in values else None
    matrices = {name: cvxopt.matrix(value) for name, value in values.items()}
    with pytest.raises(ValueError, match="|".join(map(re.escape, _NUMERICAL_FAILURE_MESSAGES))):
        cvxopt.solvers.qp(**matrices, initvals=initvals, options={"show_progress": False})
