"""The sections with which the chapter on a run opens: its efficiency and its largest losses."""

from collections.abc import Iterator

from solvemeter.analysis.comparison.metrics import format_amount
from solvemeter.analysis.report.page import Block, Share, Wrapping
from solvemeter.analysis.traces.findings import Breakdown, Extent
from solvemeter.analysis.traces.loss import Loss
from solvemeter.analysis.traces.places import Place
from solvemeter.analysis.traces.presenting import (
    EFFICIENCIES,
    LEAST_LOSS,
    covered_text,
    efficiency_factors,
    largest_losses,
)
from solvemeter.harness.records.result import Result

_EFFICIENCY, _LOSSES = "POP efficiencies", "Largest losses"
_INDENT = 4 * "\N{NO-BREAK SPACE}"


def efficiency_block(breakdown: Breakdown, shared_cores: str | None = None) -> Block:
    """Build the section with POP's tree of efficiencies. `shared_cores` is a sentence to add."""
    values, span = breakdown.efficiencies, breakdown.span
    caveats = [shared_cores] if shared_cores else []
    if span and span.is_partial:
        covered = f"{amount('seconds', span.seconds)} of {covered_text(span)}"
        caveats.insert(0, f"The record is partial, so the analysis covers only {covered}.")
    if not (tree := efficiency_factors(values)):
        text = "The efficiencies are unknown, because part of the ranks' time was not recorded."
        return Block(_EFFICIENCY, text, finding="\n".join(caveats), is_opening=True)
    root = next(iter(tree))
    is_estimate = root == "parallel_efficiency" and bool(values.get("threads_estimated"))

    def rows(key: str, depth: int) -> Iterator[list[object]]:
        name, meaning = EFFICIENCIES[key]
        title = capitalised(name) + " (estimate)" * (is_estimate and not depth)
        yield [_INDENT * depth + title, Share(values[key]), meaning]
        for factor in tree.get(key, ()):
            yield from rows(factor, depth + 1)

    text = "Each efficiency is the product of those indented below it."
    if tree[root] == ["mpi_parallel_efficiency"]:
        text = "The threads' factors are unknown. MPI's is the product of those indented below it."
    threads = values.get("threads") or 1
    finding = f"The {EFFICIENCIES[root].name} efficiency is {'an estimated ' * is_estimate}"
    finding += f"{values[root]:.0%}" + f" with up to {threads} threads in a rank" * (threads > 1)
    if span and not span.is_partial:
        finding += f", over {amount('seconds', span.seconds)} of {covered_text(span)}"
    headings, finding = ["Efficiency", "", "Meaning"], "\n".join([f"{finding}.", *caveats])
    return Block(_EFFICIENCY, text, headings, [*rows(root, 0)], finding=finding, is_opening=True)


def losses_block(breakdown: Breakdown, result: Result) -> Block:
    """Build the section on the three largest losses, with what removing each would save."""
    if breakdown.losses is None or not (span := breakdown.span):
        text = f"The losses cannot be given: {breakdown.unanswered['losses']}."
        return Block(_LOSSES, text, is_opening=True)
    if not (losses := largest_losses(breakdown, span)):
        text = f"No single cause takes more than {LEAST_LOSS:.1%} of the time."
        return Block(_LOSSES, text, is_opening=True)
    text = "The savings are estimates. Each assumes that the work then spreads evenly, and they may"
    text += " not add up."
    has_energy = span.energy_joules is not None
    if not has_energy:
        text += " The energy of this time is not known."
    elif result.energy_measured:
        text += " Energy is the time saved times the mean power that was measured."
    else:
        text += " Energy is the time saved times the mean power, which is itself an estimate."
    rows = [_loss_row(loss, span, has_energy) for loss in losses]
    first = losses[0]
    finding = "Removing the largest loss" + " of the recorded part" * span.is_partial
    finding += f", in {first.place}," * (first.place != Place())
    finding += f" would save an estimated {rows[0][2]}" + f" and {rows[0][3]}" * has_energy
    headings = ["Loss", "Place in the source", "Time saved (estimate)", "Energy saved (estimate)"]
    return Block(_LOSSES, text, headings, rows, finding=f"{finding}.", is_opening=True)


def _loss_row(loss: Loss, span: Extent, has_energy: bool) -> list[str]:
    joules = loss.energy_joules if has_energy else None
    return [
        loss.description,
        place_text(loss.place),
        f"{amount('seconds', loss.seconds)} ({loss.seconds / span.seconds:.1%})",
        "n/a" if joules is None else amount("joules", joules),
    ]


def place_text(place: Place) -> str:
    """Name a place for a table's cell. Without a line, its offset tells it from its neighbours."""
    text = "unknown" if place == Place() else str(place)
    if not place.line and place.offset is not None and f"{place.offset:#x}" not in text:
        text += f" at {place.offset:#x}"
    return Wrapping(text)


def amount(unit: str, value: float) -> str:
    """Format some "seconds" or "joules" in a unit that suits them."""
    return format_amount(unit, value, energy_is_estimate=False)


def capitalised(text: str) -> str:
    """Return a text with a capital first letter. Unlike `str.capitalize`, this keeps "MPI"."""
    return text[:1].upper() + text[1:]
