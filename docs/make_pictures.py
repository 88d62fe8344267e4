"""Draw the pictures of the README and the manual:  python docs/make_pictures.py"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits, make_moons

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
from sklearn_perceptron_svm.plotting import LossCurveDisplay, MarginDisplay, SearchDisplay, TubeDisplay


def create_panels(n_panels, height=3.8):
    """A row of axes that is as wide as a page of the manual, so that its text is shown at full size."""
    return plt.subplots(1, n_panels, figsize=(9, height), dpi=100, layout="constrained")


def plot_side_by_side(display, models, X, y):
    figure, axes = create_panels(len(models))
    for model, ax in zip(models, axes, strict=True):
        display.from_estimator(model.fit(X, y), X, y, ax=ax)
        ax.set_title(repr(model), fontsize="medium")
    return figure


def plot_three_models(X, y):
    """The panels are too narrow for a legend each."""
    figure = plot_side_by_side(MarginDisplay, [Perceptron(), SigmoidNeuron(), KernelSVC(C=10)], X, y)
    handles, labels = figure.axes[-1].get_legend_handles_labels()
    figure.legend(handles, ["class 0", "class 1", *labels[2:]], loc="outside lower center", ncols=4, frameon=False)
    for ax in figure.axes:
        ax.get_legend().remove()
        ax.set(ylim=ax.dataLim.intervaly, xticks=[], yticks=[])
    figure.set_figheight(3.4)
    return figure


def plot_learning_curves():
    X, y = load_digits(return_X_y=True)
    figure, axes = create_panels(2, height=3)
    for model, ax in zip([Perceptron(), SigmoidNeuron()], axes, strict=True):
        LossCurveDisplay.from_estimator(model.fit(X / 16, y == 5), ax=ax)
        ax.set_title(repr(model), fontsize="medium")
    return figure


def main(output_directory):
    moons = make_moons(150, noise=0.22, random_state=3)
    plot_three_models(*moons).savefig(output_directory / "models.png")
    models = [KernelNuSVC(nu=0.25), KernelOneClassSVM(nu=0.1, gamma=2)]
    plot_side_by_side(MarginDisplay, models, *moons).savefig(output_directory / "nu.png")

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, 60)
    models = [KernelSVR(epsilon=0.3), KernelNuSVR(nu=0.5)]
    plot_side_by_side(TubeDisplay, models, x[:, None], np.sin(x) + 0.2 * rng.normal(size=60)).savefig(
        output_directory / "tube.png"
    )
    plot_learning_curves().savefig(output_directory / "learning.png")

    search = KernelSVCCV(Cs=7, gammas=7).fit(*make_moons(600, noise=0.3, random_state=0))
    SearchDisplay.from_estimator(search).figure_.savefig(output_directory / "search.png", dpi=100)


if __name__ == "__main__":
    main(Path(__file__).parent)
