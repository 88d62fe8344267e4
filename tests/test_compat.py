"""Pickles from each release load with all their state, and predict without importing cvxopt."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import sklearn_perceptron_svm
from sklearn_perceptron_svm import Perceptron
from sklearn_perceptron_svm._compat import FORMAT_VERSION
from tests.helpers.paths import PICKLE_DIRECTORY, PROJECT_ROOT

CLASSES = [0, 1, 2]
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
FIRST_RELEASE_PATH = PICKLE_DIRECTORY / "0.1.0.pickle"
parametrize_later_releases = pytest.mark.parametrize(
    "path", sorted(set(FIRST_RELEASE_PATH.parent.glob("*.pickle")) - {FIRST_RELEASE_PATH}), ids=lambda path: path.stem
)


def assert_same_values(actual, expected, name):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same_values(actual[key], value, key)
    elif sp.issparse(expected):
        assert_same_values(actual.toarray(), expected.toarray(), name)
    elif np.asarray(expected).dtype.kind == "f":
        assert_allclose(actual, expected, atol=1e-10, err_msg=name, strict=True)
    else:
        assert_array_equal(actual, expected, err_msg=name)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_first_release_linear_models_support_partial_fit():
    rows, models = pickle.loads((PICKLE_DIRECTORY / "0.1.0.pickle").read_bytes())
    y = np.arange(30) // 10
    for model, scores, _ in models[3:]:
        assert model.get_params() == type(model)().get_params() == clone(model).get_params()
        assert repr(model) == f"{type(model).__name__}()"
        assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(rows), scores, atol=1e-10)
        assert model.partial_fit(rows, y).score(rows, y) > 0.6
        assert len(getattr(model, model._CURVE_ATTRIBUTE)) == 1
    perceptron = Perceptron().partial_fit(rows, y, CLASSES).partial_fit(rows, y)
    assert_allclose(models[5][0].coef_, perceptron.coef_)


def test_first_release_pickles_give_stored_predictions():
    X, models = pickle.loads(FIRST_RELEASE_PATH.read_bytes())
    for model, scores, labels in models:
        assert_allclose(model.decision_function(X), scores, atol=1e-10)
        assert_array_equal(model.predict(X), labels)
        assert model.get_params().keys() == type(model)().get_params().keys()


@parametrize_later_releases
def test_later_release_pickles_give_stored_outputs_and_attributes(path):
    for pickled, rows, parameters, attributes, outputs, scores_after_batch in pickle.loads(path.read_bytes()):
        assert b"sklearn_perceptron_svm._" not in pickled
        model = pickle.loads(pickled)
        assert_same_values(model.get_params(), parameters, "parameters")
        for name, expected in outputs.items():
            assert_same_values(getattr(model, name)(rows), expected, f"{model}.{name}")
        for name, expected in attributes.items():
            assert_same_values(getattr(model, name), expected, f"{model}.{name}")
        if scores_after_batch is not None:
            model.partial_fit(rows, outputs["predict"][::-1])
            assert_same_values(model.decision_function(rows), scores_after_batch, f"{model}.partial_fit")


def test_stored_pickles_cover_every_estimator():
    paths = set(FIRST_RELEASE_PATH.parent.glob("*.pickle")) - {FIRST_RELEASE_PATH}
    public_objects = [getattr(sklearn_perceptron_svm, name) for name in sklearn_perceptron_svm.__all__]
    pickled_types = {type(pickle.loads(case[0])) for path in paths for case in pickle.loads(path.read_bytes())}
    assert pickled_types == {value for value in public_objects if isinstance(value, type)}


@parametrize_later_releases
def test_unpickling_and_predicting_do_not_import_cvxopt(path):
    script = """
import pickle, sys
for pickled, rows, _, _, outputs, _ in pickle.load(sys.stdin.buffer):
    model = pickle.loads(pickled)
    for name in outputs:
        getattr(model, name)(rows)
print("cvxopt" in sys.modules)
import sklearn_perceptron_svm
sklearn_perceptron_svm.KernelSVC(presolve=False).fit([[0], [1]], [0, 1])
print("cvxopt" in sys.modules)
"""
    process = subprocess.run(
        [sys.executable, "-c", script], input=path.read_bytes(), capture_output=True, cwd=PROJECT_ROOT
    )
    assert process.stdout.split() == [b"False", b"True"], process.stderr.decode()


def test_first_release_svms_give_stored_outputs():
    for model, rows, scores, labels, probabilities in pickle.loads((PICKLE_DIRECTORY / "0.1.0-svm.pkl").read_bytes()):
        for estimator in (model, pickle.loads(pickle.dumps(model))):
            assert_allclose(estimator.decision_function(rows), scores, atol=1e-10)
            assert_array_equal(estimator.predict(rows), labels)
            if model.probability:
                assert_allclose(estimator.predict_proba(rows), probabilities, atol=1e-10)


@pytest.mark.parametrize("name", ["KernelSVC", "KernelSVR", "KernelSVCCV", "Perceptron", "SigmoidNeuron"])
def test_pickles_store_the_format_version_and_refuse_a_later_one(name):
    model = getattr(sklearn_perceptron_svm, name)()
    state = model.__getstate__()
    assert state["_format_version"] == FORMAT_VERSION
    assert vars(pickle.loads(pickle.dumps(model))).keys() == vars(model).keys()
    with pytest.raises(ValueError, match=f"format version {FORMAT_VERSION + 1}"):
        model.__setstate__(state | {"_format_version": FORMAT_VERSION + 1})
