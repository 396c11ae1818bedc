"""The report of many jobs: what their configurations cost, and then all of them together."""

from collections.abc import Iterator, Sequence

import polars as pl

from solvemeter.analysis.comparison.configurations import Configurations
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.comparison.paired import note_on_checkpoint_faults
from solvemeter.analysis.jobs.schema import count_values, with_columns_present
from solvemeter.analysis.jobs.selection import Selection
from solvemeter.analysis.report import distributions
from solvemeter.analysis.report.configuration_tables import configuration_table, paired_costs
from solvemeter.analysis.report.curves import curves
from solvemeter.analysis.report.node_view import node_view
from solvemeter.analysis.report.page import Block, Chapter
from solvemeter.analysis.report.pareto import pareto_fronts
from solvemeter.analysis.report.protection_cost import protection_cost

COLUMNS = ("flags", *distributions.COLUMNS)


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
    return Chapter(title, list(dict.fromkeys([*selection.notes, *notes])), blocks)


def _of_configurations(configurations: Configurations, nodes: pl.DataFrame) -> Iterator[Block]:
    yield from curves(configurations)
    yield from paired_costs(configurations)
    yield from protection_cost(configurations)
    yield from pareto_fronts(configurations)
    yield from node_view(configurations, nodes)
    yield configuration_table(configurations)
