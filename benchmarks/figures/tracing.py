"""Measure the overhead and the accuracy of `solvemeter trace`.

The script builds its test programs with mpicc and mpifort, and starts mpiexec itself. Run it from
the checkout's root:

    python -m benchmarks.figures.tracing calls|hpcc|imbalance
"""

import re
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median
from typing import cast

import click

from solvemeter.analysis.traces.totals import call_totals
from solvemeter.analysis.uncertainty import median_with_interval
from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.benchmarks.run.hpl_dat import HplVariant, format_hpl_dat
from solvemeter.harness.records.result import ParallelResult
from solvemeter.harness.storage.run_file import read_run

from .bench import PROGRAMS, Bench
from .measuring import median_with_range

# These software events need no PMU, and take one system call to read, as hardware counters do.
_EVENTS = "perf::TASK-CLOCK,perf::PAGE-FAULTS,perf::MINOR-FAULTS,perf::MAJOR-FAULTS"
_TRACE_OPTIONS = {
    "bare": None,
    "clocks": ["--counter-source", "clocks"],
    "counters": ["--events", _EVENTS],
}


@click.group(help=__doc__)
@click.option(
    "--suffix", default=".openmpi", show_default=True, help="The ending of mpicc and mpiexec."
)
@click.pass_context
def main(context: click.Context, suffix: str) -> None:
    folder = context.with_resource(tempfile.TemporaryDirectory(dir="."))
    context.obj = Bench(Path(folder).absolute(), suffix)


@main.command()
@click.option("--rounds", default=9, show_default=True)
@click.pass_obj
def calls(bench: Bench, rounds: int) -> None:
    """Measure the nanoseconds that a trace adds to each kind of MPI call."""
    program = bench.build("calls.c")
    times_ns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for mode, options in _TRACE_OPTIONS.items():
            for call, text in re.findall(r"(?m)^(.+): ([\d.]+)$", bench.run(1, [program], options)):
                times_ns[call][mode].append(float(text))
    rows = []
    for call, by_mode in times_ns.items():
        bare, *traced = by_mode.values()
        added = ([ns - own for ns, own in zip(each, bare, strict=True)] for each in traced)
        rows.append([call, *map(median_with_range, [bare, *added])])
    print_table(["Call", "Bare (ns)", "Added", "Added with counters"], rows)


@main.command()
@click.option("--size", default=5000, show_default=True)
@click.option("--rounds", default=15, show_default=True)
@click.pass_obj
def hpcc(bench: Bench, size: int, rounds: int) -> None:
    """Measure how much longer hpcc takes when traced, on the slower of two ranks."""
    (bench.folder / "hpccinf.txt").write_text(format_hpl_dat(size, (1, 2), [128], [HplVariant()]))
    seconds = defaultdict(list)
    for number in range(rounds):
        for mode in sorted(("bare", "clocks"), reverse=number % 2 == 1):
            timed = ["bash", "-c", 'TIMEFORMAT="took %R s"; time "$0"', shutil.which("hpcc") or ""]
            output = bench.run(2, timed, _TRACE_OPTIONS[mode])
            seconds[mode].append(max(map(float, re.findall(r"took ([\d.]+) s", output))))
    calls_per_rank = sum(total.calls for total in (call_totals(bench.trace) or {}).values()) / 2
    bare_seconds = median_with_range(seconds["bare"])
    print(f"bare: {bare_seconds} s, with {calls_per_rank:,.0f} calls on each rank")
    added = (
        100 * (traced / bare - 1)
        for bare, traced in zip(seconds["bare"], seconds["clocks"], strict=True)
    )
    print(f"added by the trace, in per cent: {median_with_interval(list(added))}")


@main.command()
@click.option("--rounds", default=7, show_default=True)
@click.pass_obj
def imbalance(bench: Bench, rounds: int) -> None:
    """Measure the error of the traced load balance and parallel efficiency.

    The errors are in percentage points, against the times that the test programs measure
    themselves.
    """
    c, python = [bench.build("imbalance.c")], [sys.executable, str(PROGRAMS / "imbalance.py")]
    programs = {"C": c, "Fortran": [bench.build("imbalance.f90")], "Python": python}
    commands = {name: [*program, "0.05"] for name, program in programs.items()}
    commands |= {f"{name}, polling": [*commands[name], "poll"] for name in ("C", "Python")}
    rows = []
    for name, command in commands.items():
        truths, balance_errors, parallel_errors, are_exact = [], [], [], True
        for _ in range(rounds):
            lines = re.findall(r"(?m)^ *([\d.]+) +([\d.]+)$", bench.run(2, command, []))
            worked, elapsed = ([float(line[field]) for line in lines] for field in (0, 1))
            result = cast(ParallelResult, read_run(bench.trace).result)
            assert result.load_balance
            assert result.parallel_efficiency
            truths.append(100 * fmean(worked) / max(worked))
            balance_errors.append(100 * result.load_balance - truths[-1])
            parallel_errors.append(
                100 * (result.parallel_efficiency - fmean(worked) / max(elapsed))
            )
            sums = [t for n, t in (call_totals(bench.trace) or {}).items() if "llreduce" in n]
            are_exact &= [(total.calls, total.bytes) for total in sums] == [(20, 16000)]
        errors = map(median_with_range, (balance_errors, parallel_errors))
        rows.append([name, median(truths), *errors, "yes" if are_exact else "no"])
    headings = ["Program", "True balance", "Balance error", "Efficiency error", "Exact counts"]
    print_table(headings, rows)


if __name__ == "__main__":
    main()
