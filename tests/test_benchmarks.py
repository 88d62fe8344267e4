"""The command `python -m benchmarks` and its report."""

import numpy as np

import benchmarks.__main__ as benchmark
from benchmarks.cases import Comparison, Group
from benchmarks.datasets import Dataset
from benchmarks.jobs import Measurement
from benchmarks.report import CaseResult, format_summary_row, iter_summaries
from tests.helpers.datasets import generate_blobs


def test_benchmark_runs_all_groups_and_reruns_selected_groups(tmp_path, monkeypatch):
    def truncate_group(group):
        case = group.cases[0]
        if isinstance(group, Group):  # Keep this package and one peer, since some other peers are slow to compile.
            job_count = 1 if group.name == "Start-up" else 2  # Each start-up job launches three interpreters.
            case = case._replace(data=Dataset("tiny"), jobs=dict(list(case.jobs.items())[:job_count]))
        return group._replace(cases=[case])

    def run_benchmark(*arguments):
        benchmark.main(["--data", directory, "--output", directory, "--pause", "0", "--limit", "120", *arguments])
        return (tmp_path / "benchmark-results.md").read_text(encoding="utf-8").split("\n## ")[1:]

    directory = str(tmp_path)
    rows, labels = generate_blobs(200, gap=1.5)
    np.savez(tmp_path / "tiny.npz", X=rows, y=labels)
    monkeypatch.setattr(
        benchmark, "GROUPS", [truncate_group(group) for group in benchmark.GROUPS if group.name != "First run ever"]
    )
    sections = run_benchmark()
    for group, section in zip(benchmark.GROUPS, sections, strict=True):
        assert ("| tiny" if isinstance(group, Group) else "| Worst") in section
        assert "over 120 s" not in section
    assert (tmp_path / "benchmark.png").stat().st_size > 10_000

    rerun_sections = run_benchmark("--only", "precomputed", "--only", "awkward", "--rows", "99")
    changed = [new for old, new in zip(sections, rerun_sections, strict=True) if old != new]
    assert [section.split()[0] for section in changed if "| 99 × " in section] == ["Awkward", "Precomputed"]
    assert len(changed) == 2


def test_benchmark_summary_reports_time_ratios():
    report_rows = [
        CaseResult("", "iris", "", {"ours": Measurement(0.002), "A": Measurement(0.001), "B": Measurement(0.004)}),
        CaseResult("", "sonar", "", {"ours": Measurement(1), "A": Measurement(9), "B": Measurement(8)}),
        CaseResult("", "digits", "", {"ours": Measurement(1), "A": "over 30 s"}),
    ]
    group = Group("Fit", None, "", [], comparisons=(Comparison(None, 1.5, 0.7), Comparison("B", 3)))
    assert list(map(format_summary_row, iter_summaries([(group, report_rows)]))) == [
        ["Fit", "2 of 3", "2.00×", "0.50×", "1.5×, none under 0.7×", "no", "1", "8.0×", "8.0×"],
        ["Fit, against B", "2", "4.0×", "2.00×", "3×", "yes", "1", "8.0×", "8.0×"],
    ]
