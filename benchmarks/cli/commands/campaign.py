"""`solvemeter campaign`: the commands that plan, submit, follow and collect a sweep of jobs."""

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
from solvemeter.harness.storage.hdf5 import MIN_DATASET_BYTES

_LISTED_JOBS = 20
_file_argument = click.argument("file", type=options.PATH)


@click.group("campaign")
def command() -> None:
    """Plan, submit, follow and collect a sweep of jobs.

    A campaign is described by a TOML file, which each subcommand takes as FILE. Every combination
    of the file's dimensions is one job, unless the file excludes it. The usual order is plan,
    submit, status and collect.
    """


@command.command()
@_file_argument
@click.option(
    "--script",
    "shown",
    metavar="JOB",
    help="Print the batch script of the job with this number or name, instead of the list.",
)
@click.option(
    "--scripts", is_flag=True, help="Print the batch script of every job, instead of the list."
)
@click.option(
    "--model",
    type=options.PATH,
    help="Predict each job's runtime and energy with this model from train jobs, and propose a "
    "wall time. By default nothing is predicted.",
)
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
    """List a campaign's jobs without running them.

    FILE is the campaign's TOML file. The list has each job's name, size, ranks, spare ranks and
    nodes, and every setting that differs between jobs.
    """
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
    help="Also run again the jobs that ended with this status. Repeat the option for several "
    "statuses. By default, only jobs that were cancelled or vanished are run again.",
)
@click.option(
    "--no-wait",
    is_flag=True,
    help="Submit as many jobs as the queue's window allows, and return without waiting for them. "
    "Run the command again, for example from cron, to submit more.",
)
@options.json_option
def submit(file: Path, retry: tuple[str, ...], no_wait: bool, as_json: bool) -> int:
    """Run the jobs of a campaign that have not run yet.

    FILE is the campaign's TOML file. The jobs run one after another, and this command keeps the
    queue filled until all have ended. You can interrupt it, and run it again to resume. It exits
    with 1 if any job was unsuccessful.
    """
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
    """Show a campaign's progress and its unsuccessful jobs.

    FILE is the campaign's TOML file. The first 20 unsuccessful jobs are listed with their
    directories, which hold their logs. --json lists every job.
    """
    campaign = Campaign(file)
    with _refusals_as_errors():
        campaign.refresh(record=False)
    _print_status(campaign, as_json)


@command.command()
@_file_argument
def cancel(file: Path) -> None:
    """Cancel a campaign's queued and running jobs.

    FILE is the campaign's TOML file. This also stops a running `campaign submit`, on any host. The
    results of finished jobs are kept, and the next submit runs the cancelled jobs again.
    """
    with _refusals_as_errors():
        print(f"cancelled {printing.counted(Campaign(file).cancel(), 'job')}")


@command.command()
@_file_argument
@options.output_option(
    "The HDF5 dataset to write. The default is FILE's name with the suffix .h5, in the current "
    "directory."
)
@options.force_option
@options.json_option
def collect(file: Path, output: Path | None, force: bool, as_json: bool) -> None:
    """Gather a campaign's results into one dataset.

    FILE is the campaign's TOML file. The dataset has every job, including those that failed. The
    result of a job that was killed is recovered first.
    """
    from solvemeter.benchmarks.campaign.collect import collect as collect_dataset

    output = output or Path(f"{file.stem}.h5")
    campaign = Campaign(file)
    inputs = [file, *_state_paths(campaign)]
    with options.reserve_output(output, force, inputs, MIN_DATASET_BYTES).writing() as temporary:
        collect_dataset(campaign, temporary)
    print_file(output, as_json)


def _state_paths(campaign: Campaign) -> list[Path]:
    """Return the paths of a campaign's journal, its lock, and the directory of its jobs' files.

    The campaign's own directory is not among them, since it may also hold an earlier dataset.
    """
    return [campaign.settings.folder / name for name in ("journal.jsonl", "lock", "jobs")]


def _listed_keys(rows: list[dict[str, Any]]) -> list[str]:
    """Return the columns for a list of jobs: the basic ones, and every setting that varies."""
    always = ("name", "size", "ranks", "spare_ranks", "nodes")
    return [key for key in rows[0] if key in always or len({row[key] for row in rows}) > 1]


def _warn(campaign: Campaign) -> None:
    """Warn of jobs with more faults than tolerance, and of a CPU frequency Slurm may not set."""
    if unrecoverable := describe_unrecoverable(campaign.jobs):
        printing.note(unrecoverable)
    site, has_frequency = (
        campaign.settings.site,
        "cpu_frequency_mhz" in campaign.settings.dimensions,
    )
    if has_frequency and site.scheduler == "slurm" and site.launcher != "srun":
        printing.note(
            "Slurm sets a frequency only for srun; unless you may write to cpufreq, set "
            'launcher = "srun"'
        )


@contextmanager
def _refusals_as_errors() -> Iterator[None]:
    """Exit with a message and code 1 if the scheduler refuses a command within the block."""
    try:
        yield
    except Refused as refusal:
        sys.exit(printing.fail(f"{refusal}; nothing is lost, so try again"))


def _print_status(campaign: Campaign, as_json: bool) -> Counter[str]:
    """Print a campaign's progress, and return the number of jobs with each status."""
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
