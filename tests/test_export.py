"""`to_sklearn`, and serving through ONNX and skops."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import InferenceSession
from skl2onnx import to_onnx
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from sklearn_perceptron_svm import (
    KernelNuSVC,
    KernelOneClassSVM,
    KernelSVC,
    KernelSVCCV,
    KernelSVR,
    Perceptron,
    SigmoidNeuron,
    to_sklearn,
)
from tests.helpers.datasets import generate_blobs, generate_sine_data
from tests.helpers.paths import PICKLE_DIRECTORY, PROJECT_ROOT
from tests.helpers.svm_reference import SKLEARN_EQUIVALENTS, compute_scores

# skl2onnx reads SVC's deprecated attributes.
pytestmark = pytest.mark.filterwarnings("ignore:Attribute `prob[AB]_` was deprecated:FutureWarning")
BUILTIN_KERNEL_MODELS = [
    KernelSVC(kernel=kernel, gamma=0.05, degree=2, coef0=0.3) for kernel in ("linear", "poly", "rbf", "sigmoid")
]
LINEAR_MODELS = [Perceptron(), SigmoidNeuron()]
parametrize_class_counts = pytest.mark.parametrize("n_classes", [2, 4])
parametrize_containers = pytest.mark.parametrize("container", [np.asarray, sp.csr_array])


def generate_classification_data(n_classes=3):
    """Return X and y of overlapping classes with string labels and non-negative features, and X_test."""
    X, y = generate_blobs(500, n_classes=n_classes, n_features=5)
    X = np.maximum(X + np.random.default_rng(0).normal(size=X.shape) + 1, 0)
    return X[:200], np.array(list("dacbe"))[y[:200]], X[200:]


def assert_same_predictions(exported, model, X):
    assert_array_equal(exported.predict(X), model.predict(X))
    scores = model.decision_function(X)
    assert_allclose(exported.decision_function(X), scores, rtol=0, atol=1e-8 * np.ptp(scores[scores > -1e299]))
    assert hasattr(exported, "predict_proba") == hasattr(model, "predict_proba")
    if hasattr(model, "predict_proba"):
        assert_allclose(exported.predict_proba(X), model.predict_proba(X), atol=0.01 if "SVC" in repr(model) else 1e-12)


def run_onnx(exported, X, dtype=np.float32, zipmap=False):
    X = X.astype(dtype)
    session = InferenceSession(to_onnx(exported, X[:1], options={"zipmap": zipmap}).SerializeToString())
    return session.run(None, {"X": X})


@parametrize_class_counts
@parametrize_containers
@pytest.mark.parametrize("model", BUILTIN_KERNEL_MODELS + LINEAR_MODELS, ids=repr)
def test_to_sklearn_and_onnx_match_model(model, n_classes, container):
    X, y, X_test = generate_classification_data(n_classes)
    model = clone(model).fit(container(X), y)
    exported = to_sklearn(model)
    assert type(exported) in (SVC, linear_model.Perceptron, linear_model.LogisticRegression)
    assert_same_predictions(exported, model, container(X_test))
    assert_same_predictions(exported, model, X_test)

    labels, scores = run_onnx(exported, X_test)
    assert_array_equal(labels, model.predict(X_test))
    if isinstance(model, SigmoidNeuron):
        assert_allclose(scores, model.predict_proba(X_test), atol=1e-4)
    else:
        expected = model.decision_function(X_test)
        if n_classes == 2:  # There is a second column, negated, and the converters differ on which comes first.
            scores = scores[:, 0 if isinstance(exported, SVC) else 1]
        assert_allclose(scores, expected, atol=1e-4 * np.ptp(expected))


def test_documented_onnx_example_matches_model():
    page = (PROJECT_ROOT / "docs/serving.md").read_text(encoding="utf-8")
    X, y, _ = generate_classification_data()
    model = make_pipeline(StandardScaler(), KernelSVC()).fit(X, y)
    namespace = {"X": X, "model": model, "to_sklearn": to_sklearn}
    exec(page.partition("\n## ONNX")[2].partition("```python")[2].partition("```")[0], namespace)
    assert_array_equal(namespace["labels"], model.predict(X))


@parametrize_class_counts
@parametrize_containers
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_to_sklearn_preserves_probabilities(kernel, n_classes, container):
    X, y, X_test = generate_classification_data(n_classes)
    model = KernelSVC(kernel=kernel, probability=True, class_weight={"a": 3}, random_state=0)
    exported = to_sklearn(model.fit(container(X), y))
    assert_same_predictions(exported, model, container(X_test))
    assert_allclose(run_onnx(exported, X_test)[1], model.predict_proba(X_test), atol=0.01)


@pytest.mark.parametrize("parameters", [{"break_ties": True}, {"break_ties": False, "decision_function_shape": "ovo"}])
def test_to_sklearn_preserves_break_ties_and_decision_function_shape(parameters):
    X, y, X_test = generate_classification_data(5)
    model = KernelSVC(kernel="linear", **parameters).fit(X, np.random.default_rng(0).permutation(y))
    exported = to_sklearn(model)
    assert_same_predictions(exported, model, 3 * X_test)
    if not model.break_ties:
        assert_array_equal(run_onnx(exported, X_test, zipmap=True)[0], model.predict(X_test))


def test_to_sklearn_rejects_break_ties_with_ovo_shape():
    model = KernelSVC(break_ties=True, decision_function_shape="ovo")
    with pytest.raises(ValueError, match="break_ties=True"):
        to_sklearn(model.fit(*generate_classification_data(3)[:2]))
    X, y, X_test = generate_classification_data(2)
    assert_same_predictions(to_sklearn(model.fit(X, y)), model, X_test)


@parametrize_class_counts
def test_to_sklearn_exports_linear_kernel_weights_on_unscaled_data(n_classes):
    X, y = load_breast_cancer(return_X_y=True)
    X, y = X + 1000, y + (n_classes - 2) * (X[:, 1] > 19)
    model = KernelSVC(kernel="linear", C=100).fit(X, y)
    exported = to_sklearn(model)
    assert_array_equal(exported.coef_, model.coef_)
    assert_same_predictions(exported, model, X)
    assert np.mean(run_onnx(exported, X)[0] == model.predict(X)) > 0.99


def test_to_sklearn_accepts_model_without_support_vectors():
    X, y, X_test = generate_classification_data(2)
    model = KernelSVC().fit(X, y)
    model.support_ = model.support_[:0]
    model.support_vectors_ = X[:0]
    model.n_support_ = 0 * model.n_support_
    model.dual_coef_ = np.empty((1, 0))
    model.intercept_ = np.array([0.5])
    exported = to_sklearn(model)
    assert_array_equal(exported.decision_function(X_test), 0.5)
    assert_array_equal(run_onnx(exported, X_test)[0], model.classes_[1])


@pytest.mark.parametrize("Estimator", [Perceptron, SigmoidNeuron])
@pytest.mark.parametrize("intercept", [-1.0, 0.0, 1.0])
def test_to_sklearn_preserves_class_of_zero_score(Estimator, intercept):
    model = Estimator().fit([[0, 1], [1, 0]], [0, 1])
    model.coef_ = np.array([[1.0, -1.0]])
    model.intercept_ = np.array([intercept])
    X = np.array([[0, 0], [0, 1], [1, 0], [1, 1], [0, 1 + 2**-52], [1 - 2**-53, 0], [0, 1e-30]])
    assert (model.decision_function(X) == 0).any()
    exported = to_sklearn(model)
    assert_array_equal(exported.predict(X), model.predict(X))
    assert_array_equal(run_onnx(exported, X, np.float64)[0], model.predict(X))


@pytest.mark.parametrize("zero_weight_classes", [["a"], ["e"], ["b", "d"], ["a", "b", "c"]])
@pytest.mark.parametrize(
    "model", [*BUILTIN_KERNEL_MODELS[::2], KernelSVC(probability=True, random_state=0), *LINEAR_MODELS], ids=repr
)
def test_to_sklearn_accepts_zero_weight_classes(model, zero_weight_classes):
    X, y, X_test = generate_classification_data(5)
    model = clone(model).fit(X, y, sample_weight=1.0 - np.isin(y, zero_weight_classes))
    exported = to_sklearn(model)
    assert_same_predictions(exported, model, X_test)
    with np.errstate(over="ignore"):  # A linear model's score for such a class becomes −∞ in float32.
        assert_array_equal(run_onnx(exported, X_test)[0], model.predict(X_test))


@parametrize_class_counts
@parametrize_containers
@pytest.mark.parametrize("kernel", ["laplacian", "cosine", "chi2", rbf_kernel])
def test_to_sklearn_converts_unsupported_kernels_to_callables(kernel, n_classes, container):
    X, y, X_test = generate_classification_data(n_classes)
    model = KernelSVC(kernel=kernel, probability=True, random_state=0).fit(container(X), y)
    if kernel == "chi2" and container is sp.csr_array:
        with pytest.raises(ValueError, match="chi2 kernel takes no sparse"):
            to_sklearn(model)
    else:
        assert_same_predictions(to_sklearn(model), model, container(X_test))


@parametrize_class_counts
def test_to_sklearn_accepts_precomputed_kernel_with_zero_weights(n_classes):
    X, y, X_test = generate_classification_data(n_classes)
    model = KernelSVC(kernel="precomputed").fit(rbf_kernel(X), y, sample_weight=np.arange(len(y)) % 3)
    assert_same_predictions(to_sklearn(model), model, rbf_kernel(X_test, X))


def test_to_sklearn_accepts_string_kernel():
    def count_common_letters(A, B):
        return np.array([[len(set(a) & set(b)) for b in B] for a in A], dtype=float)

    words = ["cab", "bad", "dab", "ace", "zoo", "you", "toy", "two"]
    model = KernelSVC(kernel=count_common_letters).fit(words, [0] * 4 + [1] * 4)
    assert_same_predictions(to_sklearn(model), model, ["bed", "out", "boy"])


def test_to_sklearn_passes_dataframe_to_callable_kernel():
    X, y, X_test = generate_classification_data()
    X, X_test = (pd.DataFrame(rows, columns=list("vwxyz")).assign(note="text") for rows in (X, X_test))
    model = KernelSVC(kernel=lambda A, B: rbf_kernel(A[["v", "y"]], B[["v", "y"]])).fit(X, y)
    assert_same_predictions(to_sklearn(model), model, X_test)


def test_to_sklearn_rejects_callable_that_needs_all_training_rows():
    model = KernelSVC(kernel=lambda A, B: rbf_kernel(A, B, gamma=0.1 / B.var())).fit(
        *generate_classification_data()[:2]
    )
    with pytest.raises(ValueError, match="callable kernel gets only the support vectors"):
        to_sklearn(model)


def test_to_sklearn_rejects_parameter_changed_after_fit():
    model = KernelSVC(kernel="poly").fit(*generate_classification_data()[:2]).set_params(degree=2)
    with pytest.raises(ValueError, match="parameter has changed"):
        to_sklearn(model)


@pytest.mark.parametrize("model", [KernelSVC(), KernelSVC(kernel="linear"), *LINEAR_MODELS], ids=repr)
def test_to_sklearn_preserves_feature_names_and_copies_arrays(model):
    X, y, X_test = generate_classification_data()
    X, X_test = (pd.DataFrame(rows, columns=list("vwxyz")) for rows in (X, X_test))
    model = clone(model).fit(X, y)
    before = pickle.dumps(model)
    exported = to_sklearn(model)
    assert_same_predictions(exported, model, X_test)
    with pytest.raises(ValueError, match="feature names"):
        exported.predict(X_test[list("zyxwv")])
    for value in vars(exported).values():
        if isinstance(value, np.ndarray):
            value[...] = 0
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("model", [KernelSVC(C=0.3, class_weight="balanced"), SigmoidNeuron(C=0.01)], ids=repr)
def test_to_sklearn_parameters_define_same_problem(model):
    X, y, X_test = generate_classification_data(2)
    refitted = clone(to_sklearn(model.fit(X, y))).set_params(tol=1e-8).fit(X, y)
    assert_allclose(refitted.decision_function(X_test), model.decision_function(X_test), atol=0.01)


@pytest.mark.parametrize(
    "model",
    [
        KernelSVCCV(Cs=2, gammas=2, cv=2),
        make_pipeline(StandardScaler(), "passthrough", make_pipeline(KernelSVCCV(Cs=2, gammas=2, cv=2))),
        make_pipeline(FunctionTransformer(lambda X: X**2), Perceptron()),
        GridSearchCV(make_pipeline(StandardScaler(), SigmoidNeuron()), {"sigmoidneuron__C": [0.1, 1]}, cv=2),
        GridSearchCV(Pipeline([("model", Perceptron())]), {"model": [SVC()]}, cv=2),
    ],
)
def test_to_sklearn_converts_pipelines_and_searches(model):
    X, y, X_test = generate_classification_data()
    before = repr(model.fit(X, y))
    exported = to_sklearn(model)
    assert isinstance(exported, Pipeline | SVC)
    assert_same_predictions(exported, model, X_test)
    assert repr(model) == before


@pytest.mark.parametrize(
    "model",
    [
        OneVsRestClassifier(Perceptron()),
        make_pipeline(SelectFromModel(Perceptron()), SigmoidNeuron()),
        GridSearchCV(Perceptron(), {"eta0": [1]}, cv=2, refit=False),
    ],
)
def test_to_sklearn_rejects_unsupported_meta_estimator(model):
    with pytest.raises(ValueError, match="cannot replace the Perceptron"):
        to_sklearn(model.fit(*generate_classification_data()[:2]))


def test_to_sklearn_accepts_models_of_first_release():
    X, records = pickle.loads((PICKLE_DIRECTORY / "0.1.0.pickle").read_bytes())
    for model, *_ in records:
        assert_same_predictions(to_sklearn(model), model, X)


@parametrize_class_counts
@pytest.mark.parametrize("model", [Perceptron(penalty="l1", alpha=0.01), SigmoidNeuron(l1_ratio=1, C=0.05)], ids=repr)
def test_to_sklearn_accepts_sparsified_linear_model(model, n_classes):
    X, y, X_test = generate_classification_data(n_classes)
    model = clone(model).partial_fit(X, y, classes=np.unique(y)).sparsify()
    exported = to_sklearn(model)
    assert_same_predictions(exported, model, sp.csr_array(X_test))
    assert (clone(exported).set_params(max_iter=10**4).fit(X, y).coef_ == 0).any()
    assert_array_equal(run_onnx(exported, X_test)[0], model.predict(X_test))


def test_to_sklearn_requires_fitted_estimator():
    for model in (KernelSVC(), KernelSVCCV(), Perceptron(), make_pipeline(SigmoidNeuron())):
        with pytest.raises(NotFittedError):
            to_sklearn(model)
    with pytest.raises(TypeError, match="not an estimator"):
        to_sklearn("model.pickle")


def test_to_sklearn_detects_changed_sklearn_internals(monkeypatch):
    model = KernelSVC(probability=True, random_state=0).fit(*generate_classification_data()[:2])

    def replace_attribute(name, getter):
        monkeypatch.undo()
        monkeypatch.setattr(SVC, name, property(getter, lambda self, value: None), raising=False)

    replace_attribute("_dual_coef_", lambda self: self._renamed_attribute)
    with pytest.raises(RuntimeError, match="moved"):
        to_sklearn(model)
    replace_attribute("_gamma", lambda self: 1.000001 * self.gamma)
    with pytest.raises(ValueError, match=r"other scores.*moved"):
        to_sklearn(model)
    replace_attribute("_probB", lambda self: np.full(3, 2.0))
    with pytest.raises(ValueError, match="other probabilities"):
        to_sklearn(model)
    replace_attribute("classes_", lambda self: model.classes_[::-1])
    with pytest.raises(ValueError, match="other labels"):
        to_sklearn(model)


def test_exported_pickle_loads_without_this_package():
    X, y, X_test = generate_classification_data()
    estimators = [
        *BUILTIN_KERNEL_MODELS,
        *LINEAR_MODELS,
        KernelSVC(kernel="laplacian", probability=True),
        KernelSVCCV(Cs=2, gammas=2, cv=2),
    ]
    models = [make_pipeline(StandardScaler(), clone(model)).fit(X, y) for model in estimators]
    script = """
