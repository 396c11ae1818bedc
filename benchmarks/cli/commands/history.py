import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import polars as pl

from solvemeter.analysis.formats.tables import as_safe_csv
from solvemeter.analysis.jobs import history
from solvemeter.analysis.jobs.zones import choose_zone
from solvemeter.benchmarks.cli import options, printing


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
    files: Sequence[Path],
    is_long: bool,
    with_totals: bool,
    timezone: str | None,
    form: str,
    as_json: bool,
    **query: Any,
) -> None:
    """Filter and sort the jobs of datasets and runs, with energy by component."""
    form, zone = "json" if as_json else form, choose_zone(timezone)
    every_column = is_long or form != "table"
    jobs, totals = history.list_jobs(files, history.Query(**query), zone, every_column)
    if form == "json":
        rows = jobs.to_dicts()
        printing.print_json({"jobs": rows, "totals": totals} if with_totals else rows)
        return
    if form == "csv":
        printing.print_csv(as_safe_csv(jobs).write_csv())
    else:
        _print_jobs(history.for_people(jobs, zone), is_long)
    if with_totals:
        print(file=sys.stderr if form == "csv" else sys.stdout)
        facts = ((key, printing.cell(value)) for key, value in totals.items())
        printing.print_facts(facts, stderr=form == "csv")


def _print_jobs(jobs: pl.DataFrame, is_long: bool) -> None:
    if not is_long:
        printing.print_plain_table(jobs.columns, jobs.rows())
        return
    width = max(map(len, jobs.columns))
    for job in jobs.iter_rows(named=True):
        known = [key for key, value in job.items() if value is not None or key == "energy_joules"]
        for key in known:
            print(f"{printing.cell(key):<{width}}  {printing.cell_of_column(key, job[key])}")
        print()
