"""The cost of a solver, a tolerance or a fault, from pairs of otherwise equal configurations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.configurations import LOG_MOMENTS, Configurations, describe
from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.uncertainty import Estimate, geometric_mean
from solvemeter.harness.records.configuration import HALFWAY, SPREAD

_CHECKPOINT_INTERVALS = ("checkpoint_every", "mtbf_seconds")
#: The settings that only a protected solve has.
_OF_A_PROTECTION = (*_CHECKPOINT_INTERVALS, "protection", "copy_every")
#: The settings that solvers of different kinds cannot share.
_OF_A_SOLVER = (*_OF_A_PROTECTION, "rtol", "max_iterations")
_FAULT_SETTINGS = ("faults", "random_faults", "faults_from_outside", "fault_moment")
#: The settings that say how a solve was protected, and from what.
PROTECTION = (
    *("solver", "tolerance", *_FAULT_SETTINGS, "fault_mode", "flips"),
    *(*_OF_A_PROTECTION, "disk_checkpoints"),
)
#: The other solvers are compared with the first of these that the jobs include.
_BASELINES = ("lu", "scalapack")
IS_FAULT_FREE = pl.sum_horizontal("faults", "random_faults", "faults_from_outside") == 0


@dataclass(frozen=True)
class Pairing:
    """Pairs of configurations that differ in one setting, from which its cost is estimated.

    `changed` names the setting. `variant` and `base` describe the numerator and the denominator of
    the ratio. Each row of `pairs` has the numbers of both, as `configuration` and
    `configuration_base`.
    """

    changed: str
    variant: str
    base: str
    pairs: pl.DataFrame

    @property
    def is_unrecovered(self) -> bool:
        """Whether any of the pairs includes a job that never recovered from its fault."""
        return self.pairs["is_unrecovered"].any()

    @property
    def label(self) -> str:
        return f"{self.variant} / {self.base}{' (never recovered)' * self.is_unrecovered}"


def pairings(configurations: Configurations) -> Iterator[Pairing]:
    """Yield the comparisons of solvers, tolerances, faults and flips that the jobs allow.

    Each solver is compared with a baseline (LU, or else ScaLAPACK, or else the first by name), each
    tolerance with tolerance 0 among the fault-free jobs, and each number of faults or flips with
    none.
    """
    solves = configurations.table.drop_nulls(["solver", "tolerance", "faults"])
    solvers = sorted(solves["solver"].unique(), key=lambda name: (name not in _BASELINES, name))
    if not solvers:
        return
    is_baseline, is_unprotected = pl.col("solver") == solvers[0], pl.col("tolerance") == 0
    for changed, free, variant, base in (
        ("solver", _OF_A_SOLVER, ~is_baseline, is_baseline),
        (
            "tolerance",
            _OF_A_PROTECTION,
            ~is_unprotected & IS_FAULT_FREE,
            is_unprotected & IS_FAULT_FREE,
        ),
        ("faults", _FAULT_SETTINGS, ~IS_FAULT_FREE, IS_FAULT_FREE),
        ("flips", (), pl.col("flips").is_not_null(), pl.col("flips").is_null()),
    ):
        keys = [name for name in configurations.settings if name not in (changed, *free)]
        pairs = _nearest_pairs(solves.filter(variant), solves.filter(base), keys)
        named = ["solver", *(name for name in PROTECTION[1:] if name in configurations.swept)]
        if changed == "solver":
            named += (name for name in ("rtol", "max_iterations") if name in configurations.swept)
        of_base = [name for name in _OF_A_SOLVER if name in named and changed == "solver"]
        groups = [*named, *(f"{name}_base" for name in of_base)]
        for _, own in pairs.sort(groups).group_by(groups, maintain_order=True):
            first = own.row(0, named=True)
            base_row = {"solver": solvers[0]} | {name: first[f"{name}_base"] for name in of_base}
            words = {"solver": describe(base_row, base_row), "tolerance": "unprotected"}
            words["flips"] = "no flips"
            yield Pairing(changed, describe(first, named), words.get(changed, "no faults"), own)


def ratios(
    configurations: Configurations, metric: Metric, among: Sequence[Pairing]
) -> list[Estimate | None]:
    """Return each pairing's ratio of the medians of a metric, or None if no pair has the metric.

    If a pairing has several pairs, its ratio is the geometric mean of theirs.
    """
    measured = pairs_with_ratios(configurations, metric, among)
    return [_mean_ratio(pairs) if len(pairs) else None for pairs in measured]


def pairs_with_ratios(
    configurations: Configurations, metric: Metric, among: Sequence[Pairing]
) -> list[pl.DataFrame]:
    """Return each pairing's pairs that have the metric, with the `log_ratio` of their medians.

    For measured energy, pairs that ran on a shared node are left out.
    """
    moments = configurations.logarithms(metric.column)
    if metric.column.endswith("joules") and not metric.is_estimate:
        # On a shared node, the meter also counts the energy of other programs.
        moments = moments.remove(pl.col("caveat").str.contains("shared node"))
    moments = moments.select("configuration", *LOG_MOMENTS)
    of_base = moments.rename("{}_base".format)
    joined = (
        p.pairs.join(moments, "configuration").join(of_base, "configuration_base") for p in among
    )
    log_ratio = pl.col("median") - pl.col("median_base")
    return [pairs.with_columns(log_ratio=log_ratio) for pairs in joined]


def slowdowns_over_unprotected(
    configurations: Configurations, numbers: Sequence[int]
) -> list[Estimate | None]:
    """Return each configuration's solve time divided by that with no protection and no faults.

    `numbers` selects the configurations. The denominator has otherwise equal settings, except that
    the nearest node count is accepted and an unknown block size matches any. A ratio is None where
    no such configuration was run, or where either has no solve time.
    """
    solves = configurations.table.drop_nulls(["solver", "tolerance", "faults"])
    unprotected = solves.filter(
        pl.col("tolerance") == 0, IS_FAULT_FREE, ~pl.col("disk_checkpoints")
    )
    free = ("tolerance", *_FAULT_SETTINGS, *_OF_A_PROTECTION, "disk_checkpoints")
    keys = [name for name in configurations.settings if name not in free]
    pairs = _nearest_pairs(solves.filter(pl.col("configuration").is_in(numbers)), unprotected, keys)
    among = [Pairing("tolerance", "", "", pairs.filter(configuration=n)) for n in numbers]
    return ratios(configurations, configurations.metric("solve_seconds"), among)


def note_on_checkpoint_faults(configurations: Configurations) -> str | None:
    """Return a warning if faults in LU jobs occurred at a checkpoint, or None if none did.

    Such a fault loses almost no work, so recovery looks too cheap. By default LU takes a checkpoint
    after each quarter of its steps, so a fault halfway coincides with the second. Jobs whose fault
    moments were spread over the solve are ignored.
    """
    moment, has_quarters = (
        pl.col("fault_moment"),
        pl.all_horizontal(pl.col(_CHECKPOINT_INTERVALS).is_null()),
    )
    is_halfway = (moment == HALFWAY) | moment.str.contains(r"^[\d,]+@(0\.50*|50%)$")
    is_at_checkpoint = (pl.col("redone_steps") == 0) | (is_halfway & has_quarters)
    is_lu = (pl.col("solver") == "lu") & (pl.col("tolerance") > 0) & (pl.col("faults") > 0)
    if not (count := len(configurations.jobs.filter(is_lu, moment != SPREAD, is_at_checkpoint))):
        return None
    return (
        f"In {count:,} of the LU jobs, the fault occurred at a checkpoint or within two steps of "
        "one. LU then redoes almost no work, so its recovery looks cheaper than it is on average. "
        f'For a fair comparison, run a campaign with fault_moment = "{SPREAD}".'
    )


def _nearest_pairs(variant: pl.DataFrame, base: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Pair each variant with the base configurations that agree in `keys` and are nearest in nodes.

    The node count may differ because spare ranks can add nodes. An unknown block size matches any,
    because another library's solver may not report it.
    """
    keys = [name for name in keys if name not in ("nodes", "block")]
    pairs = variant.join(base, keys, nulls_equal=True, suffix="_base")
    pairs = pairs.filter((pl.col("block") == pl.col("block_base")).fill_null(True))
    gap = (pl.col("nodes") - pl.col("nodes_base")).abs().fill_null(0)
    caveats = pl.concat_str("caveat", "caveat_base", ignore_nulls=True)
    pairs = pairs.with_columns(is_unrecovered=caveats.str.contains("never recovered"))
    return pairs.filter(gap == gap.min().over("configuration"))


