"""Printing the summary of a run or a dataset, as text or JSON.

The text has labelled lines for the results, followed by tables of the time in each phase, in each
part of a solver's step, and in each MPI function.
"""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import asdict

from solvemeter.analysis.formatting import printable
from solvemeter.analysis.traces.breakdown import break_down
from solvemeter.analysis.traces.cores import note_on_shared_cores
from solvemeter.analysis.traces.span import EVERYTHING, Selection
from solvemeter.analysis.traces.totals import (
    CallTotal,
    PartTotal,
    call_totals,
    part_totals,
    phase_totals,
    selected_totals,
)
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.cli.breakdown_text import efficiency_facts, print_breakdown
from solvemeter.benchmarks.cli.printing import MISSING, counted, number, percent
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import CommandConfig, ImportedCountersConfig
from solvemeter.harness.records.result import (
    COUNTERS_OF,
    FAILED,
    EventRow,
    FaultRow,
    FlipRow,
    ImportCounts,
    ParallelResult,
    Result,
    SolveResult,
)
from solvemeter.harness.storage.hdf5 import is_dataset, read_about, read_account
from solvemeter.harness.storage.output import SavedResult
from solvemeter.harness.storage.run_file import RunFile, read_run, read_saved_run
from solvemeter.solvers.solution import right_digits

# A counter's sum is marked as partial if it covers less than this fraction of a part's time.
_FULLY_COUNTED = 0.995
#: The lines of a summary, each as a label and a text.
Facts = Iterator[tuple[str, str]]
_TABLES = ("phases", "events", "faults", "flips")
#: The titles of the solvers of a file that does not record one.
_TITLES = {"lu": "LU", "ime": "IMe", "scalapack": "ScaLAPACK"}
_STANDARD_PHASES = ("startup", "main", "shutdown")
_LISTED_FAULTS, _LISTED_HOSTS = 8, 4


class TerminalReporter(Reporter):
    """A `Reporter` that shows a solve's progress bar, and then prints its summary or JSON."""

    def __init__(self, as_json: bool) -> None:
        self.name, self._as_json = "json" if as_json else "text", as_json
        self._bar = printing.progress_bar()
        self._task = self._bar.add_task("start", total=1)

    def progress(self, phase: str, fraction: float) -> None:
        self._bar.start()
        self._bar.update(self._task, description=phase, completed=fraction, refresh=True)

    def note(self, text: str) -> None:
        printing.note(text)

    def finish(self, saved: SavedResult) -> None:
        self.close()
        if saved == SavedResult(None):
            return  # The `measure` around this run writes the file, and prints it.
        error = print_result(saved, self._as_json).error
        if causes := (error, *saved.problems) if error and self._as_json else saved.problems:
            self.refuse("; ".join(causes))

    def refuse(self, message: str) -> None:
        self.close()
        printing.fail(message)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def print_file(path: Path, as_json: bool, selection: Selection = EVERYTHING) -> None:
    """Print the summary of a run's or a dataset's file, as `solvemeter show` does.

    The figures from a run's bursts are restricted to the `selection`.
    """
    account = read_account(path)
    imported = {"input": account} if account else {}
    if is_dataset(path):
        if selection:
            raise InputError(f"{path} holds many jobs; a phase or a window needs one run's file")
        _print_dataset(path, as_json, imported)
    else:
        _print_run(path, as_json, selection, imported)
    if account and not as_json:
        print()
        printing.print_facts(_import_facts(account, "job" if is_dataset(path) else "burst"))


def print_result(
    saved: SavedResult, as_json: bool, summary_to_stderr: bool = False, with_bursts: bool = False
) -> Result:
    """Print the summary of a run that has been saved, and return the run's result.

    With `with_bursts`, the bursts are read from the file and totalled by MPI function and, in the
    text summary, by part. `summary_to_stderr` redirects the text summary, but not JSON.
    """
    run, summed = (
        read_saved_run(saved, _TABLES),
        Path(saved.path) if with_bursts and saved.path else None,
    )
    if as_json:
        for text in run.result.notes:
            printing.note(text)
        totals = {"mpi_calls": summed and call_totals(summed)} if with_bursts else {}
        printing.print_json(asdict(run.result) | totals | {"output": saved.path})
        return run.result
    parts = part_totals(summed, run.counted_events()) if summed else []
    _print_summary(
        run, saved.path, parts, call_totals(summed) if summed else None, summary_to_stderr
    )
    return run.result


