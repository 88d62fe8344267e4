"""The table and the chart."""

import os
import platform
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from threadpoolctl import threadpool_info

from .cases import HAS_INTELEX, HINGE, Comparison, Group
from .jobs import Measurement


class CaseResult(NamedTuple):
    name: str
    data_name: str
    shape: str
    results: dict[str, Measurement | str]  # or why there is none

    @classmethod
    def from_json(cls, name, data_name, shape, results):
        results = {
            contender: result if isinstance(result, str) else Measurement(*result)
            for contender, result in results.items()
        }
        return cls(name, data_name, shape, results)

    def compute_ratio(self, peer=None):
        """A peer's time over ours, by default the fastest's. If every peer fell short, the closest counts."""
        finished = {contender: result for contender, result in self.results.items() if isinstance(result, Measurement)}
        ours = finished.pop("ours", None)
        peers = [result for contender, result in finished.items() if peer in (None, contender)]
        if not (ours and peers):
            return None
        counted = [result for result in peers if result.is_comparable] or [
            min(peers, key=lambda result: result.objective)
        ]
        return min(result.seconds for result in counted) / ours.seconds


class Summary(NamedTuple):
    name: str
    comparison: Comparison
    n_cases: int
    ratios: list[float]
    untuned: list[float]  # those of the ratios


def list_comparisons(group):
    """Return the rows that a group has in the summary."""
    if group.comparisons or not group.target:
        return group.comparisons
    return [Comparison(None, group.target, group.min_ratio)]


def iter_summaries(measured):
    for group, case_results in measured:
        for comparison in list_comparisons(group) if isinstance(group, Group) else ():
            applicable = [
                case_result for case_result in case_results if comparison.peer in (None, *case_result.results)
            ]
            ratios = [
                (case_result.data_name, ratio)
                for case_result in applicable
                if (ratio := case_result.compute_ratio(comparison.peer))
            ]
            if ratios:
                name = f"{group.name}, against {comparison.peer}" if comparison.peer else group.name
                untuned = [ratio for data_name, ratio in ratios if data_name in group.untuned]
                yield Summary(name, comparison, len(applicable), [ratio for _, ratio in ratios], untuned)


def format_ratio(ratio):
    return f"{ratio:.{1 if ratio >= 3 else 2}f}×" if ratio else "–"


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def format_cell(result):
    if isinstance(result, str):
        return result
    seconds = result.seconds
    time = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
    objective = "" if result.objective is None else f"{result.objective:.8g}"
    accuracy = "" if result.accuracy is None else f"{result.accuracy:.2%}"
    return " · ".join(filter(None, [f"**{time}**", accuracy, objective, result.note]))


def format_markdown_table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def describe_environment():
    packages = ["scikit-learn", "numpy", "numba", "cvxopt"]
    if HAS_INTELEX:
        packages.insert(1, "scikit-learn-intelex")
    blas = max((pool for pool in threadpool_info() if pool["user_api"] == "blas"), key=lambda p: p["num_threads"])
    return (
        f"{platform.system()} on {platform.machine()} with {os.cpu_count()} cores; "
        f"{blas['internal_api']} ({blas.get('architecture', 'default')} kernels) on {blas['num_threads']} threads; "
        f"Python {platform.python_version()}, " + ", ".join(f"{name} {version(name)}" for name in packages) + "."
    )


def format_summary_row(summary):
    def format_mean_and_worst(ratios):
        return [format_ratio(compute_geometric_mean(ratios)), format_ratio(min(ratios))] if ratios else ["–", "–"]

    name, (_, target, min_ratio), n_cases, ratios, untuned = summary
    count = str(n_cases) if len(ratios) == n_cases else f"{len(ratios)} of {n_cases}"
    target_text = (f"{target:.3g}×" if target else "–") + (f", none under {min_ratio:g}×" if min_ratio else "")
    is_met = target and compute_geometric_mean(ratios) >= target and min(ratios) >= (min_ratio or 0)
    met_text = "–" if not target else "yes" if is_met else "no"
    return [
        name,
        count,
        *format_mean_and_worst(ratios),
        target_text,
        met_text,
        str(len(untuned)),
        *format_mean_and_worst(untuned),
    ]


