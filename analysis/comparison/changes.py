"""What changed between two datasets, for each configuration that both have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from solvemeter.analysis.comparison.configurations import (
    FOLLOWERS,
    TIMES_AND_ENERGIES,
    Configurations,
    configurations_in,
    describe,
    telling_apart,
)
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.comparison.table_ratios import Moments, table_ratios
from solvemeter.analysis.jobs.columns import Where, read_matching
from solvemeter.analysis.jobs.schema import Row, with_columns_present
from solvemeter.analysis.uncertainty import Estimate
from solvemeter.errors import InputError
from solvemeter.harness.storage.result import Provenance

_NOT_PROVENANCE = ("clock_origin", "user", "blas_threads")
_PROVENANCE = ["gemm", *(n for n in Provenance.__struct_fields__ if n not in _NOT_PROVENANCE)]
_FAILURES = ("failed", "singular", "unrecoverable", "timeout")
_MOMENTS = ("mean", "variance", "count", "rounding", "energy_kind", "is_estimate", "caveat")
_LISTED_VALUES = 3
_NAME_OF_A_SINGLE_ONE = ("size", "compute_ranks")


@dataclass(frozen=True)
class Change:
    """`ratio` is after over before. `label` has the settings that tell it from the others."""

    configuration: Row
    label: str
    metric: str
    ratio: Estimate
    jobs: tuple[int, int]
    is_estimate: bool
    caveat: str | None


@dataclass(frozen=True)
class Comparison:
    """`provenance` has what differs, before and after. `newly_failed` counts jobs."""

    changes: list[Change]
    provenance: dict[str, tuple[str, str]]
    newly_failed: int
    notes: list[str]


def compare_files(before: Path, after: Path, where: Where) -> Comparison:
    sides = [configurations_in([path], where, Tariff(), _PROVENANCE) for path in (before, after)]
    notes = [
        f"{path}: {note}"
        for path, side in zip((before, after), sides, strict=True)
        for note in _notes_on(side)
    ]
    changes = find_changes(sides[0], sides[1], notes)
    newly_failed = max(0, _count_failed(after, where) - _count_failed(before, where))
    if newly_failed:
        notes.append(f"jobs that failed in {after}, beyond those in {before}: {newly_failed:,}")
    return Comparison(
        changes, dict(_provenance_changes(*sides)), newly_failed, list(dict.fromkeys(notes))
    )


def find_changes(
    before: Sequence[Configurations], after: Sequence[Configurations], notes: list[str]
) -> list[Change]:
    """The intervals hold for the whole table together, so any verdict in it can be believed."""
    keys = _shared_settings(before, after)
    rows, metrics, unlike_energy = [], [], 0
    for metric in TIMES_AND_ENERGIES:
        sides = [_moments(side, metric, keys) for side in (before, after)]
        both = sides[0].join(
            sides[1], keys, nulls_equal=True, suffix="_after", maintain_order="left"
        )
        if metric.endswith("joules"):
            alike = both.filter(pl.col("energy_kind") == pl.col("energy_kind_after"))
            unlike_energy, both = max(unlike_energy, len(both) - len(alike)), alike
        rows += both.with_columns(metric=pl.lit(metric)).to_dicts()
        metrics.append(_side_by_side(both))
    shared = pl.from_dicts(rows, keys, infer_schema_length=None).unique() if rows else None
    if shared is None:
        raise InputError(f"the two have no configuration in common{_why_not(before, after, keys)}")
    if unlike_energy:
        cause = "configurations whose energy is not compared, as its meter or scope changed"
        notes.append(f"{cause}: {unlike_energy:,}")
    for word, side in (("before", before), ("after", after)):
        if alone := _settings_table(side, keys).n_unique() - len(shared):
            notes.append(f"configurations that ran only {word}, left out: {alone:,}")

    named = [keys[0], *(telling_apart(shared, keys) or _NAME_OF_A_SINGLE_ONE)]
    ratios = zip(rows, table_ratios(metrics), strict=True)
    return [_change(row, ratio, keys, named) for row, ratio in ratios]


def _shared_settings(
    before: Sequence[Configurations], after: Sequence[Configurations]
) -> list[str]:
    """An older file may not tell what its runs chose."""
    old, new = ([name for each in side for name in each.settings] for side in (before, after))
    in_both = set(old) & set(new)
    return [name for name in dict.fromkeys(old + new) if name in in_both or name not in FOLLOWERS]


def _settings_table(side: Sequence[Configurations], keys: list[str]) -> pl.DataFrame:
    tables = (with_columns_present(each.table, *keys).select(keys) for each in side)
    return pl.concat(tables, how="vertical_relaxed")


def _moments(side: Sequence[Configurations], metric: str, keys: list[str]) -> pl.DataFrame:
    """A configuration that ran under several conditions is taken from the commonest."""
    tables = []
    for each in side:
        jobs = each.jobs
        kind = jobs["estimate_watts_per_core" if each.energy_is_estimate else "energy_scope"]
        # An older file has neither, and its figures may be of either scope.
        sources = f"{each.energy_is_estimate} {sorted(kind.drop_nulls().unique())}"
        is_whole = (jobs[metric] % 1 == 0).all() and metric.endswith("seconds")
        table = with_columns_present(each.logarithms(metric), *keys).with_columns(
            energy_kind=pl.lit(sources),
            is_estimate=each.energy_is_estimate and metric.endswith("joules"),
            # Times in whole seconds hide the noise within a second.
            rounding=(-2 * pl.col("mean")).exp() / 12 if is_whole else pl.lit(0.0),
        )
        tables.append(table.select(*keys, *_MOMENTS))
    moments = pl.concat(tables, how="vertical_relaxed").unique(
        keys, keep="first", maintain_order=True
    )
    # The user's parameters may be numbers on one side and text on the other.
    return moments.with_columns(pl.col(r"^parameter_.*$").cast(pl.String))


def _side_by_side(both: pl.DataFrame) -> Moments:
    means, variances, counts = (both[name, f"{name}_after"].to_numpy() for name in _MOMENTS[:3])
    return Moments(means, variances, counts, both["rounding"].to_numpy())


def _change(row: Row, ratio: Estimate, keys: list[str], named: list[str]) -> Change:
    configuration, jobs = {name: row[name] for name in keys}, (row["count"], row["count_after"])
    label, caveat = describe(configuration, named), row["caveat"] or row["caveat_after"]
    return Change(configuration, label, row["metric"], ratio, jobs, row["is_estimate"], caveat)


def _why_not(
    before: Sequence[Configurations], after: Sequence[Configurations], keys: list[str]
) -> str:
    old, new = (_settings_table(side, keys) for side in (before, after))
    apart = [name for name in keys if set(old[name]).isdisjoint(new[name])]
    return f": they differ in {', '.join(apart)}" if apart else ""


def _notes_on(side: Sequence[Configurations]) -> Iterator[str]:
    yield from dict.fromkeys(note for each in side for note in each.notes)
    if side[1:]:
        yield f"of its {len(side)} sets of conditions, that with {side[0].label} comes first"


def _count_failed(path: Path, where: Where) -> int:
    return int(read_matching([path], ["status"], where)["status"].is_in(_FAILURES).sum())


def _provenance_changes(*sides: Sequence[Configurations]) -> Iterator[tuple[str, tuple[str, str]]]:
    def values(side: Sequence[Configurations], name: str) -> list[str]:
        texts = {
            text for each in side if name in each.jobs for text in each.jobs[name].drop_nulls()
        }
        return sorted({h for text in texts for h in text.split(",")} if name == "hosts" else texts)

    def listed(texts: list[str]) -> str:
        more = f" and {len(texts) - _LISTED_VALUES} more" if texts[_LISTED_VALUES:] else ""
        return ", ".join(texts[:_LISTED_VALUES]) + more or "unknown"

    for name in _PROVENANCE:
        old, new = (values(side, name) for side in sides)
        if old != new:
            yield name, (listed(old), listed(new))
