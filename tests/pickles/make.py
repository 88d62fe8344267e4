"""Store a fitted model of every kind, with its outputs, as <the version in pyproject.toml>.pickle.

Run it from the root, with the lower bounds of the dependencies, so that the file loads with all later versions:

    PYTHONPATH=. python tests/pickles/make.py

Never replace the file of a published release.
"""

import pickle
import tomllib
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn.datasets import load_iris
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale

import sklearn_perceptron_svm as package

METHODS = "predict", "decision_function", "predict_proba", "score_samples"


def iter_fitted_models():
    """Yield each model with rows that it can score."""
    X, y = (array[::5] for array in load_iris(return_X_y=True))
    X = scale(X)
    sparse = sp.csr_array(X.clip(0))
    regression_target = X[:, 0] * X[:, 1]
    classifiers = package.KernelSVC, package.KernelNuSVC
    for Estimator in (*classifiers, package.KernelSVR, package.KernelNuSVR, package.KernelOneClassSVM):
        target = y if Estimator in classifiers else regression_target
        for kernel, rows in ("rbf", X), ("laplacian", sparse), ("linear", X + 3), ("linear", sparse):
            yield Estimator(kernel=kernel).fit(rows, target), rows
    for Estimator in classifiers:
        yield Estimator(probability=True, random_state=0).fit(X, y), X
    yield package.KernelSVC(probability=True, random_state=0).fit(X, np.where(y == 1, "yes", "no")), X
    yield package.KernelSVC(kernel="precomputed").fit(rbf_kernel(X), y), rbf_kernel(X[:8], X)
    yield package.KernelSVC(kernel=np.inner).fit(X, y), X
    yield package.KernelSVCCV(Cs=2, gammas=2, probability=True, random_state=0).fit(X, y), X
    scoring = ["accuracy", "f1_macro"]
    yield package.KernelSVCCV(Cs=2, kernel="linear", scoring=scoring, refit="accuracy").fit(X, y), X
    for LinearModel, l1_parameters in (
        (package.Perceptron, {"penalty": "l1", "alpha": 0.01}),
        (package.SigmoidNeuron, {"l1_ratio": 1}),
    ):
        yield LinearModel().fit(X, y), X
        yield LinearModel(**l1_parameters).fit(X, y), X
        yield LinearModel(**l1_parameters).fit(sparse, y).sparsify(), sparse
        yield LinearModel().partial_fit(X, y, classes=[0, 1, 2]), X
        yield LinearModel(**l1_parameters).partial_fit(sparse, y, classes=[0, 1, 2]), sparse


def create_record(model, rows):
    """Pickle the model before any use, and record its outputs, attributes, and scores after one more batch."""
    pickled = pickle.dumps(model)
    public = [name for name in dir(model) if name.endswith("_") and name[0] != "_" and hasattr(model, name)]
    attributes = {name: getattr(model, name) for name in public if name not in ("best_estimator_", "scorer_")}
    outputs = {name: getattr(model, name)(rows) for name in METHODS if hasattr(model, name)}
    scores_after_batch = None
    if hasattr(model, "partial_fit"):
        scores_after_batch = pickle.loads(pickled).partial_fit(rows, outputs["predict"][::-1]).decision_function(rows)
    return pickled, rows, model.get_params(), attributes, outputs, scores_after_batch


if __name__ == "__main__":
    directory = Path(__file__).parent
    version = tomllib.loads((directory.parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    (directory / f"{version}.pickle").write_bytes(pickle.dumps([create_record(*case) for case in iter_fitted_models()]))