def describe_primal_excess(case_results):
    """A sentence on how our primal objective compares with liblinear's, if both were measured."""
    pairs = [(case_result.results["ours"], case_result.results.get(HINGE)) for case_result in case_results]
    objectives = [[getattr(result, "objective", None) for result in pair] for pair in pairs]
    ratios = [ours / theirs for ours, theirs in objectives if ours and theirs]
    if not ratios:
        return ""
    return f"Our primal objective is {min(ratios):.5f} to {max(ratios):.5f} times that of {HINGE}; the target is 1.001."


def format_section(group, case_results):
    if not isinstance(group, Group):
        return [group.note, format_markdown_table(group.header, case_results)]
    names = list(dict.fromkeys(name for case_result in case_results for name in case_result.results))
    peers = [comparison.peer for comparison in group.comparisons] or ([None] if len(names) > 1 else [])
    columns = [getattr(case_result.results["ours"], "columns", None) or {} for case_result in case_results]
    headings = list(dict.fromkeys(heading for cells in columns for heading in cells))
    rows = [
        [case_result.name + (" †" if case_result.data_name in group.untuned else ""), case_result.shape]
        + [format_ratio(case_result.compute_ratio(peer)) for peer in peers]
        + [format_cell(case_result.results.get(name, "")) for name in names]
        + [cells.get(heading, "") for heading in headings]
        for case_result, cells in zip(case_results, columns, strict=True)
    ]
    ratio_headings = [f"Ratio to {peer}" if peer else "Ratio" for peer in peers]
    return [
        group.note,
        describe_primal_excess(case_results),
        group.objective and f"Each cell: time · accuracy · {group.objective}.",
        format_markdown_table(["Case", "Rows × features, classes", *ratio_headings, *names, *headings], rows),
    ]


def write_table(measured, environments, path):
    header = ["Against the fastest peer, unless one is named", "Cases", "Geometric mean", "Worst", "Target", "Met"]
    header += ["Cases kept aside", "Their mean", "Their worst"]
    parts = [
        "# Benchmark results",
        "Written by `python -m benchmarks`; [benchmarks.md](benchmarks.md) gives the method.",
        *environments,
        "![Each case's ratio, by group](benchmark.png)",
        "A ratio is the peer's time over ours. † marks a set that was kept aside from tuning for speed.",
        format_markdown_table(header, map(format_summary_row, iter_summaries(measured))),
    ]
    for group, case_results in measured:
        parts += [f"## {group.name}", *format_section(group, case_results)]
    path.write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")


MARKS = {
    "a case": {"marker": "o", "color": "tab:blue", "alpha": 0.45, "markersize": 6, "markeredgewidth": 0},
    "kept aside": {"marker": "o", "color": "navy", "markerfacecolor": "none", "markersize": 7},
    "geometric mean": {"marker": "D", "color": "black", "markersize": 5.5},
    "target": {"marker": "|", "color": "tab:orange", "markersize": 16, "markeredgewidth": 2.5},
    "floor": {"marker": "|", "color": "tab:red", "markersize": 10, "markeredgewidth": 1.5},
}


def write_chart(measured, path):
    summaries = list(iter_summaries(measured))
    figure = Figure(figsize=(9, 1.5 + 0.29 * len(summaries)), layout="constrained")
    ax = figure.subplots()
    for row, (_, comparison, _, ratios, untuned) in enumerate(summaries):
        values = (
            ratios,
            untuned,
            [compute_geometric_mean(ratios)],
            [comparison.target or np.nan],
            [comparison.min_ratio or np.nan],
        )
        for points, style in zip(values, MARKS.values(), strict=True):
            ax.plot(points, [row] * len(points), linestyle="", **style)
        if row % 2:
            ax.axhspan(row - 0.5, row + 0.5, color="black", alpha=0.05, linewidth=0)
    ax.axvline(1, color="grey", linewidth=1)
    ax.set(
        xscale="log", xlabel="the peer's time over ours: right of 1× we are faster", ylim=(len(summaries) - 0.5, -0.6)
    )
    ax.set_yticks(range(len(summaries)), [summary.name for summary in summaries])
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.xaxis.set_minor_formatter("")
    ax.tick_params(axis="x", labeltop=True)
    ax.grid(axis="x", which="both", alpha=0.2)
    handles = [Line2D([], [], linestyle="", label=label, **style) for label, style in MARKS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=100)
