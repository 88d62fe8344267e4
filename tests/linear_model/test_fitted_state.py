"""The state of a linear model: its public attributes define it, and a failed call leaves it unchanged."""

import copy
import pickle
import sys
import tracemalloc

import joblib
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression

from sklearn_perceptron_svm import Perceptron, SigmoidNeuron
from sklearn_perceptron_svm._utils.atomic_fit import as_atomic_fit
from tests.helpers.datasets import generate_blobs

MODELS = [Perceptron(), Perceptron(penalty="elasticnet", alpha=0.01), SigmoidNeuron(), SigmoidNeuron(l1_ratio=0.5)]
X, Y = generate_blobs(90, n_classes=3, n_features=5, gap=3)
CLASSES = [0, 1, 2]


@pytest.fixture(params=MODELS, ids=repr)
def model(request):
    return clone(request.param)


@pytest.fixture(params=["fit", "partial_fit"])
def fitted_model(request, model):
    return model.fit(X, Y) if request.param == "fit" else model.partial_fit(X, Y, CLASSES).partial_fit(X, Y)


def expand_columns(X, n_features):
    """Return X as a CSR matrix with `n_features` columns, among which its own are evenly spaced."""
    X = sp.csr_array(X)
    return sp.csr_array((X.data, X.indices * (n_features // X.shape[1]), X.indptr), (X.shape[0], n_features))


def assert_same_state(model, reference):
    assert_array_equal(model.decision_function(X), reference.decision_function(X))
    assert_array_equal(model.partial_fit(X, Y).coef_, reference.partial_fit(X, Y).coef_)
    assert_array_equal(getattr(model, model._CURVE_ATTRIBUTE)[-1], getattr(reference, reference._CURVE_ATTRIBUTE)[-1])


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.fit(X[:, :2], 0 * Y),
        lambda model: model.fit(1e200 * X[:, :2], Y),
        lambda model: model.partial_fit(np.r_[X, 1e200 * X], np.r_[Y, Y]),
        lambda model: model.partial_fit(X, Y + 1),
    ],
)
def test_failed_call_leaves_state_unchanged(fitted_model, call):
    reference = copy.deepcopy(fitted_model)
    with pytest.raises(ValueError, match=r"class|overflow"):
        call(fitted_model)
    assert pickle.dumps(copy.deepcopy(fitted_model)) == pickle.dumps(copy.deepcopy(reference))
    assert_same_state(fitted_model, reference)


def test_failed_first_partial_fit_leaves_model_unfitted(model):
    with pytest.raises(ValueError, match="overflow"):
        model.partial_fit(1e200 * X, Y, CLASSES)
    assert vars(model) == model.get_params()


def test_partial_fit_interrupted_at_any_line_leaves_state_unchanged(model):
    X_wide = expand_columns(X * (abs(X) > 0.7), 1000)
    # The last line of this wrapper runs after the new state is committed, so it is not interrupted.
    atomic_fit_code = as_atomic_fit(lambda self: self).__code__

    def create_model():
        return clone(model).partial_fit(X_wide[:1], Y[:1], CLASSES).partial_fit(X_wide[1:40], Y[1:40])

    def trace_and_interrupt(frame, event, _):
        nonlocal remaining_line_count
        if "sklearn_perceptron_svm" not in frame.f_globals["__name__"] or frame.f_code is atomic_fit_code:
            return None
        if event == "line":
            remaining_line_count -= 1
        if remaining_line_count < 0:
            raise KeyboardInterrupt
        return trace_and_interrupt

    expected = create_model().partial_fit(X_wide[40:], Y[40:]).coef_
    tracer = sys.gettrace()
    for line_index in range(10_000):
        streamed = create_model()
        remaining_line_count = line_index
        sys.settrace(trace_and_interrupt)
        try:
            streamed.partial_fit(X_wide[40:], Y[40:])
            break
        except KeyboardInterrupt:
            assert_array_equal(streamed.partial_fit(X_wide[40:], Y[40:]).coef_, expected)
        finally:
            sys.settrace(tracer)
    assert line_index > 100


def test_partial_fit_with_zero_weights_leaves_state_unchanged(fitted_model):
    reference = copy.deepcopy(fitted_model)
    fitted_model.partial_fit(X, Y, sample_weight=np.zeros(len(Y)))
    assert fitted_model.n_iter_ == reference.n_iter_
    assert_array_equal(
        getattr(fitted_model, fitted_model._CURVE_ATTRIBUTE), getattr(reference, reference._CURVE_ATTRIBUTE)
    )
    assert_same_state(fitted_model, reference)


def test_first_partial_fit_rejects_zero_sample_weight_but_not_zero_class_weight(model):
    with pytest.raises(ValueError, match="zero"):
        model.partial_fit(X, Y, CLASSES, np.zeros(len(Y)))
    model.set_params(class_weight={0: 0, 1: 1, 2: 1}).partial_fit(X[Y == 0], Y[Y == 0], CLASSES)
    assert not model.decision_function(X).any()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["coef_", "intercept_"])
