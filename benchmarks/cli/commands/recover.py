from pathlib import Path

import click

from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_result
from solvemeter.harness.assembly.saving import recover
from solvemeter.harness.nodes.limits import restore_abandoned


@click.command("recover")
@click.argument("file", type=options.PATH)
@click.option("--has-ended", is_flag=True, hidden=True, help="Do not ask whether the job lives.")
@options.force_option
@options.json_option
def command(file: Path, has_ended: bool, force: bool, as_json: bool) -> None:
    """Write the result that a killed run, trace, measure, monitor or Session was to write to FILE.

    It is made from the folder FILE.spool-*, which is then removed. FILE may also be that folder.
    """
    name, is_spool, _ = file.name.rpartition(".spool-")
    kept = recover(file.with_name(name) if is_spool and file.is_dir() else file, force, has_ended)
    restore_abandoned()
    print_result(kept, as_json)
    kept.require_in_place()
