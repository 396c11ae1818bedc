"""Choosing, ordering and adding up jobs, as NCAR's qhist does."""

import difflib
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl

from solvemeter.analysis.errors import DataError
from solvemeter.analysis.formats.schedulers.records import END, START, SUBMIT
from solvemeter.analysis.jobs.schema import NOT_ENDED, Row

DEFAULT_COLUMNS = (
    "job_id",
    "user",
    "queue",
    "solver",
    "size",
    "status",
    "nodes",
    "processors",
    END,
    "runtime_seconds",
    "energy_joules",
)
COMPONENT = re.compile(r"(cpu|memory|gpu\d+)_energy_joules")
FACILITY = "facility_overhead_estimate_joules"
_ALIASES = {
    **{"id": "job_id", "energy_node": "energy_joules", "energy_ram": "memory_energy_joules"},
    **{"elapsed": "runtime_seconds", "walltime": "requested_seconds", "numnodes": "nodes"},
    **{"numcpus": "processors", "memory": "peak_memory_bytes"},
}


def resolve_column(name: str, columns: Sequence[str]) -> str:
    """A name may leave off its unit, or be qhist's.

    >>> resolve_column("Energy-GPU0", ["gpu0_energy_joules"]), resolve_column("end", [END])
    ('gpu0_energy_joules', 'end_unix_seconds')
    """
    plain = name.strip("{} ").lower().replace("-", "_")
    plain = _ALIASES.get(plain, re.sub(r"^energy_(cpu|memory|gpu\d+)$", r"\1_energy", plain))
    for unit in ("", "_seconds", "_unix_seconds", "_joules", "_watts", "_bytes"):
        if plain + unit in columns:
            return plain + unit
    nearest = difflib.get_close_matches(plain, columns, 1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"they have {', '.join(columns)}"
    raise DataError(f"these jobs have no field {name!r}; {hint}")


def in_period(period: str, zone: str) -> pl.Expr:
    """Jobs that ended on a day or in a span of days. One not yet ended counts by its start."""
    day = r"(\d{4})-?(\d\d)-?(\d\d)"
    match = re.fullmatch(rf"{day}(?:\s*(?:-|\.\.|/|:)\s*{day})?", period.strip())
    try:
        numbers = [int(part) for part in match.groups() if part] if match else []
        first, last = (
            datetime(y, m, d, tzinfo=ZoneInfo(zone)) for y, m, d in (numbers[:3], numbers[-3:])
        )
        if last < first:
            raise ValueError
        span = first.timestamp(), (last + timedelta(days=1)).timestamp()
    except (ValueError, OverflowError):
        raise DataError(
            f"cannot read the period {period!r}; write 20240420 or 20240401-20240430"
        ) from None
    return pl.coalesce(END, START, SUBMIT).is_between(*span, closed="left")


def has_id(ids: Sequence[str]) -> pl.Expr:
    """A PBS job may be named without its server, and one of ours by its name."""
    job_id = pl.col("job_id")
    return pl.any_horizontal(
        each.is_in(ids) for each in (job_id, job_id.str.replace(r"\..*", ""), pl.col("name"))
    )


def totals(jobs: pl.DataFrame) -> Row:
    """Measured and estimated energy are never added together."""

    def total(amounts: pl.Series) -> float | None:
        return float(amounts.sum()) if amounts.count() else None

    measured, estimated = jobs.filter("energy_measured"), jobs.filter(~pl.col("energy_measured"))
    ended = jobs.filter(~pl.col("status").is_in(NOT_ENDED))
    parts = [name for name in jobs.columns if COMPONENT.fullmatch(name)]
    return {
        "jobs": len(jobs),
        "runtime_seconds": total(ended["runtime_seconds"]),
        "processor_hours": total(ended["runtime_seconds"] * ended["processors"] / 3600),
        "measured_energy_joules": total(measured["energy_joules"]),
        **{name: total(measured[name]) for name in parts},
        "estimated_energy_joules": total(estimated["energy_joules"]),
        **({FACILITY: total(jobs[FACILITY])} if FACILITY in jobs.columns else {}),
        "jobs_without_energy": jobs["energy_joules"].null_count(),
        "jobs_with_energy_of_shared_nodes": measured.filter("node_shared")["energy_joules"].count(),
    }
