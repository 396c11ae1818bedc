"""A run's file, as a person wants to read it."""

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from solvemeter.analysis.run_file import RunFile, read_run
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.cli.printing import counted, number, percent
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.harness.storage.hdf5 import DATASET_FORMAT, is_dataset, open_file, read_attributes

Facts = Iterator[tuple[str, str]]
_SOLVER_NAMES = {"lu": "LU", "ime": "IMe", "scalapack": "ScaLAPACK"}
_LISTED_FAULTS = 8


class TerminalReporter(Reporter):
    """A progress bar, then the summary or the JSON document."""

    def __init__(self, as_json: bool) -> None:
        self.name, self._as_json = "json" if as_json else "text", as_json
        self._bar = printing.progress_bar()
        self._task = self._bar.add_task("start", total=1)

    def progress(self, phase: str, fraction: float) -> None:
        self._bar.start()
        self._bar.update(self._task, description=phase, completed=fraction, refresh=True)

    def finish(self, output: Path) -> None:
        self.close()
        run = read_run(output)
        if self._as_json:
            print_result(run, output)
        else:
            print_summary(run, output)
        if self._as_json and run.result["error"]:
            self.refuse(run.result["error"])

    def refuse(self, message: str) -> None:
        self.close()
        print(f"solvemeter: {message}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def print_file(path: Path, as_json: bool) -> None:
    if is_dataset(path):
        _print_dataset(path, as_json)
        return
    run = read_run(path)
    if as_json:
        tables = {
            "phases": run.phase_totals(),
            **{name: run.rows(name) for name in ("faults", "events")},
        }
        context = {"configuration": run.configuration, "provenance": run.provenance}
        printing.print_json(run.result | tables | context)
    else:
        print_summary(run, path)


def _print_dataset(path: Path, as_json: bool) -> None:
    with open_file(path, DATASET_FORMAT) as file:
        about, tables = read_attributes(file["about"]), [name for name in file if name != "about"]
    if as_json:
        printing.print_json(about | {"tables": tables, "output": path})
        return
    statuses = ", ".join(f"{count:,} {status}" for status, count in about["statuses"].items())
    facts = [
        ("Jobs", f"{about['jobs']:,} from {about['source']}: {statuses}"),
        ("Tables", ", ".join(tables)),
    ]
    printing.print_facts(
        [*facts, *(("Note", text) for text in about["notes"]), ("File", str(path))]
    )


def print_result(run: RunFile, path: Path) -> None:
    for text in run.result["notes"]:
        printing.note(text)
    printing.print_json(run.result | {"output": str(path)})


def print_summary(run: RunFile, path: Path, stderr: bool = False) -> None:
    subject = _solve_facts(run) if run.kind == "solve" else _other_facts(run)
    notes = (("Note", text) for text in run.result["notes"])
    facts = [*subject, *_energy_facts(run.result), *_burst_facts(run), *notes, ("File", str(path))]
    printing.print_facts(facts, stderr)
    if len(run.phase_totals()) > 1:
        print()
        _print_phases(run)


def _solve_facts(run: RunFile) -> Facts:
    result = run.result
    problem = [_SOLVER_NAMES[result["solver"]], run.configuration["matrix"]]
    if "grid" in result:
        spares = result["spare_ranks"]
        problem += [
            f"n = {result['size']}",
            f"{result['precision']} precision",
            f"grid {result['grid']}" + (f" + {counted(spares, 'spare')}" if spares else ""),
            f"block {result['block']}",
        ]
    yield "Solve", ", ".join(filter(None, problem))
    verdict = result["error"] or f"residual {number(result['residual'])} (limit 16)"
    if result["relative_error"] is not None:
        verdict += f", relative error {number(result['relative_error'])}"
    yield "Status", f"{result['status']}: {verdict}"
    if result["solve_seconds"] is not None:
        time = number(result["solve_seconds"], "s")
        if result["gflops"]:
            time += f", {number(result['gflops'], 'Gflop/s')}"
        if result["solve_seconds_spread"] is not None:
            spread = percent(result["solve_seconds_spread"])
            time += f" (median of {result['repetitions']}, spread {spread})"
        yield "Time", time
    faults = run.rows("faults")
    yield from (
        ("Fault", _describe_fault(fault, result["steps"])) for fault in faults[:_LISTED_FAULTS]
    )
    if faults[_LISTED_FAULTS:]:
        yield "", f"and {len(faults) - _LISTED_FAULTS} more"


def _describe_fault(fault: dict[str, Any], steps: int) -> str:
    who = f"rank{'s' * (',' in fault['ranks'])} {fault['ranks']}"
    when = "in the checkpoint after" if fault["during_checkpoint"] else "after"
    text = f"{who} lost {when} step {fault['step']} of {steps}"
    if not fault["recovered"]:
        return f"{text}; not recovered"
    redone = counted(int(fault["redone_steps"]), "step")
    return f"{text}; recovered in {number(fault['recovery_seconds'], 's')}, {redone} redone"


def _other_facts(run: RunFile) -> Facts:
    result = run.result
    if command := run.configuration.get("command"):
        yield "Command", shlex.join(command)
    yield "Status", ": ".join(filter(None, [result["status"], result.get("error")]))
    yield (
        "Time",
        f"{number(result['seconds'], 's')} on {counted(len(run.provenance['hosts']), 'node')}",
    )


def _energy_facts(result: dict[str, Any]) -> Facts:
    joules = number(result["energy_joules"], "J")
    if result["energy_joules"] is None:
        yield "Energy", "unknown"
    elif result["energy_measured"]:
        scope = "whole nodes" if result["energy_scope"] == "node" else "only the sum of components"
        yield "Energy", f"{joules} measured by {result['energy_source']} ({scope})"
        watts = {kind: result[f"{kind}_power_watts"] for kind in ("mean", "peak", "idle")}
        power = [f"{kind} {number(value, 'W')}" for kind, value in watts.items() if value]
        if result.get("gflops_per_watt"):
            power.append(f"{number(result['gflops_per_watt'])} Gflop/s per watt in the solve")
        yield "Power", ", ".join(power)
    else:
        watts_per_core = number(result["estimate_watts_per_core"], "W")
        yield "Energy", f"{joules}, an estimate: no meter, so CPU time at {watts_per_core} a core"
    if parts := result["component_joules"]:
        yield "Measured", ", ".join(f"{name} {number(value, 'J')}" for name, value in parts.items())


def _burst_facts(run: RunFile) -> Facts:
    if not run.result.get("bursts"):
        return
    events = run.rows("events")
    counted_events = dict.fromkeys(row["event"] for row in events if row["counted"])
    absent = dict.fromkeys(row["event"] for row in events if row["event"] not in counted_events)
    counters = "wall and CPU time only" + (" (see: solvemeter doctor)" if absent else "")
    if counted_events:
        counters = f"{', '.join(counted_events)} from {run.result['counter_source']}"
        counters += f"; not counted: {', '.join(absent)}" if absent else ""
    yield "Bursts", f"{run.result['bursts']:,} with {counters}"
    if run.result.get("parallel_efficiency") is not None:
        keys = ("parallel_efficiency", "load_balance", "communication_efficiency")
        shares = (percent(run.result[key]) for key in keys)
        yield "Efficiency", "{} parallel = {} load balance x {} communication".format(*shares)


def _print_phases(run: RunFile) -> None:
    phases = run.phase_totals()
    printing.print_table(
        ["Phase", "Seconds", "Joules" if run.result["energy_measured"] else "Joules (estimate)"],
        (
            [
                row["phase"],
                number(row["seconds"]),
                "*" * row["too_short"] + number(row["energy_joules"]),
            ]
            for row in phases
        ),
    )
    if any(row["too_short"] for row in phases):
        print("* too short for the meter's resolution")
