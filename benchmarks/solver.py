"""The groups without a peer: what cvxopt adds to a fit, and how a fit grows to a million rows."""

import tempfile
from collections import Counter
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from sklearn_perceptron_svm import KernelSVC
from sklearn_perceptron_svm._qp import solver
from sklearn_perceptron_svm._qp.interior_point import step_qp
from sklearn_perceptron_svm._qp.linear import feature_space, strategy
from sklearn_perceptron_svm.comparison import Split, run_trial

from .cases import Case, Group
from .datasets import Dataset
from .jobs import Measurement, start_worker, time_fit

STAGES = {
    "presolve": [
        (solver, "run_presolve"),
        (strategy, "run_linear_presolve"),
        (feature_space, "_presolve_in_feature_space"),
    ],
    "cvxopt's stage": [(solver, "solve_subproblems"), (feature_space, "_solve_with_cvxopt")],
}


def time_stages(model, split):
    """Fit on one thread, and sum the seconds in each of `STAGES`."""
    stage_seconds = Counter()

    def call_and_time(stage, function, *arguments, **keywords):
        start_time = perf_counter()
        result = function(*arguments, **keywords)
        stage_seconds[stage] += perf_counter() - start_time
        return result

    with threadpool_limits(1), ExitStack() as patches:
        for stage, functions in STAGES.items():
            for module, name in functions:
                patches.enter_context(patch.object(module, name, partial(call_and_time, stage, getattr(module, name))))
        return run_trial(model, split), stage_seconds


def measure_cvxopt_gain(make_model, split):
    """Compare the KKT violation after one outer iteration with and without cvxopt's step, and time each stage."""

    def fit_one_iteration():
        return make_model(max_iter=1).fit(split.X_train, split.y_train).kkt_violation_.max()

    def skip_step_qp(system, variables, *_):
        # Patching cvxopt itself would still run the crossover, and so overstate the violation.
        return variables.beta.copy(), np.zeros(len(variables.beta) + system.n_auxiliary)

    with patch.object(step_qp, "solve_step_qp", skip_step_qp):
        without_cvxopt = fit_one_iteration()
    with_cvxopt = fit_one_iteration()
    result, stage_seconds = time_stages(make_model(), split)
    final = result.model.kkt_violation_.max()
    columns = {
        "Violation, cvxopt's result thrown away": f"{without_cvxopt:.1e}",
        "With it kept": f"{with_cvxopt:.1e}",
        "Rounds": str(np.max(result.model.n_iter_)),
        "Final violation": f"{final:.1e}",
        "Thrown away over final": f"{without_cvxopt / final:.2g}",
    }
    time_fractions = {f"Time in {stage}": f"{stage_seconds[stage] / result.fit_time:.0%}" for stage in STAGES}
    return Measurement(result.fit_time, columns=columns | time_fractions)


def warm_up_worker(X, y):
    KernelSVC().fit(X, y).predict(X[:100])
    return psutil.Process().pid


def fit_saved(path):
    with np.load(path) as file:
        return time_fit(KernelSVC, Split(**file))


def measure_scaling(split):
    """Fit all the rows in a fresh process, whose resident memory is read from this one."""
    X, y = split.X_train, split.y_train
    tenth = time_fit(KernelSVC, split._replace(X_train=X[: len(y) // 10], y_train=y[: len(y) // 10]))
    with tempfile.TemporaryDirectory() as directory, start_worker() as pool:
        path = Path(directory, "split.npz")
        np.savez(path, **split._asdict())
        process = psutil.Process(pool.submit(warm_up_worker, X[:500], y[:500]).result())
        before = peak = process.memory_info().rss + sum(array.nbytes for array in split)
        future = pool.submit(fit_saved, path)
        while wait([future], timeout=0.02).not_done:
            peak = max(peak, process.memory_info().rss)
    result = future.result()
    return result._replace(
        columns={
            "Time for a tenth of the rows": f"{tenth.seconds:.2f} s",
            "Time over that": f"{result.seconds / tenth.seconds:.1f}",
            "Peak memory beyond the data": f"{(peak - before) / 1e6:.0f} MB",
        }
    )


CVXOPT_CASES = [
    (Dataset("generated-narrow", 500), "rbf", 1),
    (Dataset("spambase"), "rbf", 1),
    (Dataset("generated-narrow"), "rbf", 10),
    (Dataset("magic"), "rbf", 100),
    (Dataset("cod-rna", 30_000), "rbf", 1),
    (Dataset("generated-large", 100_000), "rbf", 1),
    (Dataset("generated-wide", 5000), "rbf", 1),
    (Dataset("sms-spam"), "rbf", 10),
    (Dataset("digits"), "rbf", 1),
    (Dataset("letter"), "rbf", 10),
    (Dataset("breast_cancer", scaling="none"), "linear", 1),
    (Dataset("magic"), "linear", 1),
    (Dataset("generated-large", 100_000), "linear", 1),
    (Dataset("sms-spam"), "linear", 1),
]

GROUPS = [
    Group(
        "cvxopt finishes the fit",
        None,
        "",
        [
            Case(
                data, f"{kernel}, C={C}", {"ours": partial(measure_cvxopt_gain, partial(KernelSVC, kernel=kernel, C=C))}
            )
            for data, kernel, C in CVXOPT_CASES
        ],
        note="The first two violations are after one round of the presolve and cvxopt. The target for the ratio is "
        "at least 5. Times are on one thread.",
    ),
    Group(
        "A million rows",
        None,
        "",
        [Case(Dataset("generated-large", 1_000_000), "", {"ours": measure_scaling})],
        limit=120,
        note="The targets are at most 70 times the time for a tenth of the rows, and 800 MB beyond the data.",
    ),
]
