"""Jobs that SWF lists in parts: a line for each stretch of running, and perhaps a summary."""

import polars as pl

from solvemeter.analysis.formats.text.reading import Reading

_CONTINUED, _LAST_COMPLETED, _LAST_FAILED = 2.0, 3.0, 4.0
_UNEVEN = "jobs whose parts differ in their processors, so each part is a row"


def whole_jobs(fields: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """One line for each job. `suspended` is the time between the parts that were joined."""
    lines = fields.with_columns(suspended=pl.lit(None, pl.Float64))
    is_marked = pl.col("status").is_in([_CONTINUED, _LAST_COMPLETED, _LAST_FAILED])
    if len(lines.filter(is_marked)):
        lines = lines.with_row_index("place")
        # A job that is cancelled ends in a part with status 5. Like the others, it has no submit.
        follows_part = (pl.col("status") == _CONTINUED).shift().over("job") & (pl.col("submit") < 0)
        is_part = (is_marked | follows_part.fill_null(False)) & (pl.col("job") >= 0)
        wholes, parts = lines.filter(~is_part), lines.filter(is_part)
        unsummed = parts.join(wholes, "job", "anti", maintain_order="left")
        reading.merged["parts of jobs that have a summary line"] += len(parts) - len(unsummed)
        lines = pl.concat([wholes, _joined(unsummed, reading)]).sort("place").drop("place")
    numbers = lines.filter(~is_marked, pl.col("job") >= 0)["job"]
    repeated = numbers.filter(numbers.is_duplicated()).cast(pl.Int64).cast(pl.String)
    reading.doubt("job numbers on several lines that are not parts, all kept", repeated)
    return lines


def _joined(parts: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """Only the first part has a submit time. A later one waits from the end of the one before."""

    def known(name: str) -> pl.Expr:
        return pl.col(name).replace(-1, None)

    def total(name: str) -> pl.Expr:
        return pl.when(known(name).is_not_null().all()).then(pl.col(name).sum()).otherwise(-1)

    is_even = known("processors").drop_nulls().n_unique().over("job") <= 1
    uneven, even = parts.filter(~is_even), parts.filter(is_even)
    reading.doubt(_UNEVEN, uneven["job"].cast(pl.Int64).cast(pl.String))
    last_end = (known("submit") + known("wait") + known("run")).last()
    first_start = (known("submit") + known("wait")).first()
    # Some logs give each part a submit time of its own.
    has_own_submit = known("submit").last() > known("submit").first()
    between = pl.when(has_own_submit).then(last_end - first_start - known("run").sum())
    added = {name: total(name) for name in ("run", "cpu_time")}
    added |= {name: pl.col(name).max() for name in ("processors", "memory")}
    added["status"] = pl.col("status").last()
    added["suspended"] = between.otherwise(known("wait").slice(1).sum()).clip(0)
    joined = even.group_by("job").agg(pl.exclude(*added).first(), **added)
    reading.merged["parts, added to their job's first"] += len(even) - len(joined)
    return pl.concat([uneven, joined.select(parts.columns)])
