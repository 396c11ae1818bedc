from pathlib import Path

import click
from msgspec.structs import asdict

from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_result
from solvemeter.harness.records.configuration import MeasurementOptions, NodeChoice, TracedConfig
from solvemeter.harness.storage.output import require_not_input
from solvemeter.harness.tracing import trace_command


@click.command("trace", context_settings={"allow_interspersed_args": False})
@options.output_option("The HDF5 file to write.  [default: named by the time]")
@options.flags_of(MeasurementOptions)
@click.option(
    "--spool-dir",
    "spool",
    type=options.PATH,
    metavar="DIR",
    help="For the bursts during the run; every host must share it.  [default: the output's]",
)
@options.command_options
def command(
    output: Path | None,
    settings: MeasurementOptions,
    spool: Path | None,
    nodes: NodeChoice,
    force: bool,
    as_json: bool,
    words: tuple[str, ...],
) -> int:
    """Record the bursts, counters, MPI calls and energy of an MPI program, and exit with its code.

    Put the launcher after the --, as in: solvemeter trace -o t.h5 -- mpiexec -n 4 ./app

    The summary goes to standard error. With --json, the command's output goes there instead.
    """
    output = output or options.fresh_name("trace")
    inputs = options.inputs_of_measurement(output, settings, [*words, *nodes.launcher])
    require_not_input(output, inputs)
    config = TracedConfig(command=words, **asdict(settings))
    exit_code, kept = trace_command(config, output, force, nodes, as_json, spool)
    print_result(kept, as_json, summary_to_stderr=True, with_bursts=True)
    kept.require_in_place()
    return exit_code
