"""Resolving the column names that users type, and filtering jobs by `--where`."""

import re
from collections.abc import Collection, Sequence
from itertools import starmap
from pathlib import Path

import polars as pl

from solvemeter.analysis.jobs.dataset import job_columns, read_jobs
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import ENVIRONMENT_PREFIX, PARAMETER_PREFIX
from solvemeter.harness.records.settings import suggestion
from solvemeter.harness.storage.hdf5 import storable

#: The conditions of `--where`: pairs of a column's name and a value, as the user typed them.
Where = Sequence[tuple[str, str]]

_ALIASES = {
    **{"id": "job_id", "energy_node": "energy_joules", "energy_ram": "memory_energy_joules"},
    **{"elapsed": "runtime_seconds", "walltime": "requested_seconds", "numnodes": "nodes"},
    **{"numcpus": "processors", "memory": "peak_memory_bytes"},
}
_UNITS = ("", "_seconds", "_unix_seconds", "_joules", "_watts", "_bytes", "_mhz")
_NULL_WORDS = ("", "none", "null")
_LISTED_VALUES = 12


def present_columns(paths: Sequence[Path]) -> list[str]:
    """Return the names of the job table's columns that have a value in any of the files."""
    return list(dict.fromkeys(name for path in paths for name in job_columns(path)))


def resolve_column(name: str, columns: Sequence[str]) -> str:
    """Return the column that a user's name refers to, or raise `InputError` with a suggestion.

    The name may omit the column's unit or prefix, or may be the name that qhist uses.

    >>> resolve_column("Energy-GPU0", ["gpu0_energy_joules"]), resolve_column("N", ["parameter_N"])
    ('gpu0_energy_joules', 'parameter_N')
    """
    plain = name.strip("{} ").lower().replace("-", "_")
    plain = _ALIASES.get(plain, re.sub(r"^energy_(cpu|memory|gpu\d+)$", r"\1_energy", plain))
    for column in (
        name,
        *(plain + unit for unit in _UNITS),
        PARAMETER_PREFIX + name,
        ENVIRONMENT_PREFIX + name,
    ):
        if column in columns:
            return column
    remedy = suggestion(plain, [*dict.fromkeys(columns)])
    raise InputError(f"these jobs have no field {name!r}; {remedy}")


def resolve_columns(names: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Return the columns of these files' job tables that the user's names refer to.

    Raises `InputError` for a name that matches no column with a value.
    """
    present = present_columns(paths) if names else []
    return [resolve_column(name, present) for name in names]


def read_matching(paths: Sequence[Path], columns: Collection[str], where: Where) -> pl.DataFrame:
    """Read the given columns of the jobs that match `where`.

    The added column `job` is each job's row number among all jobs of the files, before filtering.
    The columns that `where` names are included too. Raises `InputError` if no job matches.
    """
    named = resolve_columns(list(starmap(_tested_column, where)), paths)
    jobs = read_jobs(paths, list(dict.fromkeys([*columns, *named])))
    return matching(jobs.with_row_index("job").cast({"job": pl.Int64}), where)


def matching(jobs: pl.DataFrame, where: Where) -> pl.DataFrame:
    """Return the jobs that have, in each column that `where` names, one of its given values.

    Case is ignored, and "none" matches null. Raises `InputError`, which lists the available values,
    if no job matches.
    """
    wanted: dict[str, list[str]] = {}
    for name, text in where:
        column = resolve_column(_tested_column(name, text), jobs.columns)
        wanted.setdefault(column, []).append(storable(text))
    for name, texts in wanted.items():
        kept = jobs.filter(pl.any_horizontal(_equals(jobs[name], text) for text in texts))
        if kept.is_empty():
            found = jobs[name].unique().sort().cast(pl.String).fill_null("none")
            more = ", ..." if len(found) > _LISTED_VALUES else ""
            raise InputError(
                f"no selected job has {name} = {' or '.join(texts)}; they have "
                f"{', '.join(found[:_LISTED_VALUES])}{more}"
            )
        jobs = kept
    return jobs


def _tested_column(name: str, text: str) -> str:
    """Return the name of the column that a condition tests.

    The setting `pivoting` is null for a solver's default, so a named kind is sought in the result.
    """
    is_named_pivoting = name.lower() == "pivoting" and text.lower() not in _NULL_WORDS
    return "pivot_search" if is_named_pivoting else name


def _equals(column: pl.Series, text: str) -> pl.Series:
    """Return a mask of the values that equal `text`, ignoring case. "none" matches null."""
    if column.dtype.is_numeric():
        is_equal = column == pl.Series([text]).cast(pl.Float64, strict=False)
    else:
        is_equal = column.cast(pl.String).str.to_lowercase() == text.lower()
    return is_equal.fill_null(False) | (column.is_null() & (text.lower() in _NULL_WORDS))