def _mean_ratio(pairs: pl.DataFrame) -> Estimate:
    """Return the geometric mean of the pairs' ratios of medians, with a 95% interval.

    Medians are used so that the result agrees with the table of configurations. The noise is known
    only for the ratio of geometric means, so that ratio's interval is stretched to extend as far
    around the ratio of medians. It is then widened for times in whole seconds.
    """
    of_means, log_ratio = _ratio_of_means(pairs), pairs["log_ratio"].to_numpy().mean()
    shift = log_ratio - np.log(of_means.value)
    down = (pairs["slack_down"] + pairs["slack_up_base"]).to_numpy().mean() + max(-shift, 0)
    up = (pairs["slack_up"] + pairs["slack_down_base"]).to_numpy().mean() + max(shift, 0)
    return Estimate(float(np.exp(log_ratio)), of_means.low, of_means.high).widened(down, up)


def _ratio_of_means(pairs: pl.DataFrame) -> Estimate:
    """Return the geometric mean of the pairs' ratios of geometric means, with Welch's interval.

    If some configuration has a single job, the interval comes from the spread between the pairs
    instead.
    """
    logarithms = (pairs["mean"] - pairs["mean_base"]).to_numpy()
    counts = pairs["count", "count_base"].to_numpy()
    if counts.min() < 2:
        return geometric_mean(logarithms.tolist())
    seen, hidden = (pairs[name, f"{name}_base"].to_numpy() for name in ("variance", "rounding"))
    variances = np.maximum(seen, hidden) / counts + 1e-30
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    error = np.sqrt(variances.sum()) / len(pairs)
    return Estimate.of_logarithm(float(logarithms.mean()), float(error), float(freedom))
