"""The columns of the job table. They are described in docs/formats.md."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

Row = dict[str, Any]

_TEXT = """source job_id name user group account queue partition executable status flags hosts
    energy_source solver kernel precision placement binding error"""
_COUNTS = """exit_code nodes processors requested_processors iteration preceding_row size ranks
    compute_ranks spare_ranks tolerance faults faults_recovered block checkpoint_every repetition"""
_FLAGS = "energy_measured node_shared"
_TYPES: dict[str, type[pl.DataType]] = {
    **dict.fromkeys(_TEXT.split(), pl.String),
    **dict.fromkeys(_COUNTS.split(), pl.Int64),
    **dict.fromkeys(_FLAGS.split(), pl.Boolean),
}

SUCCEEDED = ("passed", "completed")
NOT_ENDED = ("planned", "queued", "running")
#: What a campaign varies, and so all that is known of a job before it runs.
DIMENSIONS = (
    *("solver", "kernel", "size", "compute_ranks", "nodes", "precision", "tolerance", "faults"),
    *("placement", "condition", "block", "checkpoint_every"),
)
JOULES_PER_KWH = 3.6e6


def type_of(column: str) -> type[pl.DataType]:
    """Every other column is a real number, with its unit in its name."""
    return _TYPES.get(column, pl.Float64)


def job_frame(
    rows: Sequence[Row], types: Mapping[str, type[pl.DataType]] | None = None
) -> pl.DataFrame:
    names = dict.fromkeys(name for row in rows for name in row)
    schema = {name: (types or {}).get(name, type_of(name)) for name in names}
    return pl.DataFrame(
        {name: [row.get(name) for row in rows] for name in names}, schema, strict=False
    )


def with_columns_present(jobs: pl.DataFrame, *columns: str) -> pl.DataFrame:
    absent = (name for name in dict.fromkeys(columns) if name not in jobs.columns)
    return jobs.with_columns(
        pl.repeat(None, len(jobs), dtype=type_of(name)).alias(name) for name in absent
    )


def with_flag(jobs: pl.DataFrame, flag: str, condition: pl.Expr) -> pl.DataFrame:
    flagged = pl.concat_str("flags", pl.lit(flag), separator=" ", ignore_nulls=True)
    jobs = with_columns_present(jobs, "flags")
    return jobs.with_columns(flags=pl.when(condition).then(flagged).otherwise("flags"))


def count_values(column: pl.Series) -> str:
    """
    >>> count_values(pl.Series(["a", "b", "b", None]))
    '2 b, 1 a'
    """
    counts = (
        column.alias("value")
        .drop_nulls()
        .value_counts()
        .sort("count", "value", descending=[True, False])
    )
    return ", ".join(f"{count:,} {value}" for value, count in counts.rows())
