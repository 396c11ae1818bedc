"""The changes in time, energy and phase times between two sets of jobs, by configuration."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from solvemeter.analysis.comparison.configurations import (
    LOG_MOMENTS,
    TIMES_AND_ENERGIES,
    Configurations,
    configurations_among,
    log_moments,
)
from solvemeter.analysis.comparison.matching import Matched, Side
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.comparison.ratio_intervals import Moments, table_ratios
from solvemeter.analysis.jobs.dataset import read_phase_times
from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.jobs.selection import ESTIMATE_METHOD
from solvemeter.analysis.uncertainty import Estimate
from solvemeter.errors import InputError
from solvemeter.harness.records.result import Provenance

_NOT_PROVENANCE = ("clock_origin", "user", "blas_threads")
#: The columns that describe the machine, software and matrix, whose differences a `diff` lists.
PROVENANCE = ["gemm", *(n for n in Provenance.__struct_fields__ if n not in _NOT_PROVENANCE)]
PROVENANCE += ["matrix_hash"]
_LISTED_VALUES = 3

#: The name for the sum of a program's own phases. The sum reveals work that moved to a new phase.
_OWN_PHASES = "(own phases together)"
#: A trace begins and ends with these phases, which belong to the launcher and to MPI.
OUTER_PHASES = ("startup", "shutdown")
# `measure` gives its whole command this one phase.
_WHOLE_COMMAND = "command"
# A phase is left out if it is below both limits on both sides, since its time is mostly noise.
_MIN_SECONDS, _MIN_FRACTION_OF_JOB = 0.01, 0.01


@dataclass(frozen=True)
class Change:
    """The change in one metric of one configuration. `ratio` is after divided by before.

    `number` is the configuration's number in `Matched`, and `label` has the settings that
    distinguish it. `conditions` is set if both sides ran the configuration under several, such as
    two kinds of CPU. `before` is the metric's geometric mean before the change, and `jobs` counts
    the jobs on each side.
    """

    number: int
    configuration: Row
    label: str
    conditions: str | None
    metric: str
    phase: str | None
    before: float
    ratio: Estimate
    jobs: tuple[int, int]
    is_estimate: bool
    caveat: str | None

    @property
    def metric_label(self) -> str:
        """The name of the metric for display, or "phase NAME" for a phase's time."""
        return self.metric if self.phase is None else f"phase {self.phase.removeprefix('phase ')}"


@dataclass(frozen=True)
class Comparison:
    """The result of a `diff`: every metric's change, and the differences in provenance.

    `provenance` maps each field that differs to its values before and after. `lost_phases` has
    pairs of a configuration's label and a phase that its jobs had only before.
    """

    changes: list[Change]
    provenance: dict[str, tuple[str, str]]
    lost_phases: list[tuple[str, str]]
    notes: list[str]


def compare(sides: Sequence[Side], matched: Matched) -> Comparison:
    """Compare the times, energies and phases of the configurations that both sides have.

    `sides` holds the jobs from before and from after the change. The 95% intervals hold for all the
    ratios together, so more ratios do not add false alarms. Raises `InputError` if nothing can be
    compared.
    """
    groups = [
        configurations_among(s.jobs.filter("is_chosen"), Tariff(), str(s.origin)) for s in sides
    ]
    notes = [
        f"{side.origin}: {note}"
        for side, own in zip(sides, groups, strict=True)
        for note in _notes_on(own)
    ]
    moments = pl.concat(
        _moments(each, metric, matched.numbers_on(side)).with_columns(side=side)
        for side, own in enumerate(groups)
        for metric in TIMES_AND_ENERGIES
        for each in own
    )
    before, after = (set(moments.filter(side=side)["number"]) for side in (0, 1))
    whole_jobs = _side_by_side(moments, "metric")
    is_unlike = pl.col("energy_kind") != pl.col("energy_kind_after")
    if unlike_energy := whole_jobs.filter(is_unlike)["number"].n_unique():
        cause = "configurations whose energy is not compared, because its source or scope changed"
        notes.append(f"{cause}: {unlike_energy:,}")
    if (whole_jobs := whole_jobs.remove(is_unlike)).is_empty():
        mismatch = _describe_mismatch(matched, before, after)
        raise InputError(f"the two sides have no configuration in common{mismatch}")
    for word, alone in (("before", before - after), ("after", after - before)):
        if alone:
            notes.append(f"configurations that ran only {word}, left out: {len(alone):,}")

    of_phases = _phase_moments(sides, groups, matched).filter(
        pl.col("number").is_in(before & after)
    )
    phases = _side_by_side(of_phases, "phase").with_columns(
        metric=pl.format("phase_{}_seconds", "phase"), is_estimate=False
    )
    changes = _changes(whole_jobs.with_columns(phase=None), phases, matched)
    lost = [(matched.labels[number], phase) for number, phase in _lost_phases(of_phases)]
    notes += [f"{label}: the phase {phase} is absent after the change" for label, phase in lost]
    return Comparison(changes, dict(_provenance_changes(*groups)), lost, list(dict.fromkeys(notes)))


