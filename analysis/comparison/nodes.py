"""Finding nodes that are slower, or draw more power, than others that did the same work."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

import polars as pl

from solvemeter.analysis.comparison.configurations import Configurations
from solvemeter.analysis.comparison.whole_seconds import reading_column
from solvemeter.analysis.uncertainty import MISS_CHANCE, Estimate

#: The first ranks have slightly more work than the others, so a smaller excess is not reported.
_MIN_EXCESS = 0.05


@dataclass(frozen=True)
class NodeRatios:
    """A comparison of a cluster's nodes, which shows those that are slow or draw more power.

    `by_node` has each node's time or power, divided by that of the other nodes for the same work.
    `quantity` is "time" or "power". If `is_of_whole_jobs`, the values are those of the jobs that
    ran on the node, and not the node's own. The 95% intervals hold for all nodes together.
    """

    title: str
    quantity: str
    is_of_whole_jobs: bool
    by_node: dict[str, Estimate]

    def outliers(self) -> list[str]:
        """Return the nodes whose ratio exceeds 1.05, with an interval above 1, the highest first.

        A ratio from a single job has no interval, so it must exceed 1.1 instead.
        """

        def is_outlier(ratio: Estimate) -> bool:
            if ratio.low is None:
                return ratio.value > 1 + 2 * _MIN_EXCESS
            return ratio.verdict == "higher" and ratio.value > 1 + _MIN_EXCESS

        nodes = [node for node, ratio in self.by_node.items() if is_outlier(ratio)]
        return sorted(nodes, key=lambda node: -self.by_node[node].value)


def compare_nodes(configurations: Configurations, nodes: pl.DataFrame) -> list[NodeRatios]:
    """Compare each node's time and power with those of other nodes that did the same work.

    The result has an entry for time and one for power, where each can be compared. The measurements
    by node in `nodes` are used if they allow a comparison. Otherwise a node is given the time and
    power of the whole jobs that ran on it. The result is empty for fewer than two nodes.
    """
    # The condition number does not change the work, so jobs that differ only in it, as those of
    # C6EnPLS do, count as repetitions.
    work = pl.struct(name for name in configurations.settings if name != "condition").rank("dense")
    jobs = configurations.jobs.with_columns(work=work)
    if jobs["hosts"].drop_nulls().unique().str.split(",").explode().n_unique() < 2:
        return []
    own = nodes.join(jobs.select("job", "work"), "job")
    own = own.with_columns(pl.concat_list("node"), work=pl.struct("work", "ranks", "compute_ranks"))
    whole_jobs = jobs.with_columns(
        _unless_too_short(configurations.time.column, configurations.time.column),
        _unless_too_short("mean_power_watts", "runtime_seconds"),
        node=pl.col("hosts").str.split(","),
    )
    found = []
    for quantity, column, title, job_column, job_title in (
        ("time", "computing_seconds", "Computing time", configurations.time.column, "Job time"),
        ("power", "mean_power_watts", "Mean power", "mean_power_watts", "Mean job power"),
    ):
        if by_node := _ratios_to_other_nodes(own, column):
            found.append(NodeRatios(title, quantity, False, by_node))
        elif by_node := _ratios_to_other_nodes(whole_jobs, job_column):
            found.append(NodeRatios(job_title, quantity, True, by_node))
    return found


def _unless_too_short(column: str, time: str) -> pl.Expr:
    """Select `column`, but null where `time` is in whole seconds and is too short to compare.

    A time is too short if its median over the jobs of the same `work` is under 20 s, where rounding
    alone could make a node seem 5% slower.
    """
    is_too_short = (pl.col(reading_column(time)).median() < 1 / _MIN_EXCESS).over("work")
    return pl.when(~is_too_short.fill_null(False)).then(column)


def _ratios_to_other_nodes(readings: pl.DataFrame, column: str) -> dict[str, Estimate]:
    """Return each node's mean ratio of `column` to the same work on other nodes, with its interval.

    Each reading has a `work` key and a list `node`. For each of its nodes, it is compared with the
    readings of the same `work` that do not involve that node. The mean is geometric, and ignores
    values that are not positive. A node with nothing to be compared with is left out.
    """
    value = pl.col("value")
    readings = readings.filter(pl.col(column) > 0).select(
        "work", "node", value=pl.col(column).log()
    )
    readings = readings.with_columns(total=value.sum().over("work"), count=pl.len().over("work"))
    readings = readings.explode("node").drop_nulls("node")
    own_total, own_count = (each.over("work", "node") for each in (value.sum(), pl.len()))
    other_count = pl.col("count") - own_count
    readings = readings.select(
        "node",
        excess=value - (pl.col("total") - own_total) / other_count,
        widening=1 + own_count / other_count,  # The others' mean has an error too.
    ).filter(pl.col("widening").is_finite())
    by_node = readings.group_by("node").agg("excess", pl.mean("widening")).sort("node")
    ratios = {}
    for node, excesses, widening in by_node.rows():
        count = len(excesses)
        error = stdev(excesses) * math.sqrt(widening / count) if count > 1 else 0
        miss_chance = MISS_CHANCE / len(by_node)
        ratios[node] = Estimate.of_logarithm(fmean(excesses), error, count - 1, miss_chance)
    return ratios
