"""`solvemeter recover`: writing the result of a job that was killed."""

from pathlib import Path

import click

from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_result
from solvemeter.harness.assembly.saving import recover
from solvemeter.harness.nodes.limits import restore_abandoned


@click.command("recover")
@click.argument("file", type=options.PATH)
@click.option(
    "--has-ended",
    is_flag=True,
    hidden=True,
    help="Skip the check that the job is no longer running.",
)
@options.force_option
@options.json_option
def command(file: Path, has_ended: bool, force: bool, as_json: bool) -> None:
    """Write the result file of a job that was killed.

    FILE is the output that a run, trace, measure, monitor or Session was to write. The result is
    built from the job's spool, the directory FILE.spool-*, which is then removed. FILE may also be
    the spool itself.

    A job that is still running is refused. This command also undoes any CPU frequency or power cap
    that a killed job of yours left on this node.
    """
    name, is_spool, _ = file.name.rpartition(".spool-")
    saved = recover(file.with_name(name) if is_spool and file.is_dir() else file, force, has_ended)
    restore_abandoned()
    print_result(saved, as_json)
    saved.require_in_place()