def _print_run(
    path: Path, as_json: bool, selection: Selection, imported: dict[str, ImportCounts]
) -> None:
    """Print a run's summary, and the analysis of its bursts if it has any."""
    run = read_run(path, _TABLES)
    has_bursts = bool(selection or getattr(run.result, "bursts", None))
    with ThreadPoolExecutor(1) as pool:  # The analysis spends most of its time outside the GIL.
        summing = pool.submit(selected_totals, path, run.counted_events(), selection)
        breakdown = break_down(path, selection) if has_bursts else None
        parts, calls = summing.result()
    if as_json:
        figures = asdict(breakdown) if breakdown else {}
        figures |= figures.pop("efficiencies", {})
        totals = {"phases": phase_totals(run), "parts": parts, "mpi_calls": calls}
        tables = {row.table: run.rows(row) for row in (FaultRow, FlipRow, EventRow)}
        context = {"configuration": run.configuration, "provenance": run.provenance}
        printing.print_json(asdict(run.result) | figures | totals | tables | context | imported)
        return
    _print_summary(run, str(path), parts, calls, stderr=False, selection=selection)
    if breakdown and (breakdown.span or run.kind != "counters"):
        print_breakdown(breakdown, note_on_shared_cores(path) if breakdown.span else None)


def _print_summary(
    run: RunFile,
    path: str | None,
    parts: Sequence[PartTotal],
    calls: Mapping[str, CallTotal] | None,
    stderr: bool,
    selection: Selection = EVERYTHING,
) -> None:
    """Print a run's results, and the tables of its phases, parts and MPI functions.

    With a `selection`, the last two tables cover only that, and the run's efficiency is left out.
    """
    subject = _solve_facts(run, run.solve) if run.kind == "solve" else _other_facts(run)
    facts = [*subject, *_energy_facts(run.result), *(_burst_facts(run) if path else ())]
    facts += () if selection else efficiency_facts(asdict(run.result))
    facts += (("Note", text) for text in run.result.notes)
    printing.print_facts([*facts, ("File", path or "none")], stderr)
    _print_phases(run, stderr)
    if selection:
        print(f"\nWhat follows covers only {printable(str(selection))}.")
    if parts:
        _print_parts(parts, stderr)
    if calls:
        _print_calls(calls, stderr)


def _print_dataset(path: Path, as_json: bool, imported: dict[str, ImportCounts]) -> None:
    about, tables = read_about(path)
    if as_json:
        printing.print_json(asdict(about) | {"tables": tables, "output": path} | imported)
        return
    statuses = ", ".join(f"{count:,} {status}" for status, count in about.statuses.items())
    facts = [("Jobs", f"{about.jobs:,} from {about.source}: {statuses}")]
    facts.append(("Tables", ", ".join(tables)))
    printing.print_facts([*facts, *(("Note", text) for text in about.notes), ("File", str(path))])


def _import_facts(account: ImportCounts, row: str) -> Facts:
    """Yield the summary lines on how many records an import read, kept, merged and dropped.

    `row` is the noun for a record that was kept, such as "job".
    """
    merged, dropped = sum(account.merged.values()), sum(account.dropped.values())
    outcomes = f"{counted(account.kept, row)} kept, {merged:,} merged, {dropped:,} dropped"
    yield "Input", f"{counted(account.records, 'record')} read: {outcomes}"
    for outcome, reasons in (("Merged", account.merged), ("Dropped", account.dropped)):
        yield from ((outcome, f"{reason}: {count:,}") for reason, count in reasons.items())


