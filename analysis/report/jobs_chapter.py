"""The report's chapter on many jobs, which compares and summarises their configurations."""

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

_MAX_ROWS = 100
_BASE_PHRASES = {"tolerance": "without protection", "faults": "without faults"}
_BASE_PHRASES["flips"] = "without flips"

_PROVENANCE = {"cpu": "CPU", "mpi": "MPI", "blas": "BLAS", "solvemeter_version": "solvemeter"}
#: The columns of the job table that this chapter needs in addition to those for comparisons.
COLUMNS = ("flags", "energy_share", *_PROVENANCE, *distributions.COLUMNS)


def jobs_chapter(
    title: str,
    selection: Selection,
    notes: Sequence[str],
    splits: Sequence[str],
    nodes: pl.DataFrame,
    tariff: Tariff,
) -> Chapter:
    """Build the chapter on a group of jobs: comparisons of configurations, then distributions.

    `splits` names columns by which to split the distributions, and `nodes` has the measurements of
    each job's nodes.
    """
    jobs, blocks = with_columns_present(selection.jobs, *COLUMNS), list[Block]()
    if flags := count_values(jobs["flags"].str.split(" ").explode()):
        notes = [f"flags on the jobs used: {flags}", *notes]
    if shares := jobs["energy_share"].count():
        notes = [f"the energy of {shares:,} of these jobs is a share of a node's", *notes]
    if configurations := Configurations.of(selection, tariff):
        warning = note_on_checkpoint_faults(configurations)
        if configurations.table["jobs"].median() == 1:
            notes = ["most configurations have a single job, so their noise is unknown", *notes]
        notes = [*filter(None, [warning]), *configurations.notes, *notes]
        blocks += _comparisons(configurations, nodes)
    blocks += distributions.distribution_blocks(jobs, selection.energy_is_estimate, splits, tariff)
    blocks.append(_provenance(jobs))
    return Chapter(title, list(dict.fromkeys([*selection.notes, *notes])), blocks)


def _comparisons(configurations: Configurations, nodes: pl.DataFrame) -> Iterator[Block]:
    """Yield the sections that compare configurations with each other."""
    yield from curves(configurations)
    yield from _paired_costs(configurations)
    yield from protection_cost(configurations)
    yield from pareto_fronts(configurations)
    yield from node_view(configurations, nodes)
    yield _configuration_table(configurations)


def _configuration_table(configurations: Configurations) -> Block:
    """Build the section with the first rows of the table that `solvemeter table` prints."""
    summary = Summary.of(configurations)
    headings, rows = summary.for_display()
    text = f"{summary.caption} {summary.method}"
    if rows[_MAX_ROWS:]:
        text += f" The first {_MAX_ROWS} of {len(rows):,} configurations are shown."
    text += " The command solvemeter table prints the whole table as Markdown, LaTeX or CSV."
    return Block("Configurations", text.strip(), headings, rows[:_MAX_ROWS])


def _paired_costs(configurations: Configurations) -> Iterator[Block]:
    """Yield the section with the ratios between configurations that differ in one setting.

    Nothing is yielded if there is no such pair, or if neither time nor energy is known.
    """
    among = list(pairings(configurations))
    metrics = configurations.known(configurations.time.column, configurations.energy.column)
    if not among or not metrics:
        return
    columns = [ratios(configurations, metric, among) for metric in metrics]
    rows = [[p.label, len(p.pairs), *each] for p, *each in zip(among, *columns, strict=True)]
    text = (
        "Each row gives the ratio between the medians of two configurations, with its 95% "
        "confidence interval. The two differ only as the row says, and in any nodes that spare "
        "ranks need. If there are several such pairs, the row gives the geometric mean of their "
        "ratios. If an interval includes 1, the difference is within the noise."
    )
    headings = ["Comparison", "Pairs", *(metric.name for metric in metrics)]
    measured = pairs_with_ratios(configurations, metrics[0], among)
    finding = _finding(metrics[0].name.lower(), among, columns[0], measured)
    yield Block("Paired costs", text, headings, rows, finding=finding)


def _finding(
    metric_name: str,
    among: Sequence[Pairing],
    means: Sequence[Estimate | None],
    measured: Sequence[pl.DataFrame],
) -> str:
    """Describe the pairings' ratios of a metric, in a paragraph for each base of comparison.

    For each pairing in `among`, `means` has its ratio and `measured` its pairs. A paragraph has
    only the first pairing of each solver, or, when solvers are compared, the first with and the
    first without protection. Pairings that never recovered from a fault are skipped.
    """
    paragraphs: dict[str, dict[object, str]] = {}
    for pairing, ratio, pairs in zip(among, means, measured, strict=True):
        if ratio and not pairing.is_unrecovered:
            first = pairing.pairs.row(0, named=True)
            kind = first["solver"], pairing.changed == "solver" and first["tolerance"] > 0
            base = _BASE_PHRASES.get(pairing.changed) or f"of {first['solver_base']}"
            sentence = f"For {pairing.variant}, the {metric_name} is {ratio} times that {base}"
            if ratio.verdict == "unresolved":
                has_interval = ratio.low is not None
                sentence += ", which is within the noise" if has_interval else ", from single jobs"
            paragraphs.setdefault(base, {}).setdefault(kind, f"{sentence}.{_range_of(pairs)}")
    return "\n".join(" ".join(sentences.values()) for sentences in paragraphs.values())


def _range_of(pairs: pl.DataFrame) -> str:
    """Return a sentence, with a leading space, on the range of the ratios behind a geometric mean.

    Return "" if there are fewer than two pairs.
    """
    if len(pairs) < 2:
        return ""
    each = np.exp(pairs["log_ratio"].to_numpy())
    ends = f"{digits(each.min())} to {digits(each.max())}"
    return f" This is the geometric mean of {len(each):,} pairs, whose ratios range from {ends}."


def _provenance(jobs: pl.DataFrame) -> Block:
    """List the CPU, MPI, BLAS and version of solvemeter that the jobs ran with."""

    def listed(column: str) -> str:
        values = jobs[column].fill_null("not recorded")
        if values.n_unique() == 1:
            return values[0]
        counts = values.value_counts(sort=True).rows()
        return "; ".join(f"{value} ({count:,} of {len(jobs):,} jobs)" for value, count in counts)

    return Block("Machine and software", rows=[(t, listed(c)) for c, t in _PROVENANCE.items()])
