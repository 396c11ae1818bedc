"""Running a command with the interposer in its ranks."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from solvemeter.errors import InputError, Unavailable
from solvemeter.harness.assembly.assembler import TracedRun
from solvemeter.harness.assembly.processes import read_processes
from solvemeter.harness.counters import perf
from solvemeter.harness.interception import trace_folder
from solvemeter.harness.nodes.measure import run_sampled
from solvemeter.harness.storage.configuration import MeasurementOptions, NodeChoice, TracedConfig
from solvemeter.harness.storage.output import Kept, Output, naming_failure
from solvemeter.harness.tracing.environment import tracing_environment


def trace_command(
    command: Sequence[str],
    output: Output,
    options: MeasurementOptions,
    nodes: NodeChoice,
    keep_stdout_clear: bool,
    spool: Path | None,
) -> tuple[int, Kept]:
    """Like `measure_command`. The bursts wait in `spool` meanwhile."""
    encodings, refused = _encode_events(options)
    parent = (spool or Path(output.name).parent).absolute()
    try:
        temporary = tempfile.TemporaryDirectory(".bursts", "solvemeter-", parent, True)
    except OSError as error:
        raise InputError(f"cannot write in {parent}: {error.strerror}") from None
    with temporary, perf.kept_ready():
        folder = Path(temporary.name)
        with naming_failure(parent):
            trace_folder.write_events(folder, encodings)
        run = run_sampled(command, options, nodes, keep_stdout_clear, tracing_environment(folder))
        config = TracedConfig(command=tuple(command), **asdict(options))
        traced = TracedRun(run, read_processes(folder), list(encodings), refused)
        return run.result.exit_code, output.keep(lambda path: traced.write(path, config))


def _encode_events(
    options: MeasurementOptions,
) -> tuple[dict[str, tuple[int, int]], dict[str, str]]:
    """The ranks try them for themselves, since this node's CPU need not be theirs."""
    if options.counter_source == "papi":
        raise InputError("a trace counts through perf, which takes PAPI's names; not through papi")
    if options.counter_source == "clocks":
        return {}, dict.fromkeys(options.events, "counters are turned off")
    encodings, refused = {}, {}
    for event in options.events:
        try:
            encodings[event] = perf.encode(event)
        except Unavailable as error:
            refused[event] = f"perf: {error}"
    return encodings, refused