def _solve_facts(run: RunFile, result: SolveResult) -> Facts:
    """Yield the summary lines for a solve: its problem, verification, time, restarts and faults."""
    yield "Solve", _describe_problem(run, result)
    if len(by_host := result.ranks_by_host or {}) > 1:
        yield "Hosts", _describe_hosts(by_host)
    yield from _verification_facts(result)
    if result.iterations is not None:
        yield "Iterations", f"{result.iterations:,}"
    if result.refinement_steps or (result.precision == "mixed" and result.factor_precision):
        steps = counted(result.refinement_steps or 0, "step")
        yield "Refinement", f"{steps}; x is from factors in {result.factor_precision} precision"
    if result.solve_seconds is not None:
        time = number(result.solve_seconds, "s")
        if result.gflops:
            time += f", {number(result.gflops, 'Gflop/s')}"
        if result.solve_seconds_spread is not None:
            spread = percent(result.solve_seconds_spread)
            time += f" (median of {result.repetitions}, spread {spread})"
        yield "Time", time
    if result.restarts:
        lost = f", which lost {number(result.restart_lost_seconds, 's')}"
        yield "Restarts", f"{result.restarts}{lost if result.restart_lost_seconds else ''}"
    faults = run.rows(FaultRow)
    yield from _first_few("Fault", [_describe_fault(fault, result.steps) for fault in faults])
    yield from _first_few("Flip", list(map(_describe_flip, run.rows(FlipRow))))


def _first_few(label: str, texts: Sequence[str]) -> Facts:
    yield from ((label, text) for text in texts[:_LISTED_FAULTS])
    if rest := texts[_LISTED_FAULTS:]:
        yield "", f"and {len(rest)} more"


def _describe_problem(run: RunFile, result: SolveResult) -> str:
    """Describe a solve's solver, system and layout, from its file alone."""
    side = getattr(run.configuration, "poisson", None)
    title = result.solver_title or _TITLES.get(result.solver, result.solver)
    parts = [title, getattr(run.configuration, "matrix", None), side and f"Poisson {side}³"]
    if result.grid:
        spares = f" + {counted(result.spare_ranks, 'spare')}" if result.spare_ranks else ""
        parts += [f"n = {result.size}", result.nonzeros and counted(result.nonzeros, "non-zero")]
        parts += [f"{result.precision} precision", f"grid {result.grid}{spares}"]
        parts += [result.block and f"block {result.block}", result.protection]
        if result.pivot_search and not result.grid.startswith("1x"):
            parts.append(f"{result.pivot_search} pivoting")
    return ", ".join(filter(None, parts))


def _verification_facts(result: SolveResult) -> Facts:
    """Yield the summary line "Status" for a solve, and "Accuracy" if x's error has a value."""
    detail = result.error or f"residual {number(result.residual)} (limit 16)"
    if not result.error and result.rtol is not None:
        detail = f"relative residual {number(result.relative_residual)} (limit {result.rtol:g})"
    if not result.error and result.backward_error is not None:
        detail += f", backward error {number(result.backward_error)}"
    if not result.error and result.row_backward_error is not None:
        detail += f", row-wise {number(result.row_backward_error)}"
    yield "Status", f"{result.status}: {detail}"
    errors = {"relative": result.relative_error, "estimated": result.error_estimate}
    if known := {kind: error for kind, error in errors.items() if error is not None}:
        digits = counted(right_digits(next(iter(known.values()))), "right digit")
        values = ", ".join(f"{kind} error {number(error)}" for kind, error in known.items())
        yield "Accuracy", f"{'' if 'relative' in known else 'about '}{digits}: {values}"


def _describe_hosts(ranks_by_host: dict[str, int]) -> str:
    """Describe how many ranks each host ran. Many hosts are grouped by their number of ranks."""
    if len(ranks_by_host) <= _LISTED_HOSTS:
        return ", ".join(
            f"{counted(ranks, 'rank')} on {host}" for host, ranks in ranks_by_host.items()
        )
    hosts_by_ranks = Counter(ranks_by_host.values())
    return ", ".join(
        f"{hosts} with {counted(ranks, 'rank')}" for ranks, hosts in hosts_by_ranks.items()
    )


