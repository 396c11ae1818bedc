import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import polars as pl

from solvemeter.analysis.formats.schedulers.records import TIMES
from solvemeter.analysis.formats.tables import as_safe_csv
from solvemeter.analysis.formats.text.times import choose_zone, local_time
from solvemeter.analysis.jobs import history
from solvemeter.analysis.jobs.dataset import job_columns, read_jobs
from solvemeter.analysis.jobs.history import FACILITY
from solvemeter.benchmarks.cli import options, printing
from solvemeter.solvers.errors import InputError

_ALWAYS_READ = (
    *TIMES,
    "job_id",
    "name",
    "user",
    "status",
    "processors",
    "runtime_seconds",
    "energy_joules",
    "energy_measured",
    "node_shared",
)


@click.command("history")
@click.argument("files", type=options.PATH, nargs=-1, required=True)
@click.option("-j", "--job", "ids", type=options.names, metavar="ID,...")
@click.option("-p", "--period", metavar="DAY[-DAY]", help="Of the job's end, such as 20240420.")
@click.option("-u", "--user", "users", type=options.names, metavar="NAME,...")
@click.option("--status", "statuses", type=options.names, metavar="STATUS,...")
@click.option("-s", "--sort", metavar="FIELD", help="Largest first.  [default: by time]")
@click.option("-r", "--reverse", is_flag=True, help="Turn the order round.")
@click.option(
    "-n", "--limit", type=click.IntRange(0), help="List only the first jobs; totals cover all."
)
@click.option("-c", "--columns", type=options.names, metavar="FIELD,...")
@click.option("-l", "--long", "is_long", is_flag=True, help="Every field, one job at a time.")
@click.option("--totals", "with_totals", is_flag=True, help="Add up the chosen jobs.")
@click.option(
    "--overhead", type=click.FloatRange(1, 10), help="The facility's factor, such as 1.15."
)
@click.option("--timezone", metavar="NAME", help="[default: this machine's]")
@click.option("--format", "form", type=options.choice("table", "csv", "json"), default="table")
@options.json_option
def command(
    files: Sequence[Path], columns: Sequence[str] | None, form: str, as_json: bool, **flags: Any
) -> None:
    """Filter and sort the jobs of datasets and runs, with energy by component."""
    form, zone = "json" if as_json else form, choose_zone(flags["timezone"])
    present = list(dict.fromkeys(name for path in files for name in job_columns(path)))
    known = [*present, *_ALWAYS_READ]
    components = [name for name in present if history.COMPONENT.fullmatch(name)]
    if columns:
        shown = [history.resolve_column(name, known) for name in columns]
    elif flags["is_long"] or form != "table":
        shown = [
            name
            for name in dict.fromkeys(["job_id", *present, "energy_joules"])
            if name != "preceding_row"
        ]
    else:
        shown = [
            name for name in history.DEFAULT_COLUMNS if name in present or name == "energy_joules"
        ]
        shown += components
    sort = flags["sort"] and history.resolve_column(flags["sort"], known)
    jobs = read_jobs(
        files, list(dict.fromkeys([*_ALWAYS_READ, *components, *shown, sort or "job_id"]))
    )

    jobs = _chosen(jobs, zone, flags)
    order = pl.col(sort) if sort else pl.coalesce(TIMES[::-1])
    jobs = jobs.sort(
        order, descending=bool(sort) != flags["reverse"], nulls_last=True, maintain_order=True
    )
    if flags["overhead"]:
        jobs = jobs.with_columns(
            (pl.col("energy_joules") * (flags["overhead"] - 1)).alias(FACILITY)
        )
        shown.append(FACILITY)
    if any("energy" in name or "power" in name for name in shown):
        shown += ["energy_measured", "node_shared"]
    sums = history.totals(jobs) if flags["with_totals"] else None
    listed = jobs.slice(0, flags["limit"]).select(list(dict.fromkeys(shown)))

    if form == "json":
        printing.print_json(
            {"jobs": listed.to_dicts(), "totals": sums} if sums else listed.to_dicts()
        )
        return
    if form == "csv":
        as_safe_csv(listed).write_csv(sys.stdout)
    else:
        _print_for_people(listed, zone, flags["is_long"])
    if sums:
        print(file=sys.stderr if form == "csv" else sys.stdout)
        printing.print_facts(
            ((key, printing.cell(value)) for key, value in sums.items()), stderr=form == "csv"
        )


def _chosen(jobs: pl.DataFrame, zone: str, flags: dict[str, Any]) -> pl.DataFrame:
    if flags["ids"]:
        jobs = jobs.filter(history.has_id(flags["ids"]))
        if jobs.is_empty():
            raise InputError(f"there is no job {', '.join(flags['ids'])} in these files")
    if flags["period"]:
        jobs = jobs.filter(history.in_period(flags["period"], zone))
    if flags["users"]:
        jobs = jobs.filter(pl.col("user").is_in(flags["users"]))
    if flags["statuses"]:
        jobs = jobs.filter(pl.col("status").is_in([status.lower() for status in flags["statuses"]]))
    return jobs


def _print_for_people(jobs: pl.DataFrame, zone: str, is_long: bool) -> None:
    for name in set(TIMES) & set(jobs.columns):
        jobs = jobs.with_columns(local_time(pl.col(name), zone).dt.strftime("%Y-%m-%d %H:%M:%S"))
    jobs = jobs.rename(lambda name: name.removesuffix("_unix_seconds"))
    if "energy_measured" in jobs.columns:
        caveats = (
            pl.when(~pl.col("energy_measured")).then(pl.lit("estimate")),
            pl.when("node_shared").then(pl.lit("shared node")),
        )
        note = pl.concat_str(caveats, separator=", ", ignore_nulls=True).replace("", None)
        jobs = jobs.with_columns(energy_note=note).drop("energy_measured", "node_shared")
        jobs = jobs if jobs["energy_note"].count() else jobs.drop("energy_note")
    if not is_long:
        printing.print_plain_table(jobs.columns, jobs.rows())
        return
    for job in jobs.iter_rows(named=True):
        known = (
            (key, value)
            for key, value in job.items()
            if value is not None or key == "energy_joules"
        )
        print(
            *(f"{key:<{max(map(len, job))}}  {printing.cell(value)}" for key, value in known),
            "",
            sep="\n",
        )
