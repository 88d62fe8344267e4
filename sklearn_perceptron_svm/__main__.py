"""The demonstration that `python -m sklearn_perceptron_svm` runs on generated data.

It times `KernelSVCCV` against `GridSearchCV(SVC())`, and the two linear models against their scikit-learn equivalents.
"""

from typing import Any

from numba.core import event
from sklearn import linear_model
from sklearn.base import BaseEstimator, clone
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from . import KernelSVCCV, Perceptron, SigmoidNeuron
from .comparison import Split, Trial, format_table, run_trial

_CS = [0.1, 1.0, 10.0]
_GAMMAS = [0.02, 0.05, 0.1]
_N_JOBS = 2
_N_TEST_SAMPLES = 2000
_N_WARM_UP_SAMPLES = 1000


class _CompilationNotifier(event.Listener):
    """A listener for numba's compilation events, which prints a notice at the first one."""

    has_notified = False

    def on_start(self, _: Any) -> None:
        if not self.has_notified:
            self.has_notified = True
            print("This first run is compiling. Later runs will reuse the code.\n", flush=True)

    def on_end(self, _: Any) -> None:
        """Do nothing. The base class requires this method."""


def _generate_split(n_train_samples: int, n_features: int, **generator_options: Any) -> Split:
    """Return a standardised two-class problem. `generator_options` are passed to `make_classification`."""
    n_samples = n_train_samples + _N_TEST_SAMPLES
    X, y = make_classification(
        n_samples, n_features, n_informative=n_features // 2, random_state=0, **generator_options
    )
    X = scale(X)
    return Split(X[:n_train_samples], y[:n_train_samples], X[n_train_samples:], y[n_train_samples:])


def _run_warm_trial(model: BaseEstimator, split: Split) -> Trial:
    """Time `model` on `split`, excluding the start of worker pools and numba's compilation.

    A warm-up fit on a few samples comes first. If the timed run still has to compile, it is repeated.
    """
    clone(model).fit(split.X_train[:_N_WARM_UP_SAMPLES], split.y_train[:_N_WARM_UP_SAMPLES])
    with event.install_recorder("numba:compile") as compilations:
        result = run_trial(model, split)
    if compilations.buffer:
        return run_trial(clone(model), split)
    return result


def show_search(n_samples: int) -> None:
    """Print the results and times of both grid searches on `n_samples` training samples, and the refit's optimality."""
    split = _generate_split(n_samples, 20)
    grid_size = f"{len(_CS)} Cs by {len(_GAMMAS)} gammas"
    print(f"A five-fold search of {grid_size}, on {n_samples:,} generated rows with {_N_JOBS} workers:\n", flush=True)
    our_trial = _run_warm_trial(KernelSVCCV(Cs=_CS, gammas=_GAMMAS, n_jobs=_N_JOBS), split)
    sklearn_trial = _run_warm_trial(GridSearchCV(SVC(), {"C": _CS, "gamma": _GAMMAS}, n_jobs=_N_JOBS), split)

    rows = [["", "C", "gamma", "fold accuracy", "test accuracy", "seconds"]]
    for name, result in (("KernelSVCCV", our_trial), ("GridSearchCV(SVC())", sklearn_trial)):
        best_values = [f"{value:g}" for value in result.model.best_params_.values()]
        accuracies = [f"{result.model.best_score_:.4f}", f"{result.accuracy:.4f}"]
        rows.append([name, *best_values, *accuracies, f"{result.fit_time:.2f}"])
    print(format_table(rows))

    speedup = sklearn_trial.fit_time / our_trial.fit_time
    agreement = (our_trial.predictions == sklearn_trial.predictions).mean()
    print(f"\nThat is {speedup:.1f} times as fast. Of the test labels, {agreement:.2%} agree.")

    print("\ncvxopt finished the chosen model, which has a certificate of how near the optimum it is:\n")
    search = our_trial.model
    certificate = {"KKT violation": search.kkt_violation_, "relative duality gap": search.relative_gap_}
    print(format_table([(name, f"{values.max():.1e}") for name, values in certificate.items()]), flush=True)


def show_linear_models(n_samples: int) -> None:
    """Print the test accuracy and the fit time of both libraries' linear models on `n_samples` training samples."""
    split = _generate_split(n_samples, 100, n_clusters_per_class=1, class_sep=0.5)
    print(f"\nThe linear models, on {n_samples:,} generated rows of 100 columns:\n", flush=True)
    models = {
        "Perceptron": Perceptron(),
        "  scikit-learn's Perceptron": linear_model.Perceptron(),
        "SigmoidNeuron": SigmoidNeuron(),
        # With its default `tol`, LogisticRegression stops before it reaches the optimum.
        "  scikit-learn's LogisticRegression": linear_model.LogisticRegression(tol=1e-6),
    }

    rows = [("", "test accuracy", "seconds")]
    for name, model in models.items():
        result = _run_warm_trial(model, split)
        rows.append((name, f"{result.accuracy:.4f}", f"{result.fit_time:.3f}"))
    print(format_table(rows))


def main() -> None:
    with event.install_listener("numba:compile", _CompilationNotifier()):
        show_search(5000)
        show_linear_models(50_000)


if __name__ == "__main__":
    main()
