"""Measure how well and how fast solvemeter explains and predicts a traced program's time.

The script builds its test programs with mpicc, and starts mpiexec itself. It needs two cores, and
Debian's lammps and lammps-examples. Run it from the checkout's root:

    python -m benchmarks.figures.losses truth|lammps|replay|latency|own-cores|speed
"""

import json
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from solvemeter.analysis.traces.calls import Calls
from solvemeter.analysis.traces.dependencies import Dependencies
from solvemeter.analysis.traces.replay import Network, fit_network, replay
from solvemeter.analysis.traces.span import EVERYTHING
from solvemeter.analysis.traces.waits import Causes, CriticalPath, Totals
from solvemeter.analysis.traces.what_if import predict_time
from solvemeter.analysis.uncertainty import median_with_interval
from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.harness.launch import processes
from solvemeter.harness.storage.run_file import count_bursts, count_rows

from .bench import PROGRAMS, Bench
from .measuring import measure_command, median_with_range
from .truth import errors_in_points

_MELT = Path("/usr/share/lammps/examples/melt/in.melt")
_NO_COUNTERS = ["--counter-source", "clocks"]
_rounds = click.option("--rounds", default=7, show_default=True)


@click.group(help=__doc__)
@click.pass_context
def main(context: click.Context) -> None:
    folder = context.with_resource(tempfile.TemporaryDirectory(dir="."))
    context.obj = Bench(Path(folder).absolute(), ".openmpi")


def shown(path: Path) -> dict[str, Any]:
    return json.loads(processes.output_of([*processes.SOLVEMETER, "show", "--json", str(path)]))


def lammps_command(bench: Bench, box: int, steps: int) -> list[str]:
    """Write LAMMPS's melt example with another size and length, and return the command for it."""
    text = _MELT.read_text().replace("0 10", f"0 {box}").replace("250", str(steps))
    (bench.folder / "in.melt").write_text(text)
    return ["lmp", "-in", "in.melt", "-log", "none"]


def solve(bench: Bench, solver: str, size: int, prefix: Sequence[str] = ()) -> None:
    """Solve a system on two ranks into the bench's trace. `prefix` is put before the command."""
    words = f"run --solver {solver} --size {size} --grid 1x2 --force -o {bench.trace}".split()
    bench.trace.unlink(missing_ok=True)
    processes.output_of([*prefix, *processes.SOLVEMETER, *words])


def print_errors(heading: str, errors: Mapping[Any, Sequence[float]], *keys: str) -> None:
    rows = [[*key, median_with_range(values)] for key, values in errors.items()]
    print_table([*keys, heading], rows, len(keys))


@main.command()
@_rounds
@click.pass_obj
def truth(bench: Bench, rounds: int) -> None:
    """Compare waits and efficiencies with those that programs with built-in losses measure."""
    program, rows = bench.build("waits.c", "-g"), []
    for pattern in ("late_sender", "chain", "imbalance"):
        worst, named = [], 0
        for _ in range(rounds):
            output = bench.run(2, [program, pattern, "0.05"], _NO_COUNTERS)
            truths, result = list(map(json.loads, re.findall("{.*}", output))), shown(bench.trace)
            worst.append(max(map(abs, errors_in_points(result, truths).values())))
            named += result["losses"][0]["place"]["line"] == max(t["guilty_line"] for t in truths)
        rows.append([pattern, median_with_range(worst), f"{named} of {rounds}"])
    program, worst, named = bench.build("serial_section.c", "-g", "-fopenmp"), [], 0
    for _ in range(rounds):
        output = bench.run(1, ["env", "OMP_NUM_THREADS=4", program], _NO_COUNTERS)
        true, result = json.loads(re.findall("{.*}", output)[0]), shown(bench.trace)
        loss, seconds = result["losses"][0], result["span"]["seconds"]
        of_efficiency = result["parallel_efficiency"] - true["parallel_efficiency"]
        of_loss = (loss["seconds"] - true["lost_seconds"]) / seconds
        worst.append(100 * max(abs(of_efficiency), abs(of_loss)))
        named += loss["place"]["line"] == true["line"]
    rows.append(["serial section", median_with_range(worst), f"{named} of {rounds}"])
    print_table(["Program", "Largest error (points)", "Guilty line first"], rows)


@main.command()
@click.option("--rounds", default=41, show_default=True)
@click.pass_obj
def lammps(bench: Bench, rounds: int) -> None:
    """Measure how much longer LAMMPS's own loop takes when it is traced and sampled."""
    command, seconds = lammps_command(bench, 14, 1500), defaultdict[bool, list[float]](list)
    for number in range(rounds):
        for is_traced in sorted((False, True), reverse=number % 2 == 1):
            output = bench.run(2, command, _NO_COUNTERS if is_traced else None)
            seconds[is_traced] += map(float, re.findall(r"Loop time of ([\d.]+)", output))
    added = [100 * (traced / bare - 1) for bare, traced in zip(*seconds.values(), strict=True)]
    print(f"bare: {median_with_range(seconds[False])} s")
    print(f"samples in one run: {count_rows(bench.trace, 'code_samples'):,}")
    print(f"added by the trace, in per cent: {median_with_interval(added)}")


