"""The example in README.md."""

from tests.helpers.paths import PROJECT_ROOT


def test_readme_example_runs_and_prints_high_scores(capsys):
    readme = (PROJECT_ROOT / "README.md").read_text(encoding="utf-8")
    exec(readme.split("```python")[1].split("```")[0], {})
    scores = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(scores) == 4
    assert min(scores) > 0.9
