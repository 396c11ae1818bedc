"""The columns of the job table and their types, with helpers that build and amend the table.

docs/reference/formats.md describes the columns.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import polars as pl
from msgspec.inspect import BoolType, FloatType, IntType

from solvemeter.flops import RATES, nominal_flops, rate_correction
from solvemeter.harness.records.configuration import (
    ENVIRONMENT_PREFIX,
    PARAMETER_PREFIX,
    JobSettings,
)
from solvemeter.harness.records.result import Provenance
from solvemeter.harness.records.settings import declarations
from solvemeter.harness.storage.run_file import KINDS

Row = dict[str, Any]

TIMES = SUBMIT, START, END = "submit_unix_seconds", "start_unix_seconds", "end_unix_seconds"
#: Each field of a run's records is a column, and so is each setting of a campaign's job.
FIELDS = {
    name: declared
    for record in chain(*KINDS.values(), (Provenance, JobSettings))
    for name, declared in declarations(record).items()
}
_OTHER_TEXT = (
    "source job_id name group account cluster queue partition executable flags binding "
    "fault_schedule system array_task energy_share"
)
_OTHER_COUNTS = (
    "processors requested_processors iteration preceding_row repetition ranks_per_socket "
    "checkpoint_iteration"
)
_BY_KIND: dict[type, Any] = {BoolType: pl.Boolean, IntType: pl.Int64, FloatType: pl.Float64}
_TYPES = {name: _BY_KIND.get(type(declared.kind), pl.String) for name, declared in FIELDS.items()}
_TYPES |= dict.fromkeys(_OTHER_TEXT.split(), pl.String)
_TYPES |= dict.fromkeys(_OTHER_COUNTS.split(), pl.Int64)
JOULES_PER_KWH = 3.6e6
#: The flag of a campaign's job that succeeded, and whose file has since been damaged or removed.
FILE_LOST = "file-lost"
#: The flag of a solve that ran more threads on a node than the node has cores.
OVERSUBSCRIBED = "oversubscribed"

#: The columns that `with_corrected_rates` needs.
RATE_INPUTS = ("size", "nrhs", "solve_seconds", "gflops")
_SIZE, _NRHS = pl.col("size").cast(pl.Float64), pl.col("nrhs").fill_null(1)
#: The work of one solve, from which every Gflop/s rate of the job table is computed. A direct solve
#: that does not record it has the nominal count.
GIGAFLOP_OF_A_SOLVE = pl.coalesce(
    "gigaflop", pl.when(pl.col("rtol").is_null()).then(nominal_flops(_SIZE, _NRHS) / 1e9)
)


def type_of(column: str) -> type[pl.DataType]:
    """Return the Polars type of a column of the job table.

    A column for an environment variable is text. Any other column with no declared type is a real
    number, whose unit is in its name.
    """
    return pl.String if column.startswith(ENVIRONMENT_PREFIX) else _TYPES.get(column, pl.Float64)


def job_frame(
    rows: Sequence[Row], types: Mapping[str, type[pl.DataType]] | None = None
) -> pl.DataFrame:
    """Build a job table from rows, giving each column its standard type or the one in `types`.

    The column of a user's parameter gets the type that its values have.
    """
    names = dict.fromkeys(name for row in rows for name in row)
    schema = {name: (types or {}).get(name, type_of(name)) for name in names}
    columns = {name: [row.get(name) for row in rows] for name in names}
    schema |= {
        name: _type_for(columns[name]) for name in names if name.startswith(PARAMETER_PREFIX)
    }
    return pl.DataFrame(columns, schema, strict=False)


def _type_for(values: Sequence[Any]) -> type[pl.DataType]:
    """Choose the Polars type of a user's parameter from its values, ignoring None.

    Integers mixed with floats give Float64, and any other mixture gives text.
    """
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int} or kinds == {bool}:
        return pl.Int64 if int in kinds else pl.Boolean
    return pl.Float64 if kinds <= {int, float} else pl.String


def with_columns_present(jobs: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Add each of the named columns that the job table lacks, filled with nulls."""
    absent = (name for name in dict.fromkeys(columns) if name not in jobs.columns)
    return jobs.with_columns(**{n: pl.repeat(None, len(jobs), dtype=type_of(n)) for n in absent})


def with_flag(jobs: pl.DataFrame, flag: str, condition: pl.Expr) -> pl.DataFrame:
    """Append a word to the `flags` column of the jobs that meet a condition."""
    flagged = pl.concat_str("flags", pl.lit(flag), separator=" ", ignore_nulls=True)
    jobs = with_columns_present(jobs, "flags")
    return jobs.with_columns(flags=pl.when(condition).then(flagged).otherwise("flags"))


def count_values(column: pl.Series) -> str:
    """Summarise a column as the count of each non-null value, the most frequent first.

    >>> count_values(pl.Series(["a", "b", "b", None]))
    '2 b, 1 a'
    """
    counts = column.alias("value").drop_nulls().value_counts()
    counts = counts.sort("count", "value", descending=[True, False])
    return ", ".join(f"{count:,} {value}" for value, count in counts.rows())


def with_corrected_rates(jobs: pl.DataFrame) -> pl.DataFrame:
    """Correct Gflop/s and Gflop/s per watt where they counted only the first right-hand side.

    A table that lacks any of the columns in `RATE_INPUTS` is returned unchanged.
    """
    if not set(RATE_INPUTS) <= set(jobs.columns):
        return jobs
    factor = rate_correction(pl.col("gflops"), pl.col("solve_seconds"), _SIZE, _NRHS).fill_null(1)
    return jobs.with_columns(pl.col(name) * factor for name in RATES if name in jobs.columns)
