"""Printing where and why a run lost its time, as the last part of `solvemeter show`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from solvemeter.analysis.traces.breakdown import Breakdown, Extent
from solvemeter.analysis.traces.loss import Loss
from solvemeter.analysis.traces.span import Selection
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.cli.printing import counted, number, percent

_LISTED_LOSSES, _LISTED_ROWS = 3, 8
# A loss below this fraction of the span is not worth a reader's time.
_LEAST_LOSS = 0.002
_MPI_TIME = {
    "late_sender": "late senders",
    "late_receiver": "late receivers",
    "collective": "waiting in collectives",
    "transfer": "transfer",
    "file_io": "file I/O",
    "unfinished": "calls that never returned",
}
_RANK_COLUMNS = {
    "useful_seconds": "Computing (s)",
    "mpi_seconds": "In MPI",
    "wait_seconds": "Waiting",
    "caused_wait_seconds": "Waits caused",
    "critical_path_seconds": "Critical path",
}


def efficiency_facts(efficiencies: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the summary lines for POP's efficiencies, each as the product of its factors."""

    def product(name: str, key: str, factors: Mapping[str, str]) -> str:
        terms = (f"{percent(efficiencies[each])} {label}" for each, label in factors.items())
        return f"{percent(efficiencies[key])} {name} = {' x '.join(terms)}"

    if efficiencies.get("parallel_efficiency") is None:
        return
    of_mpi = {"load_balance": "load balance", "communication_efficiency": "communication"}
    if (efficiencies.get("file_io_efficiency") or 1) < 1:
        of_mpi["file_io_efficiency"] = "file I/O"
    yield "Efficiency", product("parallel", "parallel_efficiency", of_mpi)
    if efficiencies.get("transfer_efficiency") is not None:
        factors = {"serialisation_efficiency": "serialisation", "transfer_efficiency": "transfer"}
        yield "", product("communication", "communication_efficiency", factors)


def print_breakdown(breakdown: Breakdown, selection: Selection) -> None:
    """Print a run's efficiencies and losses, and the longest of its call sites and functions."""
    if breakdown.span:
        print()
        printing.print_facts(_facts(breakdown, breakdown.span, selection))
    if sites := breakdown.call_sites:
        rows = [[s.call, str(s.place), f"{s.calls:,}", s.seconds, s.wait_seconds] for s in sites]
        _print_longest(["Call", "From", "Calls", "Seconds", "Waiting"], rows, text_columns=2)
    if hotspots := breakdown.hotspots:
        rows = [[str(hotspot.place), hotspot.seconds] for hotspot in hotspots]
        _print_longest(["Computing in", "CPU seconds (sampled)"], rows)
    if len(ranks := breakdown.by_rank or []) > 1:
        ranks = sorted(ranks, key=lambda rank: (-(rank.caused_wait_seconds or 0), rank.rank))
        rows = [[str(r.rank), *(getattr(r, key) for key in _RANK_COLUMNS)] for r in ranks]
        _print_longest(["Rank", *_RANK_COLUMNS.values()], rows)
    figures = defaultdict(list)
    for figure, reason in breakdown.unanswered.items():
        figures[reason].append(figure.replace("_", " ").replace("mpi", "MPI"))
    if figures:
        print()
        lines = (f"{', '.join(names)}: {reason}" for reason, names in figures.items())
        printing.print_facts(("Not known", line) for line in lines)


def _facts(breakdown: Breakdown, span: Extent, selection: Selection) -> Iterator[tuple[str, str]]:
    covered = Selection(selection.phase, round(span.start_seconds, 3), round(span.end_seconds, 3))
    partial = "; partial, since the record is incomplete" * span.is_partial
    yield "Analysed", f"{number(span.seconds, 's')} of {covered}{partial}"
    yield from efficiency_facts(breakdown.efficiencies)
    if times := breakdown.mpi_time:
        parts = [
            f"{number(times[key], 's')} {name}" for key, name in _MPI_TIME.items() if times[key]
        ]
        yield "In MPI", f"{', '.join(parts)}, over all ranks" if parts else "no time"
    if routes := breakdown.messages:
        count, size = sum(route.messages for route in routes), sum(route.bytes for route in routes)
        pairs = counted(len(routes), "pair")
        yield "Messages", f"{count:,} with {counted(size, 'byte')} in all, between {pairs} of ranks"
    if path := breakdown.critical_path:
        computing, in_mpi = number(path["useful_seconds"], "s"), number(path["mpi_seconds"], "s")
        yield "Critical path", f"{computing} computing, {in_mpi} in MPI"
    losses = [loss for loss in breakdown.losses or () if loss.seconds > _LEAST_LOSS * span.seconds]
    for place, loss in enumerate(losses[:_LISTED_LOSSES], 1):
        yield f"Loss {place}", loss.description
        yield "", _saving(loss, span)


def _saving(loss: Loss, span: Extent) -> str:
    joules = "" if loss.energy_joules is None else f" and {number(loss.energy_joules, 'J')}"
    seconds = f"{number(loss.seconds, 's')} ({loss.seconds / span.seconds:.1%})"
    return f"Removing it would save an estimated {seconds}{joules}."


def _print_longest(headings: Sequence[str], rows: Sequence[Any], text_columns: int = 1) -> None:
    """Print the first rows of a table, and say how many more `--json` has."""
    print()
    printing.print_table(headings, rows[:_LISTED_ROWS], text_columns)
    if further := len(rows[_LISTED_ROWS:]):
        print(f"--json has {further:,} more.")
