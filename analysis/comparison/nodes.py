"""Each node beside the others that did the same work, which shows a slow or a hungry one."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

import polars as pl

from solvemeter.analysis.comparison.configurations import Configurations
from solvemeter.analysis.comparison.ratio_intervals import reading_of
from solvemeter.analysis.uncertainty import MISS_CHANCE, Estimate

#: The first ranks have a little more work than the others, so less than this means nothing.
_LEAST_EXCESS = 0.05


@dataclass(frozen=True)
class NodeRatios:
    """By node, its figure over that of its peers. The intervals hold for all nodes together."""

    title: str
    fault: str
    by_node: dict[str, Estimate]

    def standing_out(self) -> list[str]:
        """The worst first. Where a single job leaves no interval, twice the excess is asked for."""

        def stands_out(ratio: Estimate) -> bool:
            if ratio.low is None:
                return ratio.value > 1 + 2 * _LEAST_EXCESS
            return ratio.verdict == "higher" and ratio.value > 1 + _LEAST_EXCESS

        nodes = [node for node, ratio in self.by_node.items() if stands_out(ratio)]
        return sorted(nodes, key=lambda node: -self.by_node[node].value)


def compare_nodes(configurations: Configurations, nodes: pl.DataFrame) -> list[NodeRatios]:
    """From each node's own figures in `nodes`, or else from those of the jobs that it was in."""
    # The condition number changes no work, so the study's twins serve as repetitions.
    work = pl.struct(name for name in configurations.settings if name != "condition").rank("dense")
    jobs = configurations.jobs.with_columns(work=work)
    if jobs["hosts"].drop_nulls().unique().str.split(",").explode().n_unique() < 2:
        return []
    own = nodes.join(jobs.select("job", "work"), "job")
    own = own.with_columns(pl.concat_list("node"), work=pl.struct("work", "ranks", "compute_ranks"))
    whole = jobs.with_columns(
        _if_resolved(configurations.time.column, configurations.time.column),
        _if_resolved("mean_power_watts", "runtime_seconds"),
        node=pl.col("hosts").str.split(","),
    )
    found = []
    for fault, column, title, of_job, title_of_job in (
        (
            "slow",
            "computing_seconds",
            "Computing time",
            configurations.time.column,
            "Its jobs' time",
        ),
        ("hungry", "mean_power_watts", "Mean power", "mean_power_watts", "Its jobs' mean power"),
    ):
        if by_node := _over_peers(own, column):
            found.append(NodeRatios(title, fault, by_node))
        elif by_node := _over_peers(whole, of_job):
            found.append(NodeRatios(title_of_job, fault, by_node))
    return found


def _if_resolved(column: str, time: str) -> pl.Expr:
    """Leave out the work that is so short that a clock of whole seconds could feign an excess."""
    is_too_short = (pl.col(reading_of(time)).median() < 1 / _LEAST_EXCESS).over("work")
    return pl.when(~is_too_short.fill_null(False)).then(column)


def _over_peers(readings: pl.DataFrame, column: str) -> dict[str, Estimate]:
    """A reading's peers are those of the same `work` whose list `node` lacks its node."""
    value = pl.col("value")
    readings = readings.filter(pl.col(column) > 0).select(
        "work", "node", value=pl.col(column).log()
    )
    readings = readings.with_columns(total=value.sum().over("work"), count=pl.len().over("work"))
    readings = readings.explode("node").drop_nulls("node")
    own_total, own_count = (each.over("work", "node") for each in (value.sum(), pl.len()))
    peers = pl.col("count") - own_count
    readings = readings.select(
        "node",
        excess=value - (pl.col("total") - own_total) / peers,
        widening=1 + own_count / peers,  # The peers' mean has an error too.
    ).filter(pl.col("widening").is_finite())
    by_node = readings.group_by("node").agg("excess", pl.mean("widening")).sort("node")
    ratios = {}
    for node, excesses, widening in by_node.rows():
        count = len(excesses)
        error = stdev(excesses) * math.sqrt(widening / count) if count > 1 else 0
        miss_chance = MISS_CHANCE / len(by_node)
        ratios[node] = Estimate.of_logarithm(fmean(excesses), error, count - 1, miss_chance)
    return ratios
