"""`solvemeter trace`: recording the bursts, MPI calls and energy of any MPI program."""

from pathlib import Path

import click
from msgspec.structs import asdict

from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_result
from solvemeter.harness.records.configuration import (
    CodeSampling,
    MeasurementOptions,
    NodeChoice,
    TracedCommandConfig,
)
from solvemeter.harness.storage.output import require_not_input
from solvemeter.harness.tracing import trace_command


@click.command("trace", context_settings={"allow_interspersed_args": False})
@options.output_option("The HDF5 file to write.  [default: trace-DATE-TIME.h5]")
@options.flags_of(MeasurementOptions)
@options.flags_of(CodeSampling, argument="sampling")
@click.option(
    "--spool-dir",
    "spool",
    type=options.PATH,
    metavar="DIR",
    help="The directory in which the ranks write their bursts during the run. Every host must see "
    "it. The default is the directory of the output file.",
)
@options.command_options
def command(
    output: Path | None,
    settings: MeasurementOptions,
    sampling: CodeSampling,
    spool: Path | None,
    nodes: NodeChoice,
    force: bool,
    as_json: bool,
    words: tuple[str, ...],
) -> int:
    """Run an MPI program, and record its bursts, counters, MPI calls and energy.

    A burst is the computation between two MPI calls. The program needs no recompiling. COMMAND is
    the launcher, followed by the program and its arguments:

    \b
    solvemeter trace -o t.h5 -- mpiexec -n 4 ./app

    The exit code is that of COMMAND. The summary goes to standard error. With --json, the result
    goes to standard output, and COMMAND's own output goes to standard error.
    """
    output = output or options.fresh_name("trace")
    inputs = options.inputs_of_measurement(output, settings, [*words, *nodes.launcher])
    require_not_input(output, inputs)
    config = TracedCommandConfig(command=words, **asdict(settings), **asdict(sampling))
    exit_code, saved = trace_command(config, output, force, nodes, as_json, spool)
    print_result(saved, as_json, summary_to_stderr=True, with_bursts=True)
    saved.require_in_place()
    return exit_code
