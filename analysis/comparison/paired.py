"""What a solver, a tolerance and a fault cost, between configurations that differ in no more."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.configurations import LOG_MOMENTS, Configurations, describe
from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.uncertainty import Estimate, geometric_mean
from solvemeter.harness.records.configuration import HALFWAY, SPREAD

_INTERVALS = ("checkpoint_every", "mtbf_seconds")
_FAULTS = ("faults", "random_faults", "faults_from_outside", "fault_moment")
#: The settings that say how a solve was protected, and from what.
PROTECTION = ("solver", "tolerance", *_FAULTS, "fault_mode", *_INTERVALS, "disk_checkpoints")
_BASELINES = ("lu", "scalapack")  # The first that a table has is what the others are divided by.
IS_FAULT_FREE = pl.sum_horizontal("faults", "random_faults", "faults_from_outside") == 0


@dataclass(frozen=True)
class Pairing:
    """`pairs` has a `configuration` and its `configuration_base` in each row."""

    changed: str
    ours: str
    base: str
    pairs: pl.DataFrame

    @property
    def is_unrecovered(self) -> bool:
        return self.pairs["is_unrecovered"].any()

    @property
    def label(self) -> str:
        return f"{self.ours} / {self.base}{' (never recovered)' * self.is_unrecovered}"


def pairings(configurations: Configurations) -> Iterator[Pairing]:
    solves = configurations.table.drop_nulls(["solver", "tolerance", "faults"])
    solvers = sorted(solves["solver"].unique(), key=lambda name: (name not in _BASELINES, name))
    if not solvers:
        return
    is_baseline, is_plain = pl.col("solver") == solvers[0], pl.col("tolerance") == 0
    for changed, free, ours, base in (
        ("solver", _INTERVALS, ~is_baseline, is_baseline),
        ("tolerance", _INTERVALS, ~is_plain & IS_FAULT_FREE, is_plain & IS_FAULT_FREE),
        ("faults", _FAULTS, ~IS_FAULT_FREE, IS_FAULT_FREE),
    ):
        keys = [name for name in configurations.settings if name not in (changed, *free)]
        pairs = _nearest(solves.filter(ours), solves.filter(base), keys)
        named = ["solver", *(name for name in PROTECTION[1:] if name in configurations.swept)]
        of_base = [name for name in _INTERVALS if name in named and changed == "solver"]
        groups = [*named, *(f"{name}_base" for name in of_base)]
        for _, own in pairs.sort(groups).group_by(groups, maintain_order=True):
            first = own.row(0, named=True)
            base_row = {"solver": solvers[0]} | {name: first[f"{name}_base"] for name in of_base}
            words = {"solver": describe(base_row, base_row), "tolerance": "unprotected"}
            yield Pairing(changed, describe(first, named), words.get(changed, "none lost"), own)


def ratios(
    configurations: Configurations, metric: Metric, among: Sequence[Pairing]
) -> list[Estimate | None]:
    """Give each pairing's ratio of medians. Of several pairs, it is their geometric mean."""
    measured = pairs_with_ratios(configurations, metric, among)
    return [_mean_ratio(pairs) if len(pairs) else None for pairs in measured]


def pairs_with_ratios(
    configurations: Configurations, metric: Metric, among: Sequence[Pairing]
) -> list[pl.DataFrame]:
    """Give each pairing's pairs that have the metric, with the `log_ratio` of their medians."""
    moments = configurations.logarithms(metric.column)
    if metric.column.endswith("joules") and not metric.is_estimate:  # A meter counts others' work.
        moments = moments.remove(pl.col("caveat").str.contains("shared node"))
    moments = moments.select("configuration", *LOG_MOMENTS)
    of_base = moments.rename("{}_base".format)
    joined = (
        p.pairs.join(moments, "configuration").join(of_base, "configuration_base") for p in among
    )
    log_ratio = pl.col("median") - pl.col("median_base")
    return [pairs.with_columns(log_ratio=log_ratio) for pairs in joined]


