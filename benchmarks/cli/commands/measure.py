"""`solvemeter measure`: measuring the time and energy of any command."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import click
from msgspec.structs import asdict

from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_result
from solvemeter.harness.nodes.measure import measure_command
from solvemeter.harness.records.configuration import (
    COUNTER_OPTIONS,
    CommandConfig,
    MeasurementOptions,
    NodeChoice,
)
from solvemeter.harness.storage.input_files import is_same_file
from solvemeter.harness.storage.output import require_not_input


@click.command("measure", context_settings={"allow_interspersed_args": False})
@options.output_option("The HDF5 file to write.  [default: measure-DATE-TIME.h5]")
@options.flags_of(MeasurementOptions, without=COUNTER_OPTIONS)
@options.command_options
def command(
    output: Path | None,
    settings: MeasurementOptions,
    nodes: NodeChoice,
    force: bool,
    as_json: bool,
    words: tuple[str, ...],
) -> int:
    """Run any command, and measure its time and the energy of its nodes.

    COMMAND is the program and its arguments, with its launcher if it has one:

    \b
    solvemeter measure -o job.h5 -- mpiexec -n 4 ./app

    The exit code is that of COMMAND. The summary goes to standard error. With --json, the result
    goes to standard output, and COMMAND's own output goes to standard error.
    """
    output = output or options.fresh_name("measure")
    inputs = options.inputs_of_measurement(
        output, settings, [*_inputs_among(words, output), *nodes.launcher]
    )
    require_not_input(output, inputs)
    config = CommandConfig(command=words, **asdict(settings))
    exit_code, saved = measure_command(config, output, force, nodes, as_json)
    print_result(saved, as_json, summary_to_stderr=True)
    saved.require_in_place()
    return exit_code


def _inputs_among(words: Sequence[str], output: Path) -> Iterator[str]:
    """Yield a command's arguments, except any `-o` or `--output` value that names `output`."""
    for earlier, word in pairwise(["", *words]):
        is_output = earlier in ("-o", "--output") or word.startswith("--output=")
        if not (is_output and is_same_file(Path(word.removeprefix("--output=")), output)):
            yield word
