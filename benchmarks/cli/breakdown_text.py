"""Printing where and why a run lost its time, as the last part of `solvemeter show`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from solvemeter.analysis.traces.findings import Breakdown, Extent
from solvemeter.analysis.traces.loss import Loss
from solvemeter.analysis.traces.presenting import (
    EFFICIENCIES,
    MPI_TIME,
    RANK_TIMES,
    by_guilt,
    covered_text,
    efficiency_factors,
    largest_losses,
    unanswered_by_reason,
)
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.cli.printing import counted, number, percent

_LISTED_ROWS = 8


def efficiency_facts(efficiencies: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the summary lines for POP's efficiencies, each as the product of its factors."""

    def term(key: str) -> str:
        return f"{percent(efficiencies[key])} {EFFICIENCIES[key].name}"

    for place, (key, factors) in enumerate(efficiency_factors(efficiencies).items()):
        is_estimate = key == "parallel_efficiency" and efficiencies.get("threads_estimated")
        product = f" = {' x '.join(map(term, factors))}" if len(factors) > 1 else ""
        yield "" if place else "Efficiency", term(key) + " (estimate)" * bool(is_estimate) + product


def print_breakdown(breakdown: Breakdown, shared_cores: str | None = None) -> None:
    """Print a run's efficiencies and losses, and the longest of its call sites and functions.

    `shared_cores` is a sentence to print below the efficiencies.
    """
    if breakdown.span:
        print()
        printing.print_facts(_facts(breakdown, breakdown.span, shared_cores))
    if sites := breakdown.call_sites:
        rows = [[s.call, str(s.place), f"{s.calls:,}", s.seconds, s.wait_seconds] for s in sites]
        _print_longest(["Call", "From", "Calls", "Seconds", "Waiting"], rows, text_columns=2)
    if hotspots := breakdown.hotspots:
        rows = [[str(hotspot.place), hotspot.seconds] for hotspot in hotspots]
        _print_longest(["Computing in", "CPU seconds (sampled)"], rows)
    if len(ranks := breakdown.by_rank or []) > 1:
        rows = [[str(r.rank), *(getattr(r, key) for key in RANK_TIMES)] for r in by_guilt(ranks)]
        first, *further = RANK_TIMES.values()
        _print_longest(["Rank", f"{first} (s)", *further], rows)
    if figures := unanswered_by_reason(breakdown.unanswered):
        print()
        printing.print_facts(("Not known", f"{names}: {why}") for why, names in figures.items())


def _facts(
    breakdown: Breakdown, span: Extent, shared_cores: str | None
) -> Iterator[tuple[str, str]]:
    partial = "; partial, since the record is incomplete" * span.is_partial
    yield "Analysed", f"{number(span.seconds, 's')} of {covered_text(span)}{partial}"
    yield from efficiency_facts(breakdown.efficiencies)
    if shared_cores:
        yield "Shared cores", shared_cores
    if times := breakdown.mpi_time:
        parts = [
            f"{number(times[key], 's')} {name}" for key, (name, _) in MPI_TIME.items() if times[key]
        ]
        yield "In MPI", f"{', '.join(parts)}, over all ranks" if parts else "no time"
    if routes := breakdown.messages:
        count, size = sum(route.messages for route in routes), sum(route.bytes for route in routes)
        pairs = counted(len(routes), "pair")
        yield "Messages", f"{count:,} with {counted(size, 'byte')} in all, between {pairs} of ranks"
    if path := breakdown.critical_path:
        computing, in_mpi = number(path["useful_seconds"], "s"), number(path["mpi_seconds"], "s")
        yield "Critical path", f"{computing} computing, {in_mpi} in MPI"
    for place, loss in enumerate(largest_losses(breakdown, span), 1):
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
