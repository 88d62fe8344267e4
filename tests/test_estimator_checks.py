"""scikit-learn's own checks of the estimator contract."""

import pytest
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from sklearn_perceptron_svm import (
    KernelNuSVC,
    KernelNuSVR,
    KernelOneClassSVM,
    KernelSVC,
    KernelSVCCV,
    KernelSVR,
    Perceptron,
    SigmoidNeuron,
)


@parametrize_with_checks(
    [
        Perceptron(),
        SigmoidNeuron(),
        KernelSVC(),
        KernelSVC(kernel="linear"),
        KernelSVC(kernel="precomputed"),
        KernelSVC(presolve=False),
        KernelSVR(),
        KernelSVR(kernel="linear"),
        KernelSVR(kernel="precomputed"),
        KernelNuSVR(),
        KernelNuSVR(kernel="linear"),
        KernelNuSVR(kernel="precomputed"),
        KernelOneClassSVM(),
        KernelSVCCV(Cs=2, gammas=[0.1, 1]),
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)


# Some checks draw random labels, for which the margin is zero or at the level of round-off.
@pytest.mark.filterwarnings("ignore:The KKT violation:sklearn.exceptions.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:nu=0.3 leaves no margin:UserWarning")
@parametrize_with_checks([KernelNuSVC(nu=0.3)])
def test_estimator_checks_for_nu_svc(estimator, check):
    if check.func.__name__ == "check_class_weight_classifiers":
        # With this check's class weights of 1000 and 0.0001, nu=0.3 is infeasible.
        with pytest.raises(ValueError, match="nu is infeasible"):
            check(estimator)
    else:
        check(estimator)


# Some checks center X on 100, where the round-off of the cubic kernel in float64 exceeds tol.
@pytest.mark.filterwarnings("ignore:The KKT violation:sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([KernelSVC(kernel="poly")])
def test_estimator_checks_with_polynomial_kernel(estimator, check):
    check(estimator)


@parametrize_with_checks([KernelSVC(probability=True, random_state=0)])
def test_estimator_checks_with_probabilities(estimator, check):
    check(estimator)


@pytest.mark.parametrize("model", [Perceptron(), SigmoidNeuron(), KernelSVC(), KernelSVCCV(Cs=1, gammas=1)])
def test_dataframe_column_names_are_checked(model):
    check_dataframe_column_names_consistency(type(model).__name__, model)


@parametrize_with_checks(
    [
        SigmoidNeuron(l1_ratio=1),
        SigmoidNeuron(l1_ratio=0.5),
        *(Perceptron(penalty=penalty) for penalty in ("l1", "l2", "elasticnet")),
    ]
)
def test_estimator_checks_with_penalties(estimator, check):
    check(estimator)
