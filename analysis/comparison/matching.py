"""Matching the jobs from before and after a change to the configurations that they belong to.

A job that did not finish also belongs to a configuration, although it lacks some of its settings.
"""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from solvemeter.analysis.comparison.configurations import (
    DEPENDENT_SETTINGS,
    describe,
    distinguishing_settings,
    read_for_comparison,
    settings_among,
    with_normalised_settings,
)
from solvemeter.analysis.jobs.columns import Where, matching, resolve_columns
from solvemeter.analysis.jobs.schema import FILE_LOST, Row, with_columns_present
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import PARAMETER_PREFIX
from solvemeter.harness.records.result import SUCCEEDED
from solvemeter.harness.storage.output import spools_in

#: The outcomes of a job that succeeded. Any other job's outcome is its status.
FINISHED, _NO_METRICS = "finished", "with a damaged or missing file"
#: A run chooses these settings itself, or reads them from its input, so only its result has them.
_KNOWN_ONLY_FROM_RESULT = (*DEPENDENT_SETTINGS, "size", "compute_ranks", "threads", "matrix", "rhs")
#: The settings that label a configuration if there is no other to distinguish it from.
_FALLBACK_LABEL_SETTINGS = ("size", "compute_ranks")


@dataclass(frozen=True)
class Side:
    """A side of a `diff`: the jobs of a dataset, a run, or a directory of them.

    In `jobs`, `is_chosen` marks the jobs that match `--where`. `may_match` marks those that have no
    value in a column that `--where` tests.
    """

    origin: Path
    files: list[Path]
    jobs: pl.DataFrame

    @classmethod
    def read(cls, origin: Path, where: Where, more: Collection[str]) -> "Side":
        """Read all jobs of a file or directory, and mark those that match `where`.

        `more` names further columns to read. Raises `InputError` if a directory has no .h5 file, or
        has the spool of a job that has not written its file.
        """
        for spool in spools_in(origin):
            remedy = f"wait for it to end, or run: solvemeter recover {shlex.quote(str(spool))}"
            raise InputError(f"a job in {origin} has not finished its file; {remedy}")
        files = sorted(origin.glob("*.h5")) if origin.is_dir() else [origin]
        if not files:
            raise InputError(f"the directory {origin} has no .h5 file")
        asked = resolve_columns([name for name, _ in where], files)
        jobs = read_for_comparison(files, (), [*more, *asked, "name"])
        is_chosen = pl.col("job").is_in(matching(jobs, where)["job"].implode())
        may_match = pl.any_horizontal(False, *(pl.col(name).is_null() for name in asked))
        return cls(origin, files, jobs.with_columns(is_chosen=is_chosen, may_match=may_match))


def read_sides(origins: Sequence[Path], where: Where, more: Collection[str]) -> list[Side]:
    """Read the jobs of each side of a `diff`, with their commands in a comparable form.

    `more` names further columns to read. A command's output path must be ignored on both sides or
    on neither. A file may not record which argument was that path, so each side uses what the other
    recorded for the same command.
    """
    sides = [Side.read(origin, where, more) for origin in origins]
    columns = ["command", "command_without_output"]
    commands = pl.concat(with_columns_present(side.jobs, *columns)[columns] for side in sides)
    known = dict(commands.drop_nulls().rows())
    if not known:
        return sides
    shared = pl.col("command").replace_strict(known, default=None).alias(columns[1])
    return [
        replace(side, jobs=with_columns_present(side.jobs, "command").with_columns(shared))
        for side in sides
    ]


@dataclass(frozen=True)
class Matched:
    """The jobs of both sides of a `diff`, assigned to configurations with common numbers.

    `jobs` has each job's `side` (0 is before, 1 is after), its row `job` on that side, its
    `outcome` and its configuration's `number`. `settings` and `labels` are keyed by that number.
    """

    jobs: pl.DataFrame
    settings: dict[int, Row]
    labels: dict[int, str]

    @classmethod
    def of(cls, before: Side, after: Side) -> "Matched":
        """Assign the jobs of both sides to configurations, including jobs that did not finish.

        Only jobs that match `--where` are kept, with the unfinished jobs of their configurations
        that may match. Raises `InputError` if neither side has a solve or a command.
        """
        sides = [_with_outcomes(side.jobs, index) for index, side in enumerate((before, after))]
        jobs = pl.concat(sides, how="diagonal_relaxed")
        # The user's parameters may be numbers on one side and text on the other.
        jobs = jobs.with_columns(pl.col(f"^{PARAMETER_PREFIX}.*$").cast(pl.String))
        if not (keys := _shared_settings(jobs)):
            raise InputError(f"neither {before.origin} nor {after.origin} has a solve or a command")
        jobs = _completed_by_other_settings(_completed_by_name(jobs, keys), keys)
        jobs = jobs.sort(keys, maintain_order=True).with_columns(number=pl.struct(keys).rle_id())
        is_unfinished, is_chosen = pl.col("outcome") != FINISHED, pl.col("is_chosen")
        jobs = jobs.filter(
            is_chosen | (is_unfinished & pl.col("may_match") & is_chosen.any().over("number"))
        )

        table = jobs.unique("number", maintain_order=True)
        named = [keys[0], *(distinguishing_settings(table, keys) or _FALLBACK_LABEL_SETTINGS)]
        settings = dict(zip(table["number"], table[keys].to_dicts(), strict=True))
        labels = {number: describe(row, named) for number, row in settings.items()}
        return cls(jobs.select("side", "job", "outcome", "number"), settings, labels)

    def numbers_on(self, side: int) -> pl.DataFrame:
        """Return the configuration's `number` for each `job` of a side: 0 before, 1 after."""
        return self.jobs.filter(side=side).select("job", "number")


