"""Time our estimators beside their peers, and write a table and a chart."""

import argparse
import json
import sys
import time
import traceback
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from .cases import StaticTable
from .datasets import load_split
from .groups import GROUPS
from .jobs import start_worker
from .report import CaseResult, describe_environment, format_cell, write_chart, write_table


def run_job(job, data):
    warnings.simplefilter("ignore")  # The reported objective shows whether a peer converged.
    return job(load_split(data))


def describe_shape(split):
    return f"{split.X_train.shape[0]:,} × {split.X_train.shape[1]:,}, {len(set(split.y_train))}"


class Runner:
    """Runs jobs one at a time in another process, which can be stopped at the time limit."""

    def __init__(self, pause):
        self.pause = pause
        self.pool = start_worker()

    def load(self, data):
        """Load the data in the worker, which caches it, and return a description of its shape."""
        return self.pool.submit(run_job, describe_shape, data).result()

    def run(self, job, data, limit):
        """Return the job's result, or why there is none."""
        self.load(data)  # Starting and loading do not count towards the limit.
        time.sleep(self.pause)  # The last contender's threads may still be spinning.
        try:
            return self.pool.submit(run_job, job, data).result(limit)
        except TimeoutError:
            reason = f"over {limit:g} s"
        except Exception as error:  # A peer may not support this scikit-learn, or this input.
            traceback.print_exc()
            reason = f"failed: {type(error).__name__}"
        self.pool.shutdown(kill_workers=True)
        self.pool = start_worker()
        return reason


def measure_group(group, runner, options):
    """Return the result of each case of the group whose data is available."""
    case_results = []
    limit = options.limit or group.limit
    for case in group.cases:
        rows = min(filter(None, [case.data.rows, options.rows]), default=None)
        data = replace(case.data, rows=rows, data_directory=options.data)
        if data.is_available:
            # Our time limit is longer, since the first fit may compile.
            results = {
                contender: runner.run(job, data, limit * (4 if contender == "ours" else 1))
                for contender, job in case.jobs.items()
            }
            name = ", ".join(filter(None, [str(data), case.setting]))
            print(
                name,
                *(f"{contender}: {format_cell(result)}" for contender, result in results.items()),
                sep="\n    ",
                flush=True,
            )
            case_results.append(CaseResult(name, data.name, runner.load(data), results))
    return case_results


def write_report(saved, output_directory):
    measured = [
        (
            group,
            case_results
            if isinstance(group, StaticTable)
            else [CaseResult.from_json(*case_result) for case_result in case_results],
        )
        for group in GROUPS
        if (case_results := saved.get(group.name, {}).get("lines"))
    ]
    environments = dict.fromkeys(saved[group.name]["environment"] for group, _ in measured)
    write_table(measured, environments, output_directory / "benchmark-results.md")
    write_chart(measured, output_directory / "benchmark.png")


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of real sets, as described in docs/benchmarks.md")
    parser.add_argument("--only", action="append", help="rerun the groups whose names contain this; may be repeated")
    parser.add_argument("--rows", type=int, help="train on at most this many rows")
    parser.add_argument("--limit", type=float, help="seconds before a peer is stopped (default: 30 in most groups)")
    parser.add_argument("--pause", type=float, default=0.15, help="seconds between jobs (default 0.15)")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs", help="default: docs/")
    options = parser.parse_args(arguments)
    if options.data and not any(options.data.glob("*.npz")):
        parser.error(f"{options.data} holds no .npz files")
    options.groups = {}
    for substring in options.only or [""]:
        if not (matches := {group.name: group for group in GROUPS if substring.lower() in group.name.lower()}):
            parser.error(
                f"no group's name contains {substring!r}. They are:" + "".join(f"\n  {group.name}" for group in GROUPS)
            )
        options.groups |= matches
    return options


def main(arguments=None):
    options = parse_arguments(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    json_path = options.output / "benchmark-results.json"
    saved = json.loads(json_path.read_text()) if options.only and json_path.exists() else {}
    environment_description = describe_environment() + (
        f" At most {options.rows:,} training rows." if options.rows else ""
    )
    runner = Runner(options.pause)
    failed = []
    try:
        for group in options.groups.values():
            start_time = time.perf_counter()
            if isinstance(group, StaticTable):
                case_results = group.tabulate(group.cases)
            else:
                case_results = measure_group(group, runner, options)
                failed += [
                    f"{group.name}: {case_result.name}"
                    for case_result in case_results
                    if isinstance(case_result.results["ours"], str)
                ]
            json_path.write_text(
                json.dumps(
                    saved | {group.name: {"environment": environment_description, "lines": case_results}},
                    default=np.generic.item,
                )
            )
            saved = json.loads(json_path.read_text())
            print(f"== {group.name}: done in {time.perf_counter() - start_time:.0f} s", flush=True)
    finally:
        runner.pool.shutdown(kill_workers=True)
        write_report(saved, options.output)
    if failed:
        sys.exit("\n".join(["Our estimator gave no result in:", *failed]))


if __name__ == "__main__":
    main()