import pickle, sys
sys.modules.update(sklearn_perceptron_svm=None, numba=None, cvxopt=None)
results, T = pickle.load(sys.stdin.buffer)
pickle.dump([result.predict(T) for result in results], sys.stdout.buffer)
"""
    pickled = pickle.dumps(([to_sklearn(model) for model in models], X_test))
    output = subprocess.run([sys.executable, "-c", script], input=pickled, capture_output=True, check=True).stdout
    assert_array_equal(pickle.loads(output), [model.predict(X_test) for model in models])


@parametrize_containers
@pytest.mark.parametrize(
    "model",
    [KernelSVC(probability=True), KernelSVC(kernel="linear"), KernelSVCCV(Cs=2, gammas=2, cv=2), *LINEAR_MODELS],
    ids=repr,
)
def test_skops_round_trip_preserves_scores(model, container):
    X, y, X_test = generate_classification_data()
    model = clone(model).fit(container(X), y)
    trusted = [KernelSVC, KernelSVCCV, Perceptron, SigmoidNeuron, sp.csr_matrix]
    loaded = skops.io.loads(skops.io.dumps(model), trusted=trusted)
    assert_array_equal(loaded.decision_function(X_test), model.decision_function(X_test))


@parametrize_containers
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid", "laplacian"])
@pytest.mark.parametrize("Estimator", SKLEARN_EQUIVALENTS)
def test_to_sklearn_onnx_and_skops_match_other_svms(Estimator, kernel, container):
    X, y = generate_sine_data(Estimator, n_classes=3)
    X_test, _ = generate_sine_data(Estimator, seed=1)
    model = Estimator(kernel=kernel, gamma=0.05, degree=2, coef0=0.3)
    model = (model.set_params(nu=0.7) if Estimator is KernelNuSVC else model).fit(container(X), y)
    exported = to_sklearn(model)
    expected = compute_scores(model, X_test)
    assert type(exported) is SKLEARN_EQUIVALENTS[Estimator]
    assert_allclose(compute_scores(exported, container(X_test)), expected, rtol=0, atol=1e-8 * np.ptp(expected))
    assert_allclose(exported.predict(container(X)), model.predict(X), atol=1e-8)  # These include rows on the boundary.
    loaded = skops.io.loads(skops.io.dumps(model), trusted=[Estimator, sp.csr_matrix])
    assert_array_equal(compute_scores(loaded, X_test), expected)
    if kernel != "laplacian":
        rows = X_test.astype(np.float32)
        options = {"zipmap": False} if Estimator is KernelNuSVC else None
        session = InferenceSession(to_onnx(exported, rows[:1], options=options).SerializeToString())
        outputs = session.run(None, {"X": rows})
        assert_allclose(outputs[0].ravel(), model.predict(X_test), atol=1e-4)
        assert_allclose(outputs[-1].squeeze(), expected, atol=1e-4 * np.ptp(expected))


@pytest.mark.filterwarnings("ignore:nu=.* leaves no margin")
@pytest.mark.parametrize("model", [KernelSVR(epsilon=9), KernelOneClassSVM(kernel="linear")])
def test_to_sklearn_accepts_constant_models(model):
    X, y = generate_blobs(gap=0.1)
    assert not len(model.fit(X, y).support_)
    assert_array_equal(to_sklearn(model).predict(X), model.predict(X))


def test_to_sklearn_preserves_nu_svc_probabilities():
    X, y, X_test = generate_classification_data()
    model = KernelNuSVC(probability=True, random_state=0).fit(X, y)
    assert_same_predictions(to_sklearn(model), model, X_test)
