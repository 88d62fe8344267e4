"""The held-out log loss of `probability=True`, beside SVC's:  python -m benchmarks.probabilities"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from sklearn_perceptron_svm import KernelSVC
from sklearn_perceptron_svm.comparison import format_table

SPLIT_COUNT = 3
HEADER = ("Case", "Training rows, classes", "KernelSVC", "SVC", "Ratio")


class CalibrationCase(NamedTuple):
    name: str
    load: Callable
    n_train: int
    parameters: dict = {}  # noqa: RUF012
    weights: Callable | None = None  # of a random generator and a number of rows


class Loss(NamedTuple):
    name: str
    n_train: int
    n_classes: int
    ours: float
    svc: float

    @property
    def ratio(self):
        return self.ours / self.svc


def load_bundled(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return X if name == "digits" else scale(X), y


def load_one_digit():
    X, y = digits()
    return X, y == 8


def generate_classes(class_fractions, flipped=0.0):
    options = {"n_classes": len(class_fractions), "weights": class_fractions, "flip_y": flipped, "random_state": 1}
    return datasets.make_classification(5000, 12, n_informative=7, **options)


def generate_clouds(n_classes):
    return datasets.make_blobs(60 * n_classes, 10, centers=n_classes, cluster_std=4, random_state=0)


def generate_categories():
    """Four yes-or-no columns, so that every row has many copies, under both labels."""
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(4000, 4))
    return X, X @ [2, -2, 1, 0.5] + 3 * X[:, 0] * X[:, 1] + rng.logistic(size=4000) > 1.5


digits, cancer = partial(load_bundled, "digits"), partial(load_bundled, "breast_cancer")
noisy, rare = partial(generate_classes, [0.65, 0.35], 0.15), partial(generate_classes, [0.97, 0.03])
uneven = partial(generate_classes, [0.7, 0.2, 0.07, 0.03])
BALANCED = {"class_weight": "balanced"}
CASES = [
    CalibrationCase("breast cancer", cancer, 300),
    CalibrationCase("breast cancer, linear", cancer, 300, {"kernel": "linear"}),
    CalibrationCase("breast cancer, C=0.01", cancer, 300, {"C": 0.01}),
    CalibrationCase("breast cancer, 10 rows a class", cancer, 20),
    CalibrationCase("noisy labels, C=100", noisy, 600, {"C": 100}),
    CalibrationCase("noisy labels, class weights 1 and 10", noisy, 600, {"class_weight": {0: 1, 1: 10}}),
    CalibrationCase("noisy labels, weights 50 to 500", noisy, 400, weights=lambda rng, n: rng.uniform(50, 500, n)),
    CalibrationCase("noisy labels, log-normal weights", noisy, 400, weights=lambda rng, n: rng.lognormal(0, 1.5, n)),
    CalibrationCase("noisy labels, weights 1/400", noisy, 400, weights=lambda rng, n: np.full(n, 1 / n)),
    CalibrationCase("3% positives", rare, 1500),
    CalibrationCase("3% positives, balanced", rare, 1500, BALANCED),
    CalibrationCase("3% positives, C=0.1", rare, 1500, {"C": 0.1}),
    CalibrationCase("one digit against the rest, C=0.1", load_one_digit, 900, {"C": 0.1}),
    CalibrationCase("four yes-or-no columns", generate_categories, 1000),
    CalibrationCase("iris", partial(load_bundled, "iris"), 75),
    CalibrationCase("wine", partial(load_bundled, "wine"), 90),
    CalibrationCase("digits", digits, 900),
    CalibrationCase("digits, linear", digits, 900, {"kernel": "linear"}),
    CalibrationCase("digits, 3 rows a class", digits, 30),
    CalibrationCase("digits, 6 rows a class, C=0.1", digits, 60, {"C": 0.1}),
    CalibrationCase("digits, weights 50 to 500", digits, 400, weights=lambda rng, n: rng.uniform(50, 500, n)),
    CalibrationCase("digits, weights 1/400", digits, 400, weights=lambda rng, n: np.full(n, 1 / n)),
    CalibrationCase("classes of 70% to 3%", uneven, 1000),
    CalibrationCase("classes of 70% to 3%, balanced", uneven, 1000, BALANCED),
    CalibrationCase("classes of 70% to 3%, C=0.1", uneven, 1000, {"C": 0.1}),
    CalibrationCase("40 clouds, 8 rows a class", partial(generate_clouds, 40), 320),
]


def measure_log_loss(case):
    """Return both log losses, each the mean of `SPLIT_COUNT` stratified splits."""
    X, y = case.load()
    losses = np.zeros((SPLIT_COUNT, 2))
    for seed in range(SPLIT_COUNT):
        X_train, X_test, y_train, y_test = train_test_split(
            X, y, train_size=case.n_train, stratify=y, random_state=seed
        )
        weights = case.weights and case.weights(np.random.default_rng(seed), case.n_train)
        for k, estimator_class in enumerate((KernelSVC, SVC)):
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # SVC's `probability` is deprecated.
                model = estimator_class(probability=True, random_state=seed, **case.parameters).fit(
                    X_train, y_train, weights
                )
                losses[seed, k] = log_loss(y_test, model.predict_proba(X_test))
    return Loss(case.name, case.n_train, len(model.classes_), *losses.mean(axis=0))


def compute_table_rows(cases=CASES):
    """Return the cells under `HEADER`: a row for each case, then the geometric mean and the worst of the ratios."""
    losses = [measure_log_loss(case) for case in cases]
    ratios = [loss.ratio for loss in losses]
    rows = [
        (loss.name, f"{loss.n_train:,}, {loss.n_classes}", f"{loss.ours:.4f}", f"{loss.svc:.4f}", f"{loss.ratio:.2f}")
        for loss in losses
    ]
    summary = {"Geometric mean": np.exp(np.mean(np.log(ratios))), "Worst": max(ratios)}
    return rows + [(name, "", "", "", f"{ratio:.2f}") for name, ratio in summary.items()]


if __name__ == "__main__":
    print(format_table([HEADER, *compute_table_rows()]))