def over_plain_solves(
    configurations: Configurations, numbers: Sequence[int]
) -> list[Estimate | None]:
    """Divide these configurations' solve times by those with no protection and no faults."""
    solves = configurations.table.drop_nulls(["solver", "tolerance", "faults"])
    plain = solves.filter(pl.col("tolerance") == 0, IS_FAULT_FREE, ~pl.col("disk_checkpoints"))
    free = ("tolerance", *_FAULTS, *_INTERVALS, "disk_checkpoints")
    keys = [name for name in configurations.settings if name not in free]
    pairs = _nearest(solves.filter(pl.col("configuration").is_in(numbers)), plain, keys)
    among = [Pairing("tolerance", "", "", pairs.filter(configuration=n)) for n in numbers]
    return ratios(configurations, configurations.metric("solve_seconds"), among)


def note_on_checkpoint_faults(configurations: Configurations) -> str | None:
    """Half of the steps is the second of the quarters after which LU takes its checkpoints."""
    moment, has_quarters = pl.col("fault_moment"), pl.all_horizontal(pl.col(_INTERVALS).is_null())
    is_halfway = (moment == HALFWAY) | moment.str.contains(r"^[\d,]+@(0\.50*|50%)$")
    is_on_one = (pl.col("redone_steps") == 0) | (is_halfway & has_quarters)
    is_lu = (pl.col("solver") == "lu") & (pl.col("tolerance") > 0) & (pl.col("faults") > 0)
    if not (count := len(configurations.jobs.filter(is_lu, moment != SPREAD, is_on_one))):
        return None
    return (
        f"In {count:,} of LU's jobs the fault fell on a checkpoint, or within a step or two of "
        "one, so LU redid next to nothing and its recovery looks cheaper than it is on average. "
        f'A campaign with fault_moment = "{SPREAD}" compares fairly.'
    )


def _nearest(ours: pl.DataFrame, base: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Spares may add nodes, and a solver of another's may not tell its block size."""
    keys = [name for name in keys if name not in ("nodes", "block")]
    pairs = ours.join(base, keys, nulls_equal=True, suffix="_base")
    pairs = pairs.filter((pl.col("block") == pl.col("block_base")).fill_null(True))
    gap = (pl.col("nodes") - pl.col("nodes_base")).abs().fill_null(0)
    caveats = pl.concat_str("caveat", "caveat_base", ignore_nulls=True)
    pairs = pairs.with_columns(is_unrecovered=caveats.str.contains("never recovered"))
    return pairs.filter(gap == gap.min().over("configuration"))


def _mean_ratio(pairs: pl.DataFrame) -> Estimate:
    """Average the pairs' ratios of medians, so that the result agrees with the table of medians.

    The noise is known for the ratio of geometric means. The interval is that one's, stretched to
    reach as far around the ratio of medians, and then widened for times in whole seconds.
    """
    of_means, log_ratio = _ratio_of_means(pairs), pairs["log_ratio"].to_numpy().mean()
    shift = log_ratio - np.log(of_means.value)
    down = (pairs["slack_down"] + pairs["slack_up_base"]).to_numpy().mean() + max(-shift, 0)
    up = (pairs["slack_up"] + pairs["slack_down_base"]).to_numpy().mean() + max(shift, 0)
    return Estimate(float(np.exp(log_ratio)), of_means.low, of_means.high).widened(down, up)


def _ratio_of_means(pairs: pl.DataFrame) -> Estimate:
    """Take Welch's interval from the repetitions, or without them from the pairs' own spread."""
    logarithms = (pairs["mean"] - pairs["mean_base"]).to_numpy()
    counts = pairs["count", "count_base"].to_numpy()
    if counts.min() < 2:
        return geometric_mean(logarithms.tolist())
    seen, hidden = (pairs[name, f"{name}_base"].to_numpy() for name in ("variance", "rounding"))
    variances = np.maximum(seen, hidden) / counts + 1e-30
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    error = np.sqrt(variances.sum()) / len(pairs)
    return Estimate.of_logarithm(float(logarithms.mean()), float(error), float(freedom))
