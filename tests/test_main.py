"""The command `python -m sklearn_perceptron_svm`."""

from unittest.mock import patch

import numba
import pytest

import sklearn_perceptron_svm.__main__ as demo


def test_main_prints_search_certificate_and_linear_models(capsys):
    # Fewer rows than the command uses. The CI script runs it at full size.
    show_search = demo.show_search
    show_linear_models = demo.show_linear_models
    with (
        patch.object(demo, "show_search", lambda n_rows: show_search(1500)),
        patch.object(demo, "show_linear_models", lambda n_rows: show_linear_models(5000)),
    ):
        demo.main()
    output = capsys.readouterr().out

    def parse_values(name):
        line = next(line for line in output.splitlines() if line.lstrip().startswith(name))
        return [float(token) for token in line.strip().removeprefix(name).split()]

    search_values = parse_values("KernelSVCCV")
    reference_values = parse_values("GridSearchCV(SVC())")
    assert search_values[:4] == pytest.approx(reference_values[:4], abs=0.004)  # C, gamma and two accuracies
    assert search_values[3] > 0.9
    assert parse_values("KKT violation")[0] < 1e-3
    assert parse_values("relative duality gap")[0] < 1e-4
    assert parse_values("SigmoidNeuron")[0] == pytest.approx(
        parse_values("scikit-learn's LogisticRegression")[0], abs=0.002
    )
    assert parse_values("Perceptron")[0] > 0.7


def test_main_prints_compilation_notice_once(capsys, monkeypatch):
    monkeypatch.setattr(demo, "show_linear_models", lambda n_rows: None)
    functions = [numba.njit(lambda: 1), numba.njit(lambda: 2)]
    monkeypatch.setattr(demo, "show_search", lambda n_rows: [function() for function in functions])
    for n_notices in (1, 0):
        demo.main()
        assert capsys.readouterr().out.count("compiling") == n_notices