def test_edited_coef_and_intercept_define_model(fitted_model, name, in_place):
    if in_place:
        getattr(fitted_model, name)[1] += 1e6
    else:
        edited = getattr(fitted_model, name).copy()
        edited[1] += 1e6
        setattr(fitted_model, name, edited)
    assert_allclose(fitted_model.decision_function(X), X @ fitted_model.coef_.T + fitted_model.intercept_)
    reference = pickle.loads(pickle.dumps(fitted_model))
    assert np.min(getattr(fitted_model.partial_fit(X[:2], Y[:2]), name)[1]) > 9e5
    assert_same_state(fitted_model, reference.partial_fit(X[:2], Y[:2]))


def test_partial_fit_is_unaffected_by_copying_pickling_and_sparsify(model, tmp_path):
    def reload_read_only(model):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        joblib.dump(model, path)
        return joblib.load(path, mmap_mode="r")

    def train_shallow_copy(model):
        copy.copy(model).partial_fit(X, 2 - Y).partial_fit(X, 2 - Y).predict(X)
        return model

    reference = model.partial_fit(X, Y, CLASSES)
    accessed = clone(model).partial_fit(X, Y, CLASSES)
    for access in (reload_read_only, train_shallow_copy, model.__class__.sparsify):
        accessed = access(accessed)
        assert_same_state(reference, accessed)


@pytest.mark.parametrize("container", [np.array, np.ndarray.tolist, sp.csc_matrix, np.float32])
@pytest.mark.parametrize("has_classes", [False, True])
def test_partial_fit_resumes_from_assigned_weights(model, container, has_classes):
    reference = LogisticRegression().fit(X, Y)
    assigned_coef = 100 * reference.coef_
    model.coef_ = container(assigned_coef)
    model.intercept_ = list(100 * reference.intercept_)
    if has_classes:
        model.classes_ = CLASSES
        assert_array_equal(model.predict(X), reference.predict(X))
    model.partial_fit(X[:4], Y[:4], CLASSES)
    assert_allclose(model.coef_, assigned_coef, atol=10)
    assert model.n_features_in_ == 5


def test_partial_fit_does_not_modify_assigned_arrays(fitted_model):
    coef = fitted_model.coef_ = np.ones((3, 5))
    intercept = fitted_model.intercept_ = np.ones(3)
    fitted_model.partial_fit(X, Y).partial_fit(X, Y).predict(X)
    assert (np.c_[coef, intercept] == 1).all()


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_training_does_not_modify_wide_sparse_input(model, method):
    rows = sp.random_array((90, 500), density=0.05, format="csr", rng=0)
    before = rows.copy()
    arguments = {"classes": CLASSES} if method == "partial_fit" else {}
    getattr(model, method)(rows, Y, **arguments).predict(rows)
    assert_array_equal(rows.data, before.data)
    assert_array_equal(rows.indices, before.indices)