def _describe_fault(fault: FaultRow, steps: int | None) -> str:
    who = "ranks" if "," in fault.ranks else "rank"
    during = {"checkpoint": fault.during_checkpoint, "catch-up": fault.during_catch_up}
    operation = next(filter(during.get, during), fault.operation)
    when = f"in the {operation} after" if operation else "after"
    text = f"{who} {fault.ranks} lost {when} step {fault.step}{f' of {steps}' if steps else ''}"
    if fault.redone_steps is None:
        return f"{text}; not recovered"
    redone = counted(int(fault.redone_steps), "step")
    return f"{text}; recovered in {number(fault.recovery_seconds, 's')}, {redone} redone"


def _describe_flip(flip: FlipRow) -> str:
    text = f"an error that was not injected, after step {flip.step}"
    if flip.injected:
        text = (
            f"bit {flip.bit:.0f} of {flip.value:.3g} on rank {flip.rank:.0f} after step {flip.step}"
        )
    if flip.injected and flip.detected:
        text += f"; detected after step {flip.detected_step:.0f}"
    text = f"in repetition {flip.repetition + 1}, {text}" if flip.repetition else text
    cost = f" in {number(flip.cost_seconds, 's')}" if flip.detected and flip.cost_seconds else ""
    outcomes = {FAILED: "the solve failed", "": "the solve did not end"}
    return f"{text}; {outcomes.get(flip.outcome, flip.outcome + cost)}"


def _other_facts(run: RunFile) -> Facts:
    """Yield the summary lines for a run that is not a solve, such as a command or an import."""
    if isinstance(config := run.configuration, ImportedCountersConfig):
        applications = counted(config.applications, "application")
        yield "Counters", f"{applications} in {', '.join(config.tables)}"
        return
    if isinstance(run.configuration, CommandConfig):
        yield "Command", shlex.join(run.configuration.command)
    yield "Status", ": ".join(filter(None, [run.result.status, run.result.error]))
    nodes = counted(len(run.provenance.hosts), "node")
    if isinstance(run.result, ParallelResult) and run.result.ranks:
        nodes += f", with {counted(run.result.ranks, 'rank')}"
    yield "Time", f"{number(run.result.seconds, 's')} on {nodes}"


def _energy_facts(result: Result) -> Facts:
    """Yield the summary lines for a run's energy, its power, and its energy by component."""
    joules = number(result.energy_joules, "J")
    if result.energy_complete is False:
        joules = f"partial: at least {joules}"
    if result.energy_joules is None:
        yield "Energy", "unknown"
    elif result.energy_measured:
        scope = "whole nodes" if result.energy_scope == "node" else "only the sum of components"
        yield "Energy", f"{joules} measured by {result.energy_source} ({scope})"
        watts = {kind: getattr(result, f"{kind}_power_watts") for kind in ("mean", "peak", "idle")}
        power = [f"{kind} {number(value, 'W')}" for kind, value in watts.items() if value]
        if isinstance(result, SolveResult) and result.gflops_per_watt:
            power.append(f"{number(result.gflops_per_watt)} Gflop/s per watt in the solve")
        if power:
            yield "Power", ", ".join(power)
    else:
        watts_per_core = number(result.estimate_watts_per_core, "W")
        yield (
            "Energy",
            f"{joules}, an estimate from CPU time at {watts_per_core} per core (no meter)",
        )
    if parts := result.component_joules:
        yield "Measured", ", ".join(f"{name} {number(value, 'J')}" for name, value in parts.items())