def _with_outcomes(jobs: pl.DataFrame, side: int) -> pl.DataFrame:
    """Add each job's `side` and `outcome`: `FINISHED`, `_NO_METRICS`, or else its status.

    The settings are also normalised, and jobs with the status "superseded" are dropped.
    `has_threads` is false for a trace whose threads were not counted, and for a command that may
    have failed before it started them.
    """
    jobs = with_columns_present(jobs, "name", "source", "solver", "status", "program", "threads")
    is_command = (pl.col("source") == "run") & pl.col("solver").is_null()
    is_uncounted = pl.col("program").is_not_null() & pl.col("threads").is_null()
    is_unknown = is_command & (is_uncounted | ~pl.col("status").is_in(SUCCEEDED))
    jobs = with_normalised_settings(jobs.with_columns(has_threads=~is_unknown.fill_null(False)))
    jobs = jobs.remove(pl.col("status") == "superseded")
    time = pl.when(pl.col("solver").is_null()).then("runtime_seconds").otherwise("solve_seconds")
    # A campaign's journal still says that a job passed after its file has been lost.
    is_lost = pl.col("flags").str.contains(FILE_LOST).fill_null(False)
    has_metrics = ~is_lost & (time.is_not_null() | pl.col("resumed_from_step").is_not_null())
    success = pl.when(has_metrics).then(pl.lit(FINISHED)).otherwise(pl.lit(_NO_METRICS))
    outcome = pl.when(pl.col("status").is_in(SUCCEEDED)).then(success).otherwise("status")
    jobs = jobs.with_columns(side=side, outcome=outcome.fill_null("unknown"))
    may_have_more = ~pl.col("has_threads") & (pl.col("outcome") != FINISHED)
    return jobs.with_columns(pl.when(~may_have_more | (pl.col("threads") > 1)).then("threads"))


def _shared_settings(jobs: pl.DataFrame) -> list[str]:
    """Return the names of the settings by which the jobs of the two sides are matched.

    The nodes, grid and block size are each left out if a side has finished jobs, but none of them
    records that setting. So are the threads, unless a side has jobs with different numbers of them.
    """
    finished = jobs.filter(outcome=FINISHED).partition_by("side")
    unrecorded = [
        name for name in DEPENDENT_SETTINGS if any(not side[name].count() for side in finished)
    ]
    if all(side["threads"].n_unique() == 1 for side in finished):
        unrecorded += ["threads"] * any(not side["has_threads"].any() for side in finished)
    return [name for name in settings_among(jobs) if name not in unrecorded]


def _completed_by_name(jobs: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Copy settings to a campaign's unfinished jobs from finished jobs with the same name.

    A job's name is a hash of its requested settings, so it is the same on both sides.
    """
    is_named = (pl.col("source") == "campaign") & pl.col("name").is_not_null()
    finished = jobs.filter(is_named, outcome=FINISHED).select("name", *keys).unique("name")
    unfinished = jobs.filter(is_named, pl.col("outcome") != FINISHED).select("side", "job", "name")
    return _updated(jobs, unfinished.join(finished, "name").drop("name"))


def _completed_by_other_settings(jobs: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Fill in an unfinished job's missing settings from a finished job that agrees in the rest.

    `keys` names the settings. Only the user's parameters, and settings that a run may choose itself
    such as the grid, are filled in.
    """
    finished = jobs.filter(outcome=FINISHED).select(keys).unique(maintain_order=True)
    unmatched = jobs.select("side", "job", *keys).join(finished, keys, "anti", nulls_equal=True)
    open_keys = [
        name
        for name in keys
        if name in _KNOWN_ONLY_FROM_RESULT or name.startswith(PARAMETER_PREFIX)
    ]
    unknown = [pl.col(name).is_null() for name in open_keys]
    for are_unknown, group in unmatched.group_by(unknown) if unknown else ():
        lacking = [
            name for name, is_unknown in zip(open_keys, are_unknown, strict=True) if is_unknown
        ]
        known = [name for name in keys if name not in lacking]
        matches = finished.unique(known, keep="first")
        jobs = _updated(jobs, group.drop(lacking).join(matches, known, nulls_equal=True))
    return jobs


def _updated(jobs: pl.DataFrame, settings: pl.DataFrame) -> pl.DataFrame:
    """Replace the settings of those jobs that `settings` has a row for.

    Rows are matched by `side` and `job`. The changed jobs move to the end of the table.
    """
    changed = jobs.drop(set(settings.columns) - {"side", "job"}).join(settings, ["side", "job"])
    return pl.concat([jobs.join(settings, ["side", "job"], "anti"), changed[jobs.columns]])