def test_small_partial_fit_stays_near_assigned_weights():
    reference = LogisticRegression().fit(X, Y)
    model = SigmoidNeuron()
    model.coef_ = reference.coef_
    model.intercept_ = reference.intercept_
    assert_allclose(model.partial_fit(X[:10], Y[:10], CLASSES).coef_, reference.coef_, atol=0.3)


def test_partial_fit_accepts_unsorted_assigned_classes(fitted_model):
    reference = copy.deepcopy(fitted_model)
    names = np.array(["c", "a", "b"])
    fitted_model.classes_ = names
    assert_array_equal(fitted_model.partial_fit(X, names[Y], ["a", "b", "c"]).coef_, reference.partial_fit(X, Y).coef_)


@pytest.mark.parametrize(
    ("name", "value"), [("coef_", np.ones((1, 5))), ("coef_", np.full((3, 5), np.nan)), ("intercept_", np.ones(2))]
)
def test_partial_fit_rejects_invalid_assigned_weights(fitted_model, name, value):
    setattr(fitted_model, name, value)
    with pytest.raises(ValueError, match=name):
        fitted_model.partial_fit(X, Y)


def test_partial_fit_learns_class_that_had_zero_weight(model):
    model.fit(X, Y, sample_weight=Y != 1).partial_fit(X[Y != 1], Y[Y != 1])
    assert 1 not in model.predict(X)
    for _ in range(20):
        model.partial_fit(X, Y)
    assert np.mean(model.predict(X[Y == 1]) == 1) > 0.4


@pytest.mark.parametrize("container", [np.array, sp.csr_array])
def test_sparsify_and_densify_preserve_scores(fitted_model, container):
    fitted_model.coef_[:, 1:3] = 0
    fitted_model.coef_[0] = 0
    expected = fitted_model.decision_function(container(X))
    coef = fitted_model.coef_
    assert sp.issparse(fitted_model.sparsify().sparsify().coef_)
    assert_allclose(pickle.loads(pickle.dumps(fitted_model)).decision_function(container(X)), expected, atol=1e-12)
    assert_array_equal(fitted_model.densify().densify().coef_, coef)


def test_sparsify_requires_fitted_model(model):
    with pytest.raises(NotFittedError):
        model.sparsify()


def test_partial_fit_allocates_no_memory_for_unused_columns(model):
    rows = sp.csr_array(X * (abs(X) > 0.7))
    X_wide = expand_columns(rows, 5 * 2**20)
    reference = clone(model)
    for start in range(0, 90, 3):
        if start == 9:
            tracemalloc.start()
        batch = slice(start, start + 3)
        scores = model.partial_fit(X_wide[batch], Y[batch], CLASSES).decision_function(X_wide)
        assert_allclose(
            scores, reference.partial_fit(rows[batch].toarray(), Y[batch], CLASSES).decision_function(rows), atol=1e-9
        )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert_allclose(model.coef_[:, :: 2**20], reference.coef_, atol=1e-9)
    assert len(pickle.dumps(model.sparsify())) < 3000
    assert_array_equal(model.decision_function(X_wide), scores)


def test_fit_ignores_unused_columns(model):
    model.set_params(**{"shuffle": False} if isinstance(model, Perceptron) else {"tol": 1e-12})
    expected = clone(model).fit(X, Y).coef_
    coef = model.fit(expand_columns(X, 5000), Y).coef_
    assert_allclose(coef[:, ::1000], expected, atol=1e-6)
    assert np.count_nonzero(coef) == np.count_nonzero(expected)
    assert not model.fit(sp.csr_array((90, 5000)), Y).coef_.any()


def test_partial_fit_appends_to_learning_curve(fitted_model):
    initial_curve = getattr(fitted_model, fitted_model._CURVE_ATTRIBUTE)
    initial_copy = initial_curve.copy()
    for _ in range(9):
        fitted_model.partial_fit(X, Y)
    curve = getattr(fitted_model, fitted_model._CURVE_ATTRIBUTE)
    assert len(curve) == len(initial_copy) + 9
    assert_array_equal(curve[:-9], initial_copy)
    assert_array_equal(initial_curve, initial_copy)
