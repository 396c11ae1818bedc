"""The report of many jobs: what their configurations cost, and then all of them together.

The table of configurations, and that of the ratios between them.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.configurations import Configurations
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.comparison.paired import (
    Pairing,
    note_on_checkpoint_faults,
    pairings,
    pairs_with_ratios,
    ratios,
)
from solvemeter.analysis.comparison.summary import Summary
from solvemeter.analysis.jobs.schema import count_values, with_columns_present
from solvemeter.analysis.jobs.selection import Selection
from solvemeter.analysis.report import distributions
from solvemeter.analysis.report.curves import curves
from solvemeter.analysis.report.node_view import node_view
from solvemeter.analysis.report.page import Block, Chapter
from solvemeter.analysis.report.pareto import pareto_fronts
from solvemeter.analysis.report.protection_cost import protection_cost
from solvemeter.analysis.uncertainty import Estimate, digits

_MOST_ROWS = 100
_BESIDE = {"tolerance": "without protection", "faults": "without faults"}


def configuration_table(configurations: Configurations) -> Block:
    summary = Summary.of(configurations)
    headings, rows = summary.for_people()
    text = f"{summary.caption} {summary.method}"
    if rows[_MOST_ROWS:]:
        text += f" These are the first {_MOST_ROWS} of {len(rows):,}."
    text += " solvemeter table gives all of them as Markdown, LaTeX or CSV."
    return Block("Configurations", text.strip(), headings, rows[:_MOST_ROWS])


def paired_costs(configurations: Configurations) -> Iterator[Block]:
    among = list(pairings(configurations))
    metrics = configurations.known(configurations.time.column, configurations.energy.column)
    if not among or not metrics:
        return
    columns = [ratios(configurations, metric, among) for metric in metrics]
    rows = [[p.label, len(p.pairs), *each] for p, *each in zip(among, *columns, strict=True)]
    text = (
        "Ratios of the medians of configurations that differ in nothing else but the nodes that "
        "spares need, with 95% intervals. Several pairs give their geometric mean. An interval "
        "that holds 1 does not resolve a difference."
    )
    headings = ["Comparison", "Pairs", *(metric.name for metric in metrics)]
    measured = pairs_with_ratios(configurations, metrics[0], among)
    finding = _finding(metrics[0].name.lower(), among, columns[0], measured)
    yield Block("Paired costs", text, headings, rows, finding=finding)


def _finding(
    figure: str,
    among: Sequence[Pairing],
    means: Sequence[Estimate | None],
    measured: Sequence[pl.DataFrame],
) -> str:
    """Write a sentence for each kind of comparison, from each solver's first row."""
    phrases: dict[str, dict[object, str]] = {}
    for pairing, ratio, pairs in zip(among, means, measured, strict=True):
        if ratio and not pairing.is_unrecovered:
            doubt = " (from single jobs)" if ratio.low is None else " (within the noise)"
            phrase = f"{ratio} for {pairing.ours}{doubt * (ratio.verdict == 'unresolved')}"
            phrase += _range_of(pairs)
            first = pairing.pairs.row(0, named=True)
            kind = first["solver"], pairing.changed == "solver" and first["tolerance"] > 0
            base = _BESIDE.get(pairing.changed) or f"of {first['solver_base']}"
            phrases.setdefault(base, {}).setdefault(kind, phrase)
    sentences = (
        f"The {figure} over that {b} is {'; '.join(p.values())}." for b, p in phrases.items()
    )
    return "\n".join(sentences)


def _range_of(pairs: pl.DataFrame) -> str:
    """Say how far the pairs lie apart, since their mean need not be near any one of them."""
    if len(pairs) < 2:
        return ""
    each = np.exp(pairs["log_ratio"].to_numpy())
    return f", as the mean of {len(each):,} pairs from {digits(each.min())} to {digits(each.max())}"


_PROVENANCE = {"cpu": "CPU", "mpi": "MPI", "blas": "BLAS", "solvemeter_version": "solvemeter"}
COLUMNS = ("flags", *_PROVENANCE, *distributions.COLUMNS)


def jobs_chapter(
    title: str,
    selection: Selection,
    notes: Sequence[str],
    splits: Sequence[str],
    nodes: pl.DataFrame,
    tariff: Tariff,
) -> Chapter:
    jobs, blocks = with_columns_present(selection.jobs, *COLUMNS), list[Block]()
    if flags := count_values(jobs["flags"].str.split(" ").explode()):
        notes = [f"flags on the jobs used: {flags}", *notes]
    if configurations := Configurations.of(selection, tariff):
        warning = note_on_checkpoint_faults(configurations)
        if configurations.table["jobs"].median() == 1:
            notes = ["most configurations have a single job, which says nothing of noise", *notes]
        notes = [*filter(None, [warning]), *configurations.notes, *notes]
        blocks += _of_configurations(configurations, nodes)
    blocks += distributions.of_all_jobs(jobs, selection.energy_is_estimate, splits, tariff)
    blocks.append(_provenance(jobs))
    return Chapter(title, list(dict.fromkeys([*selection.notes, *notes])), blocks)


def _of_configurations(configurations: Configurations, nodes: pl.DataFrame) -> Iterator[Block]:
    yield from curves(configurations)
    yield from paired_costs(configurations)
    yield from protection_cost(configurations)
    yield from pareto_fronts(configurations)
    yield from node_view(configurations, nodes)
    yield configuration_table(configurations)


def _provenance(jobs: pl.DataFrame) -> Block:
    """List the CPU, MPI, BLAS and version of solvemeter that the jobs ran with."""

    def listed(column: str) -> str:
        values = jobs[column].fill_null("not recorded")
        if values.n_unique() == 1:
            return values[0]
        counts = values.value_counts(sort=True).rows()
        return "; ".join(f"{value} ({count:,} of {len(jobs):,} jobs)" for value, count in counts)

    return Block("Machine and software", rows=[(t, listed(c)) for c, t in _PROVENANCE.items()])
