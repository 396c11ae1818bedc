import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from solvemeter.benchmarks.campaign.attempt import RETRIABLE
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.schedulers.base import Refused
from solvemeter.benchmarks.campaign.submitter import Submitter
from solvemeter.benchmarks.campaign.sweep import describe_unrecoverable
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.options import stand_in_option
from solvemeter.benchmarks.cli.summary import print_file
from solvemeter.errors import JOB_FAILED, SUCCESS, InputError
from solvemeter.harness.records.result import NOT_ENDED, SUCCEEDED
from solvemeter.harness.storage.hdf5 import LEAST_DATASET_BYTES

_LISTED_JOBS = 20
_file_argument = click.argument("file", type=options.PATH)


@click.group("campaign")
def command() -> None:
    """Plan, submit, follow and collect the sweep of a TOML file."""


@command.command()
@_file_argument
@click.option(
    "--script", "shown", metavar="JOB", help="Print the script of a job, by number or name."
)
@click.option("--scripts", is_flag=True, help="Print every job's script.")
@click.option("--model", type=options.PATH, help="Predict their costs, and propose wall times.")
@stand_in_option
@options.json_option
def plan(
    file: Path,
    shown: str | None,
    scripts: bool,
    model: Path | None,
    stand_in: str | None,
    as_json: bool,
) -> None:
    """List the jobs, with their spare ranks and nodes."""
    if model and (scripts or shown):
        raise InputError("--model does not change a script; give it without --script or --scripts")
    if stand_in is not None and not model:
        raise InputError("--stand-in names the source of a model; give it with --model")
    campaign = Campaign(file)
    _warn(campaign)
    jobs = [job for n, job in enumerate(campaign.jobs, 1) if shown in (None, str(n), job.name)]
    if not jobs:
        raise InputError(f"there is no job {shown}; they are numbered 1 to {len(campaign.jobs)}")
    rows = [job.specification for job in jobs]
    for job, row in zip(jobs, rows, strict=True) if scripts or shown else ():
        row["script"] = campaign.script(job)
    if model:
        from solvemeter.benchmarks.cli.prediction_text import print_plan

        print_plan(campaign, model, stand_in, _listed_keys(rows), as_json)
    elif as_json:
        printing.print_json(rows)
    elif scripts or shown:
        print(*(row["script"] for row in rows), sep="\n", end="")
    else:
        keys = _listed_keys(rows)
        printing.print_plain_table(
            ["job", *keys], [[n, *(row[key] for key in keys)] for n, row in enumerate(rows, 1)]
        )
        print(printing.counted(len(rows), "job"))


@command.command()
@_file_argument
@click.option(
    "--retry",
    type=options.choice(*RETRIABLE, "all"),
    multiple=True,
    help="Also run these again. Repeatable.",
)
@click.option("--no-wait", is_flag=True, help="Fill the window of queued jobs, and return.")
@options.json_option
def submit(file: Path, retry: tuple[str, ...], no_wait: bool, as_json: bool) -> int:
    """Run every job that has not had its turn. Give it again to resume."""
    campaign = Campaign(file)
    _warn(campaign)
    with _refusals_as_errors(), printing.progress_bar() as bar:
        task = bar.add_task(campaign.settings.name, total=len(campaign.jobs))

        def progress() -> None:
            ended = sum(campaign.status_of(job) not in NOT_ENDED for job in campaign.jobs)
            bar.update(task, completed=ended, refresh=True)

        retried = RETRIABLE if "all" in retry else retry
        Submitter(campaign, progress, printing.note).run(retried, not no_wait)
    statuses = _print_status(campaign, as_json)
    return SUCCESS if set(statuses) <= {*SUCCEEDED, *(NOT_ENDED if no_wait else ())} else JOB_FAILED


@command.command()
@_file_argument
@options.json_option
def status(file: Path, as_json: bool) -> None:
    """Say how far the campaign is, and which jobs went wrong."""
    campaign = Campaign(file)
    with _refusals_as_errors():
        campaign.refresh(record=False)
    _print_status(campaign, as_json)


@command.command()
@_file_argument
def cancel(file: Path) -> None:
    """Stop the submitter, and take the jobs out of the queue. Results stay."""
    with _refusals_as_errors():
        print(f"cancelled {printing.counted(Campaign(file).cancel(), 'job')}")


@command.command()
@_file_argument
@options.output_option("The dataset to write.  [default: the file's name, with .h5]")
@options.force_option
@options.json_option
def collect(file: Path, output: Path | None, force: bool, as_json: bool) -> None:
    """Write one dataset of every job, failures included."""
    from solvemeter.benchmarks.campaign.collect import collect as collect_dataset

    output = output or Path(f"{file.stem}.h5")
    campaign = Campaign(file)
    inputs = [file, *_state_of(campaign)]
    with options.claim(output, force, inputs, LEAST_DATASET_BYTES).writing() as draft:
        collect_dataset(campaign, draft)
    print_file(output, as_json)


def _state_of(campaign: Campaign) -> list[Path]:
    """Return a campaign's journal, and the folder that holds its jobs' files.

    The campaign's own folder is not among them, since it may also hold an earlier dataset.
    """
    return [campaign.settings.folder / name for name in ("journal.jsonl", "lock", "jobs")]


def _listed_keys(rows: list[dict[str, Any]]) -> list[str]:
    always = ("name", "size", "ranks", "spare_ranks", "nodes")
    return [key for key in rows[0] if key in always or len({row[key] for row in rows}) > 1]


def _warn(campaign: Campaign) -> None:
    if unrecoverable := describe_unrecoverable(campaign.jobs):
        printing.note(unrecoverable)
    site, has_frequency = (
        campaign.settings.site,
        "cpu_frequency_mhz" in campaign.settings.dimensions,
    )
    if has_frequency and site.scheduler == "slurm" and site.launcher != "srun":
        printing.note(
            "Slurm sets a frequency only for srun; unless you may write to cpufreq, give "
            'launcher = "srun"'
        )


@contextmanager
def _refusals_as_errors() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        sys.exit(printing.fail(f"{refusal}; nothing is lost, so try again"))


def _print_status(campaign: Campaign, as_json: bool) -> Counter[str]:
    rows = []
    for job in campaign.jobs:
        attempt = campaign.journal.attempts.get(job.name)
        place = {"job_id": attempt and attempt.scheduler_id, "folder": attempt and attempt.folder}
        rows.append({"name": job.name, "status": campaign.status_of(job), **place})
    statuses = Counter(str(row["status"]) for row in rows)
    ended = len(rows) - sum(statuses[status] for status in NOT_ENDED)
    if as_json:
        progress = {"total": len(rows), "ended": ended, "statuses": statuses}
        printing.print_json(progress | {"jobs": rows})
        return statuses
    unsuccessful = [row for row in rows if row["status"] not in (*SUCCEEDED, *NOT_ENDED)]
    facts = [
        ("Campaign", campaign.settings.name),
        ("Progress", f"{ended:,} of {len(rows):,} jobs ended ({ended * 100 // len(rows)}%)"),
        ("Jobs", ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())),
        *((str(row["status"]), str(row["folder"])) for row in unsuccessful[:_LISTED_JOBS]),
    ]
    if unsuccessful[_LISTED_JOBS:]:
        facts.append(("", "--json lists the rest"))
    printing.print_facts(facts)
    return statuses
