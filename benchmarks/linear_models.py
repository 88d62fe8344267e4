"""The groups of the perceptron and the sigmoid neuron, and their jobs."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from time import perf_counter

import numpy as np
import scipy.sparse as sp
from scipy.special import log_softmax
from sklearn import linear_model

from sklearn_perceptron_svm import Perceptron, SigmoidNeuron
from sklearn_perceptron_svm.comparison import run_trial

from .cases import HAS_INTELEX, Case, Group
from .datasets import Dataset
from .jobs import Measurement, run_fastest_trial, time_fit

HAS_SKGLM = find_spec("skglm") is not None
BATCH_SIZE = 100  # rows
MAX_FIT_SECONDS = 3  # seconds
TOLERANCES = [10.0**-digits for digits in range(2, 11)]


def time_partial_fit(make_model, split):
    y = split.y_train
    classes = np.unique(y)
    batches = [
        (split.X_train[start : start + BATCH_SIZE], y[start : start + BATCH_SIZE])
        for start in range(0, len(y), BATCH_SIZE)
    ]
    for _ in range(2):
        model = make_model()
        start_time = perf_counter()
        for X, labels in batches:
            model.partial_fit(X, labels, classes=classes)
        seconds = perf_counter() - start_time
    return Measurement(seconds, model.score(split.X_test, split.y_test))


def run_with_hashed_columns(job, bits, split):
    """Run a job with the columns scattered among 2^bits, as a hashing vectoriser leaves them."""
    column_indices = np.sort(np.random.default_rng(0).choice(2**bits, split.X_train.shape[1], replace=False))

    def scatter_columns(X):
        X = sp.csr_array(X)
        return sp.csr_array((X.data, column_indices[X.indices].astype(np.int32), X.indptr), (X.shape[0], 2**bits))

    return job(split._replace(X_train=scatter_columns(split.X_train), X_test=scatter_columns(split.X_test)))


def compute_objective(model, C, l1_ratio, split):
    scores = split.X_train @ model.coef_.T + model.intercept_
    scores = np.c_[np.zeros(len(scores)), scores] if scores.shape[1] == 1 else scores
    labels = np.searchsorted(model.classes_, split.y_train)
    penalty = l1_ratio * abs(model.coef_).sum() + (1 - l1_ratio) * (model.coef_**2).sum() / 2
    return penalty - C * log_softmax(scores, axis=1)[np.arange(len(labels)), labels].sum()


def time_logistic_fit(make_model, tolerances, C, l1_ratio, split):
    """Time the loosest of the tolerances that comes within 1e-6 of the optimum, or else the first slow one."""

    max_objective = (1 + 1e-6) * compute_objective(
        run_trial(make_neuron(C, l1_ratio, split, 1e-10), split).model, C, l1_ratio, split
    )
    make_model = partial(make_model, C, l1_ratio, split)
    run_trial(make_model(tolerances[0]), split)  # Some compile on first use.
    for tol in tolerances:
        result = run_trial(make_model(tol), split)
        value = compute_objective(result.model, C, l1_ratio, split)
        if value <= max_objective or result.fit_time > MAX_FIT_SECONDS:
            break
    if result.fit_time < MAX_FIT_SECONDS / 4:
        result = run_fastest_trial(partial(make_model, tol), split)
    return Measurement(
        result.fit_time,
        result.accuracy,
        value,
        "short of the optimum" if value > max_objective else "",
        value <= max_objective,
    )


def make_neuron(C, l1_ratio, split, tol):
    return SigmoidNeuron(C=C, l1_ratio=l1_ratio, tol=tol)


def make_logistic_regression(C, l1_ratio, split, tol, **parameters):
    return linear_model.LogisticRegression(alpha=1 / C, l1_ratio=l1_ratio, tol=tol, **{"max_iter": 10_000} | parameters)


def make_intelex_model(C, l1_ratio, split, tol):
    from sklearnex.linear_model import LogisticRegression

    return LogisticRegression(C=C, tol=tol, max_iter=10_000)


def make_skglm_model(C, l1_ratio, split, tol):
    from skglm import SparseLogisticRegression

    return SparseLogisticRegression(alpha=1 / C / len(split.y_train), tol=tol, max_iter=100)


def build_perceptron_case(data, job=time_fit):
    makers = {"ours": Perceptron, "scikit-learn": linear_model.Perceptron}
    timed = {name: partial(job, make_model) for name, make_model in makers.items()}
    return Case(data, "fit" if job is time_fit else f"partial_fit by {BATCH_SIZE}", timed)


def build_logistic_case(data, C, l1_ratio, peers):
    ours = {"ours": partial(time_logistic_fit, make_neuron, [SigmoidNeuron().tol], C, l1_ratio)}
    timed = {
        name: partial(time_logistic_fit, make_model, TOLERANCES, C, l1_ratio) for name, make_model in peers.items()
    }
    return Case(data, f"C={C}", ours | timed)


def build_ridge_case(data, is_wide=False):
    solvers = ["lbfgs", "newton-cg"]
    if not is_wide:
        solvers.append("newton-cholesky")
    peers = {solver: partial(make_logistic_regression, solver=solver) for solver in solvers}
    return build_logistic_case(data, 1, 0, peers | ({"intelex": make_intelex_model} if HAS_INTELEX else {}))


def build_lasso_case(data, C):
    # liblinear penalises the intercept, by 1/intercept_scaling. Neither it nor skglm has a softmax with an L1 part.
    peers = {
        "default solver": make_logistic_regression,  # newton-cd-gram, or newton-cd with more features than rows
        "liblinear": partial(make_logistic_regression, solver="liblinear", intercept_scaling=100, max_iter=100),
    }
    return build_logistic_case(
        replace(data, two_classes=data.name in MANY_CLASSES),
        C,
        1,
        peers | ({"skglm": make_skglm_model} if HAS_SKGLM else {}),
    )


def build_hashed_case(ours, peer, job, name, bits):
    makers = {"ours": ours, "scikit-learn": peer} if peer else {"ours": ours}
    timed = {
        contender: partial(run_with_hashed_columns, partial(job, make_model), bits)
        for contender, make_model in makers.items()
    }
    return Case(Dataset("sms-spam"), f"{name}, 2^{bits} columns", timed)


def iter_hashed_cases(bits):
    """scikit-learn takes a step for each column in each pass, so it is left out where that takes minutes."""
    lasso = partial(SigmoidNeuron, l1_ratio=1)
    descent = partial(linear_model.SGDClassifier, loss="log_loss")
    for ours, peer, job, name in [
        (Perceptron, linear_model.Perceptron, time_fit, "Perceptron.fit"),
        (Perceptron, linear_model.Perceptron, time_partial_fit, "Perceptron.partial_fit"),
        (lasso, None, time_fit, "SigmoidNeuron.fit, lasso"),
        (SigmoidNeuron, descent, time_partial_fit, "SigmoidNeuron.partial_fit"),
    ]:
        yield build_hashed_case(ours, peer if bits <= 20 else None, job, name, bits)


TABULAR = [Dataset(name) for name in ("digits", "generated-wide", "spambase", "ijcnn1-12feat", "letter", "a9a")]
TALL, SHORT, TEXT = Dataset("generated-tall"), Dataset("generated-short"), Dataset("sms-spam")
MANY_CLASSES = ("news20", "covtype-15k")
UNTUNED = [Dataset(name) for name in ("magic", "phishing", "cod-rna", "covtype-15k")]  # not used in any tuning
FURTHER = [*UNTUNED, Dataset("w8a")]

GROUPS = [
    Group(
        "Perceptron",
        3,
        "",
        list(map(build_perceptron_case, [*TABULAR, TALL, SHORT, TEXT, Dataset("news20"), *FURTHER])),
    ),
    Group(
        "Perceptron, partial_fit",
        3,
        "",
        [build_perceptron_case(Dataset(name), time_partial_fit) for name in ("generated-narrow", "letter", "sms-spam")],
    ),
    Group(
        "SigmoidNeuron, ridge",
        3,
        "objective",
        [
            *map(build_ridge_case, [*TABULAR, TALL, *FURTHER]),
            build_ridge_case(SHORT, True),
            build_ridge_case(TEXT, True),
        ],
    ),
    Group(
        "SigmoidNeuron, lasso",
        2,
        "objective",
        [
            *(
                build_lasso_case(data, C)
                for data in (Dataset("spambase"), Dataset("generated-wide"))
                for C in (0.03, 1)
            ),
            *(build_lasso_case(Dataset(name), 0.03) for name in ("ijcnn1-12feat", "a9a")),
            *(build_lasso_case(data, 1) for data in (SHORT, TEXT, Dataset("news20"))),
            *(build_lasso_case(data, 0.1) for data in FURTHER),
        ],
    ),
    Group("Hashed columns", None, "", [*iter_hashed_cases(20), *iter_hashed_cases(26)]),
]