def _programs(bench: Bench, size: int) -> dict[str, Callable[[Sequence[str]], object]]:
    """Return functions that record a program on two ranks, given words to put before its launch."""
    command = lammps_command(bench, 14, 500)
    programs: dict[str, Callable[[Sequence[str]], object]] = {
        name: partial(solve, bench, name, size) for name in ("lu", "ime", "scalapack")
    }
    return programs | {"LAMMPS": partial(bench.run, 2, command, _NO_COUNTERS)}


@main.command("replay")
@click.option("--size", default=4000, show_default=True)
@_rounds
@click.pass_obj
def replay_command(bench: Bench, size: int, rounds: int) -> None:
    """Replay runs with the latency and bandwidth of a ping-pong, and compare with their time."""
    ping_pong, errors = bench.build("ping_pong.c"), defaultdict(list)
    for _ in range(rounds):
        found = re.findall(r"network (\S+) (\S+)", bench.run(2, [ping_pong], None))
        for name, record in _programs(bench, size).items():
            record([])
            result = predict_time(bench.trace, Network(*map(float, found[0])))
            errors[name,].append(100 * (result.seconds / result.recorded_seconds - 1))
    print_errors("Error (%)", errors, "Program")


@main.command()
@click.option("--size", default=4000, show_default=True)
@_rounds
@click.pass_obj
def latency(bench: Bench, size: int, rounds: int) -> None:
    """Replay runs with more latency, and compare with runs over a link that really has it.

    The ranks talk over TCP, in a network namespace of their own. That needs root.
    """
    link = ["unshare", "--net", str(PROGRAMS / "slow_link.sh"), bench.build("slow_link.c")]
    errors, slowdowns = defaultdict(list), defaultdict(list)
    for name, record in _programs(bench, size).items():
        for _ in range(rounds):
            record([*link, "0"])
            own = predict_time(bench.trace, Network())
            predicted = {
                delay: predict_time(bench.trace, Network((own.latency_seconds or 0) + delay))
                for delay in (1e-4, 1e-3)
            }
            for delay, prediction in predicted.items():
                record([*link, str(delay)])
                real = predict_time(bench.trace, Network()).recorded_seconds
                errors[name, f"{delay:g}"].append(100 * (prediction.seconds / real - 1))
                slowdowns[name, f"{delay:g}"].append(real / own.recorded_seconds)
    rows = [[*key, *map(median_with_range, (slowdowns[key], errors[key]))] for key in errors]
    print_table(["Program", "Delay (s)", "Real slowdown", "Error (%)"], rows)


@main.command()
@click.option("--size", default=4000, show_default=True)
@_rounds
@click.pass_obj
def own_cores(bench: Bench, size: int, rounds: int) -> None:
    """Predict runs on two cores from runs whose two ranks shared one core."""
    errors = defaultdict(list)
    one_core = ["env", "OMPI_MCA_mpi_yield_when_idle=1", "taskset", "-c", "0"]
    for name, record in _programs(bench, size).items():
        for _ in range(rounds):
            record(one_core)
            predicted = predict_time(bench.trace, Network(), own_cores=True).seconds
            record([])
            real = predict_time(bench.trace, Network()).recorded_seconds
            errors[name,].append(100 * (predicted / real - 1))
    print_errors("Error (%)", errors, "Program")


@main.command()
@click.option("--calls", default=20_000_000, show_default=True, help="The calls of all ranks.")
@click.option("--rounds", default=5, show_default=True)
@click.pass_obj
def speed(bench: Bench, calls: int, rounds: int) -> None:
    """Measure the time and the memory of the analysis and of the replay of a halo exchange."""
    bench.run(2, [bench.build("halo.c"), str(calls // 2)], _NO_COUNTERS)
    bursts, messages = count_bursts(bench.trace), count_rows(bench.trace, "messages")
    print(
        f"{bursts:,} calls and {messages:,} messages in {bench.trace.stat().st_size / 1e9:.2f} GB"
    )
    seconds, gigabytes = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for command in ("show", "predict time"):
            cost = measure_command(*command.split(), bench.trace, "--json")
            seconds[command].append(cost[0])
            gigabytes[command].append(cost[1])
    for _ in range(rounds):
        for stage, stage_seconds in _time_stages(bench.trace).items():
            seconds[stage].append(stage_seconds)
    rows = [
        [name, median_with_range(each), median_with_range([bursts / 1e6 / s for s in each])]
        for name, each in seconds.items()
    ]
    peaks = [median_with_range(gigabytes[name]) if gigabytes[name] else "" for name in seconds]
    headings = ["Stage", "Seconds", "Million calls a second", "Peak GB"]
    print_table(headings, [[*row, peak] for row, peak in zip(rows, peaks, strict=True)])


def _time_stages(path: Path) -> dict[str, float]:
    """Return the seconds that each stage of the analysis and of the replay takes."""
    times = {"": time.perf_counter()}
    calls = Calls(path, EVERYTHING)
    dependencies = Dependencies(calls)
    times["reading, and finding the waits"] = time.perf_counter()
    network = fit_network(dependencies)
    replay(dependencies, network, Network(1e-5, 1e9))
    times["the replay"] = time.perf_counter()
    Totals(calls), Causes(calls), CriticalPath(calls)
    times["totals, causes and critical path"] = time.perf_counter()
    marks = list(times.values())
    return {
        name: end - start for name, start, end in zip([*times][1:], marks, marks[1:], strict=False)
    }


if __name__ == "__main__":
    main()
