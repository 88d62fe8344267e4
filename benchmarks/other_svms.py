"""The groups of the ν-classifier, the regressors and the one-class SVM, and their jobs."""

import timeit
from functools import partial
from importlib import import_module

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.metrics import r2_score

from sklearn_perceptron_svm._kernels.kernel import Kernel, compute_scale_gamma
from sklearn_perceptron_svm.comparison import compute_dual_objective

from .cases import HAS_INTELEX, Case, Group
from .datasets import Dataset
from .jobs import Measurement, run_fastest_trial


def import_estimator(module, name, parameters):
    return getattr(import_module(module), name)(**parameters)


def prepare_targets(model, split):
    """Standardise a regressor's targets. Where a set has only labels, they are a noisy function of the columns."""
    if is_classifier(model):
        return split
    if not is_regressor(model):  # The accuracy is then the fraction of inliers.
        return split._replace(y_train=np.ones(len(split.y_train)), y_test=np.ones(len(split.y_test)))
    train, test = split.y_train, split.y_test
    if len(np.unique(train)) < 30:
        rng = np.random.default_rng(0)
        a, b = rng.normal(size=(2, split.X_train.shape[1])) / np.sqrt(split.X_train.shape[1])
        train, test = (np.sin(X @ a) + X @ b + 0.2 * rng.normal(size=len(X)) for X in (split.X_train, split.X_test))
    return split._replace(y_train=(train - train.mean()) / train.std(), y_test=(test - train.mean()) / train.std())


def time_fit(make_model, split):
    split = prepare_targets(make_model(), split)
    result = run_fastest_trial(make_model, split)
    X = split.X_train
    kernel = Kernel(result.model.kernel, compute_scale_gamma(X, np.ones(len(X))), 3, 0.0)
    return Measurement(result.fit_time, result.accuracy, compute_dual_objective(result.model, kernel, X, split.y_train))


def time_predict(n_rows, make_model, split):
    split = prepare_targets(make_model(), split)
    model = make_model().fit(split.X_train, split.y_train)
    X = split.X_test[np.arange(n_rows) % len(split.y_test)]
    seconds = min(timeit.repeat(lambda: model.predict(X), number=1, repeat=200 if n_rows == 1 else 3))
    predictions = model.predict(split.X_test)
    return Measurement(
        seconds, r2_score(split.y_test, predictions) if is_regressor(model) else np.mean(predictions == split.y_test)
    )


def build_case(name, data, job=time_fit, **parameters):
    makers = {"ours": ("sklearn_perceptron_svm", f"Kernel{name}"), "scikit-learn": ("sklearn.svm", name)}
    if HAS_INTELEX and name != "OneClassSVM":  # It has none.
        makers["intelex"] = "sklearnex.svm", name
    timed = {
        contender: partial(job, partial(import_estimator, *location, parameters))
        for contender, location in makers.items()
    }
    return Case(data, ", ".join([name, *(f"{key}={value}" for key, value in parameters.items())]), timed)


LARGE = [
    build_case("SVR", Dataset("diamonds", 2000)),
    build_case("SVR", Dataset("diamonds", 10_000)),
    build_case("SVR", Dataset("diamonds", 4000), kernel="linear"),
    build_case("SVR", Dataset("generated-narrow", 5000)),
    build_case("NuSVR", Dataset("diamonds", 8000)),
    build_case("NuSVR", Dataset("generated-classes", 3000), nu=0.2),
    build_case("NuSVC", Dataset("magic", 10_000)),
    build_case("NuSVC", Dataset("spambase"), nu=0.2),
    build_case("NuSVC", Dataset("generated-classes")),
    build_case("OneClassSVM", Dataset("magic", 10_000)),
    build_case("OneClassSVM", Dataset("generated-narrow"), nu=0.05),
    build_case("OneClassSVM", Dataset("generated-wide", 3000), nu=0.1),
]
NAMES = "SVR", "NuSVR", "NuSVC", "OneClassSVM"

GROUPS = [
    Group("Other machines, fit of 2,000 rows and more", 6, "dual objective", LARGE),
    Group(
        "Other machines, fit under 2,000 rows",
        1,
        "dual objective",
        [build_case(name, Dataset(data)) for name in NAMES for data in ("breast_cancer", "digits")],
    ),
    Group(
        "Other machines, predicting 4,000 rows",
        2,
        "",
        [build_case(name, Dataset("generated-narrow", 3000), partial(time_predict, 4000)) for name in NAMES],
    ),
    Group(
        "Other machines, predicting one row",
        1,
        "",
        [build_case(name, Dataset("breast_cancer"), partial(time_predict, 1)) for name in NAMES],
    ),
]
