"""`solvemeter history`: listing the jobs of datasets and runs."""

import os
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
from solvemeter.errors import InputError
from solvemeter.harness.accounting.directory import DIRECTORY_VARIABLE

_TOTAL_LABELS = {
    "jobs": "Jobs",
    "runtime_seconds": "Runtime (s)",
    "processor_hours": "Processor-hours",
    "measured_energy_joules": "Measured energy (J)",
    "estimated_energy_joules": "Estimated energy (J)",
    "facility_overhead_estimate_joules": "Estimated facility overhead (J)",
    "jobs_without_energy": "Jobs without energy",
    "jobs_with_partial_energy": "Jobs with partial energy",
    "jobs_with_energy_of_components_only": "Jobs metered by component only",
    "jobs_with_energy_of_shared_nodes": "Jobs with a shared node's whole energy",
    "jobs_with_energy_shares": "Jobs with a share of a node's energy",
}


@click.command("history")
@click.argument("files", type=options.PATH, nargs=-1)
@click.option(
    "-j",
    "--job",
    "ids",
    type=options.name_list,
    metavar="ID,...",
    help="List only the jobs with these ids or names. By default, all jobs are listed.",
)
@click.option(
    "--last",
    is_flag=True,
    help="List only your job that ended last. With --user, list the last job of those users.",
)
@click.option(
    "-p",
    "--period",
    metavar="DAY[-DAY]",
    help="List only the jobs that ended on this day or in this range of days, such as 20240420 or "
    "20240401-20240430. A job that has not ended counts by its start. By default, any date "
    "matches.",
)
@click.option(
    "-u",
    "--user",
    "users",
    type=options.name_list,
    metavar="NAME,...",
    help="List only the jobs of these users. By default, any user matches.",
)
@click.option(
    "--status",
    "statuses",
    type=options.name_list,
    metavar="STATUS,...",
    help="List only the jobs with these statuses, such as completed or timeout. By default, any "
    "status matches.",
)
@click.option(
    "-s",
    "--sort",
    metavar="FIELD",
    help="Sort by this column of the job table, with the largest first. By default, jobs are "
    "sorted by time, with the earliest first.",
)
@click.option("-r", "--reverse", is_flag=True, help="Reverse the order of the jobs.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0),
    metavar="COUNT",
    help="List only this many jobs. The totals still cover all that match. By default there is no "
    "limit.",
)
@click.option(
    "-c",
    "--columns",
    type=options.name_list,
    metavar="FIELD,...",
    help="Show these columns of the job table. A name's unit may be left off, as in runtime or "
    "energy. By default, a table shows the main columns, and CSV and JSON have all of them.",
)
@click.option(
    "-l",
    "--long",
    "is_long",
    is_flag=True,
    help="Show every field of each job, with one field per line.",
)
@click.option(
    "--totals",
    "with_totals",
    is_flag=True,
    help="Add up the runtime, processor-hours and energy of the jobs that match. Measured and "
    "estimated energy are added separately.",
)
@click.option(
    "--overhead",
    type=click.FloatRange(1, 10),
    metavar="FACTOR",
    help="The facility's total energy divided by that of its nodes, such as 1.15. The overhead is "
    "shown as an estimate in a column of its own. By default it is not shown.",
)
@click.option(
    "--timezone",
    metavar="NAME",
    help="The time zone for --period and for the times shown, such as Europe/Rome. The default is "
    "this machine's zone.",
)
@click.option(
    "--format",
    "form",
    type=options.choice("table", "csv", "json"),
    default="table",
    show_default=True,
    help="The format of the output.",
)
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
    """List, filter and sort jobs, with their energy by component.

    FILES are datasets or runs, such as imported scheduler logs and collected campaigns. They may
    also be accounting directories. Their jobs are listed together. Without FILES, the accounting
    directory that SOLVEMETER_ACCOUNTING names is read.
    """
    if not files and not os.environ.get(DIRECTORY_VARIABLE):
        raise InputError(f"name the files to list, or set {DIRECTORY_VARIABLE} to a directory")
    files = files or [Path(os.environ[DIRECTORY_VARIABLE])]
    form, zone = "json" if as_json else form, choose_zone(timezone)
    every_column = is_long or form != "table"
    jobs, totals = history.list_jobs(files, history.Query(**query), zone, every_column)
    if form == "json":
        rows = jobs.to_dicts()
        printing.print_json({"jobs": rows, "totals": totals} if with_totals else rows)
        return
    if form == "csv":
        printing.print_csv(as_safe_csv(jobs).write_csv())
    elif not totals["jobs"]:
        printing.note("there is no job to list")
    else:
        _print_jobs(history.for_display(jobs, zone), is_long)
    if with_totals:
        print(file=sys.stderr if form == "csv" else sys.stdout)
        facts = ((_total_label(key), printing.cell(value)) for key, value in totals.items())
        printing.print_facts(facts, stderr=form == "csv")


def _total_label(key: str) -> str:
    """Return the label that the text output gives to one of the keys of the totals."""
    if key in _TOTAL_LABELS:
        return _TOTAL_LABELS[key]
    component, is_energy, _ = key.partition("_energy_joules")
    return f"Measured {component} energy (J)" if is_energy else key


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
