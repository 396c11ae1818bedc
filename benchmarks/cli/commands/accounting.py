"""`solvemeter accounting`: the commands that record the energy of every job of a cluster."""

import os
from dataclasses import asdict
from pathlib import Path

import click
import msgspec

from solvemeter.benchmarks.cli import options, printing
from solvemeter.errors import JOB_FAILED, SUCCESS, InputError
from solvemeter.harness.accounting import hooks, service
from solvemeter.harness.accounting.directory import require_protected
from solvemeter.harness.accounting.schedulers import VARIABLES
from solvemeter.harness.records.configuration import COUNTER_OPTIONS, MeasurementOptions

_directory_argument = click.argument("directory", type=options.PATH)
_state_option = click.option(
    "--state-directory",
    "state",
    type=options.PATH,
    default=hooks.STATE_DIRECTORY,
    show_default=True,
    help="The directory on each node, on a local disk or in memory, through which the hook and the "
    "node's service talk.",
)
_NOT_OFFERED = [*COUNTER_OPTIONS, "idle_seconds", "watts_per_core", "sample_seconds"]


@click.group("accounting")
def command() -> None:
    """Record the energy of every job of a cluster.

    Install the hook in the scheduler, and run collect every minute. The records are kept in an
    accounting directory on a shared file system, whose jobs solvemeter history lists.
    """


@command.command()
@click.argument("scheduler", type=options.choice(*VARIABLES))
@_directory_argument
@_state_option
@click.option(
    "--sample-interval",
    "sample_seconds",
    type=click.FloatRange(0.01, 10),
    default=1.0,
    show_default=True,
    metavar="SECONDS",
    help="The time between readings of the meters and of the jobs' CPU time.",
)
@options.flags_of(MeasurementOptions, without=_NOT_OFFERED)
def hook(
    scheduler: str,
    directory: Path,
    state: Path,
    sample_seconds: float,
    settings: MeasurementOptions,
) -> None:
    """Print the hook for Slurm, PBS or LSF, with this site's paths filled in.

    The hook's first lines say how to install it. It records into DIRECTORY, which must exist, and
    which only its owner may be able to write. It runs this installation of solvemeter as root.
    """
    require_protected(directory := directory.resolve())
    settings = msgspec.structs.replace(settings, sample_seconds=sample_seconds)
    chosen = service.ServiceSettings(scheduler, str(directory), settings)
    print(hooks.hook_text(chosen, state.absolute()), end="")


@command.command()
@_directory_argument
@click.option(
    "--no-comments", is_flag=True, help="Do not write the jobs' energy into Slurm's comments."
)
@options.json_option
def collect(directory: Path, no_comments: bool, as_json: bool) -> int:
    """Archive the nodes' latest records, and put each Slurm job's energy into its comments.

    Run this every minute on one host, as root or as the owner of DIRECTORY. It prints nothing
    unless something goes wrong. If Slurm cannot be updated, the exit code is 1, and later calls try
    again for a day.
    """
    from solvemeter.benchmarks import collector  # A node's service needs no analysis libraries.

    os.umask(0o022)
    outcome = collector.collect(directory.resolve(), with_comments=not no_comments)
    if as_json:
        printing.print_json(asdict(outcome))
    for problem in outcome.problems:
        printing.note(f"the jobs are archived, but Slurm is not updated: {problem}")
    return JOB_FAILED if outcome.problems else SUCCESS


@command.command()
@_directory_argument
@options.json_option
def nodes(directory: Path, as_json: bool) -> None:
    """Print each node's energy, with the part that its jobs got and the idle rest.

    The totals cover all the time for which the node was sampled.
    """
    from solvemeter.analysis.jobs.accounting import AccountingDirectory

    if not directory.is_dir():
        raise InputError(f"there is no directory {directory}")
    table = AccountingDirectory(directory).read_nodes()
    if as_json:
        printing.print_json(table.to_dicts())
    else:
        printing.print_plain_table(table.columns, table.rows())


@command.command()
@_state_option
def stop(state: Path) -> None:
    """Stop this node's accounting service, after it has published what it has measured.

    The next hook starts it again, so use this after an upgrade or a change of the hook. The energy
    of any job that is running becomes partial.
    """
    if not service.stop_service(state):
        printing.note("no accounting service is running on this node")


@command.command(hidden=True)
@click.argument("settings")
@click.argument("state", type=options.PATH)
@click.argument("node")
def serve(settings: str, state: Path, node: str) -> None:
    """Run this node's accounting service. The hook starts this internal command."""
    service.serve(msgspec.json.decode(settings, type=service.ServiceSettings), state, node)