def _moments(group: Configurations, metric: str, numbers: pl.DataFrame) -> pl.DataFrame:
    """Return the mean, variance and other `LOG_MOMENTS` of log(metric) for each configuration.

    `numbers` maps jobs to the configuration numbers of `Matched`. The column `energy_kind` says how
    an energy was obtained, because only energies of the same kind are compared.
    """
    kind = group.jobs["estimate_watts_per_core" if group.energy_is_estimate else "energy_scope"]
    is_energy = metric.endswith("joules")
    # Energy with no recorded scope may be of either, so it counts as a kind of its own.
    sources = f"{group.energy_is_estimate} {sorted(kind.drop_nulls().unique())}"
    energy_kind = pl.concat_str(pl.lit(sources), "method", ignore_nulls=True)
    numbered = group.jobs.select("job", "configuration", method=ESTIMATE_METHOD)
    numbered = numbered.unique("configuration").join(numbers, "job")
    table = group.logarithms(metric).join(numbered, "configuration", maintain_order="left")
    return table.select(
        "number",
        "caveat",
        *LOG_MOMENTS,
        metric=pl.lit(metric),
        conditions=pl.lit(group.label),
        energy_kind=energy_kind if is_energy else pl.lit(""),
        is_estimate=group.energy_is_estimate and is_energy,
    )


def _side_by_side(moments: pl.DataFrame, key: str) -> pl.DataFrame:
    """Join the statistics from before to those from after, by configuration and the column `key`.

    The columns from after get the suffix `_after`. Jobs are compared under each set of conditions,
    such as the CPU, that both sides have. If the sides have none in common, each side's most common
    conditions are used.
    """
    keys = ["number", key]
    before, after = (moments.filter(side=side).with_row_index("place") for side in (0, 1))
    both = before.join(after, keys, suffix="_after")
    is_alike = pl.col("conditions") == pl.col("conditions_after")
    both = both.filter(is_alike | ~is_alike.any().over(keys))
    both = both.with_columns(conditions=pl.when(is_alike).then("conditions").replace("", None))
    both = both.sort(
        ["count", "count_after", "place", "place_after"], descending=[True, True, False, False]
    )
    return both.unique([*keys, "conditions"], keep="first").sort("place")


def _changes(whole_jobs: pl.DataFrame, phases: pl.DataFrame, matched: Matched) -> list[Change]:
    """Compute the ratio of after to before for each row, with intervals that hold jointly.

    `whole_jobs` and `phases` come from `_side_by_side`, for whole jobs' metrics and phases' times.
    """
    families = [rows.partition_by("metric") for rows in (whole_jobs, phases)]
    ratios = table_ratios(*([_as_moments(rows) for rows in family] for family in families))
    rows = (row for family in families for rows in family for row in rows.iter_rows(named=True))
    return [_change(row, ratio, matched) for row, ratio in zip(rows, ratios, strict=True)]


def _as_moments(both: pl.DataFrame) -> Moments:
    means, variances, counts, roundings = (
        both[name, f"{name}_after"].to_numpy() for name in ("mean", "variance", "count", "rounding")
    )
    return Moments(means, variances, counts, roundings.max(axis=1))


def _change(row: Row, ratio: Estimate, matched: Matched) -> Change:
    number = row["number"]
    down, up = row["slack_down_after"] + row["slack_up"], row["slack_up_after"] + row["slack_down"]
    return Change(
        number=number,
        configuration=matched.settings[number],
        label=", ".join(filter(None, [matched.labels[number], row["conditions"]])),
        conditions=row["conditions"],
        metric=row["metric"],
        phase=row["phase"],
        before=math.exp(row["mean"]),
        ratio=ratio.widened(down, up),
        jobs=(row["count"], row["count_after"]),
        is_estimate=row["is_estimate"],
        caveat=row["caveat"] or row["caveat_after"],
    )


def _lost_phases(moments: pl.DataFrame) -> list[tuple[int, str]]:
    """List the phases that every job of a configuration had before, and none has afterwards.

    Each is given as the configuration's number and the phase's name.
    """
    usual = moments.filter("is_in_every_job", pl.col("phase") != _OWN_PHASES, side=0)
    lost = usual.join(moments.filter(side=1), ["number", "phase"], "anti", maintain_order="left")
    return lost["number", "phase"].unique(maintain_order=True).rows()