def _burst_facts(run: RunFile) -> Facts:
    """Yield the summary line for a run's bursts and counters, if it has any."""
    result, events = run.result, run.rows(EventRow)
    if not isinstance(result, ParallelResult) or not result.bursts:
        return
    counted_events = run.counted_events()
    presets = {row.similar: row.event for row in events if row.similar}
    covered = {*counted_events, *presets, *(presets.get(event) for event in counted_events)}
    absent = dict.fromkeys(row.event for row in events if row.event not in covered)
    is_explained = any(note.startswith(COUNTERS_OF) for note in result.notes)
    hint = " (see: solvemeter doctor)" if absent and not is_explained else ""
    counters = f"wall and CPU time only{hint}"
    if counted_events:
        names = (f"{e} (for {presets[e]})" if e in presets else e for e in counted_events)
        counters = f"{', '.join(names)} from {result.counter_source}"
        counters += f"; not counted: {', '.join(absent)}" if absent else ""
    yield "Bursts", f"{result.bursts:,} with {counters}"


def _print_phases(run: RunFile, stderr: bool) -> None:
    """Print the time and the energy of each phase, if the run has more than one phase."""
    if len(phases := phase_totals(run)) < 2:
        return
    joules = [("*" if row.too_short else "") + number(row.energy_joules) for row in phases]
    caveats = ["estimate"] * (not run.result.energy_measured)
    caveats += ["partial"] * (run.result.energy_complete is False)
    footnotes = ["* too short for the meter's resolution"] * any(row.too_short for row in phases)
    if run.kind == "solve" and (run.solve.repetitions or 1) > 1:
        footnotes.append("The phases and the energy are totals over all repetitions.")
    has_own_phases = any(row.phase not in _STANDARD_PHASES for row in phases)
    if run.kind != "solve" and has_own_phases and (getattr(run.result, "ranks", 0) or 0) > 1:
        footnotes.append("The phases are timed on rank 0. The table rank_phases has every rank.")
    printing.print_section(
        ["Phase", "Seconds", f"Joules ({', '.join(caveats)})" if caveats else "Joules"],
        ([row.phase, number(row.seconds), cell] for row, cell in zip(phases, joules, strict=True)),
        "\n".join(footnotes),
        stderr,
    )


def _print_parts(parts: Sequence[PartTotal], stderr: bool) -> None:
    """Print the time and the counters of each part of a solver's step, summed over all ranks."""

    def counter_cell(part: PartTotal, event: str) -> str:
        total, fraction = part.counters[event], part.counted_shares[event]
        return MISSING if total is None else f"{'*' * (fraction < _FULLY_COUNTED)}{total:.3g}"

    events = list(parts[0].counters)
    times = {"Computing (s)": "seconds", "CPU (s)": "cpu_seconds", "In MPI (s)": "mpi_seconds"}
    rows = [[title, *(getattr(part, key) for part in parts)] for title, key in times.items()]
    rows += [[event, *(counter_cell(part, event) for part in parts)] for event in events]
    is_partial = any(
        0 < fraction < _FULLY_COUNTED for p in parts for fraction in p.counted_shares.values()
    )
    footnote = "* counted in only some of the bursts" if is_partial else ""
    headings = ["All ranks", *(part.part for part in parts)]
    printing.print_section(headings, rows, footnote, stderr)


def _print_calls(calls: Mapping[str, CallTotal], stderr: bool) -> None:
    """Print the number of calls, the time and the bytes of each MPI function, over all ranks."""

    def row(name: str, total: CallTotal) -> list[str]:
        size = MISSING if total.bytes is None else f"{total.bytes:,}"
        mark = "*" if _is_partial(total) else ""
        return [name + mark, f"{total.calls:,}", number(total.seconds), size]

    is_partial = any(map(_is_partial, calls.values()))
    footnote = "* the time or bytes of some calls are unknown, and left out" if is_partial else ""
    rows = [row(*item) for item in calls.items()]
    printing.print_section(["All ranks", "Calls", "Seconds", "Bytes"], rows, footnote, stderr)


def _is_partial(total: CallTotal) -> bool:
    """Return whether an MPI function's total time omits some calls that could not be measured."""
    return total.unmeasured_calls > 0 and total.seconds is not None