def _describe_mismatch(matched: Matched, before: set[int], after: set[int]) -> str:
    """Name the settings in which the two sides share no value, as the end of an error message.

    `before` and `after` are the numbers of each side's configurations. Return "" if there is no
    such setting.
    """
    old, new = ([matched.settings[number] for number in side] for side in (before, after))
    names = old[0] if old and new else ()
    apart = [n for n in names if {row[n] for row in old}.isdisjoint(row[n] for row in new)]
    if "threads" in apart:  # A trace finds these out itself, so the user may not know them.
        counts = (sorted({row["threads"] for row in side}) for side in (old, new))
        earlier, later = (" or ".join(map(str, each)) for each in counts)
        apart[apart.index("threads")] = f"threads ({earlier} before, {later} after)"
    return f": they differ in {', '.join(apart)}" if apart else ""


def _notes_on(side: Sequence[Configurations]) -> Iterator[str]:
    yield from dict.fromkeys(note for each in side for note in each.notes)
    if side[1:]:
        yield f"its jobs ran under {len(side)} sets of conditions, which are compared separately"


def _provenance_changes(*sides: Sequence[Configurations]) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yield each provenance field that differs, with its values before and after as text."""

    def values(side: Sequence[Configurations], name: str) -> list[str]:
        texts = {
            text for each in side if name in each.jobs for text in each.jobs[name].drop_nulls()
        }
        return sorted({h for text in texts for h in text.split(",")} if name == "hosts" else texts)

    def listed(texts: list[str]) -> str:
        more = f" and {len(texts) - _LISTED_VALUES} more" if texts[_LISTED_VALUES:] else ""
        return ", ".join(texts[:_LISTED_VALUES]) + more or "unknown"

    for name in PROVENANCE:
        old, new = (values(side, name) for side in sides)
        if old != new:
            # The values that only one side has come first, since the lists are cut short.
            shared = set(old) & set(new)
            old, new = (sorted(each, key=shared.__contains__) for each in (old, new))
            yield name, (listed(old), listed(new))


def _phase_moments(
    sides: Sequence[Side], groups: Sequence[Sequence[Configurations]], matched: Matched
) -> pl.DataFrame:
    """Return the statistics of the logarithm of each phase's time, by side and configuration.

    The rows are keyed by `side`, `number`, `conditions` and `phase`. `is_in_every_job` says whether
    every job of the configuration had the phase. Very short phases are left out. So are a solve's
    phases, because its time is compared as `solve_seconds`.

    The extra phase `_OWN_PHASES` is the sum of a program's phases other than startup and shutdown,
    if it has several.
    """
    times = pl.concat(
        _phase_times(side, own, matched.numbers_on(index)).with_columns(side=index)
        for index, (side, own) in enumerate(zip(sides, groups, strict=True))
    )
    own = times.filter(~pl.col("phase").is_in(OUTER_PHASES))
    own = own.filter(pl.col("phase").n_unique().over("number") > 1)
    sums = own.group_by(pl.exclude("phase", "seconds"), maintain_order=True).agg(
        pl.sum("seconds"), phase=pl.lit(_OWN_PHASES)
    )
    times = pl.concat([times, sums[times.columns]])

    min_seconds = (_MIN_FRACTION_OF_JOB * pl.col("runtime_seconds")).clip(None, _MIN_SECONDS)
    excess = (pl.col("seconds") - min_seconds).median().over("side", "number", "phase")
    times = times.with_columns(excess=excess)
    times = times.filter(pl.col("excess").max().over("number", "phase") >= 0)
    times = times.with_columns(value="seconds", reading=pl.lit(None, pl.Float64))
    moments = log_moments(times, ["side", "number", "conditions", "phase", "jobs", "caveat"])
    return moments.with_columns(is_in_every_job=pl.col("count") == pl.col("jobs"))


def _phase_times(
    side: Side, groups: Sequence[Configurations], numbers: pl.DataFrame
) -> pl.DataFrame:
    """Return the seconds that each job of one side spent in each phase, skipping solver jobs.

    `numbers` maps jobs to the configuration numbers of `Matched`. The single phase that `measure`
    gives a whole command is left out.
    """
    programs = pl.concat(
        each.jobs.filter(pl.col("solver").is_null())
        .join(each.table["configuration", "jobs", "caveat"], "configuration", maintain_order="left")
        .select("job", "jobs", "caveat", "runtime_seconds", conditions=pl.lit(each.label))
        for each in groups
    )
    times = read_phase_times(side.files if len(programs) else [])
    times = times.remove((pl.col("phase") == _WHOLE_COMMAND) & (pl.len().over("job") == 1))
    return times.join(programs.join(numbers, "job"), "job", maintain_order="left")
