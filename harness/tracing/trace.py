"""Running a command with the interposer in its ranks."""

from pathlib import Path

from solvemeter.errors import InputError, Unavailable
from solvemeter.harness.assembly.saving import recording
from solvemeter.harness.counters import perf
from solvemeter.harness.launch.signals import catching
from solvemeter.harness.nodes.measure import Measurement
from solvemeter.harness.spool.events import EventsAsked
from solvemeter.harness.storage.configuration import MeasurementOptions, NodeChoice, TracedConfig
from solvemeter.harness.storage.output import Kept
from solvemeter.harness.tracing.environment import tracing_environment


def trace_command(
    config: TracedConfig,
    output: Path,
    force: bool,
    nodes: NodeChoice,
    keep_stdout_clear: bool,
    ranks_parent: Path | None,
) -> tuple[int, Kept]:
    """Run a command as `measure_command` does, and record the MPI calls of its ranks too.

    The ranks write below `ranks_parent`, if that is given.
    """
    encodings, refused = _encode_events(config)
    with (
        catching() as signals,
        perf.kept_ready(),
        recording(output, force, config, ranks_parent=ranks_parent) as spool,
    ):
        spool.record(EventsAsked(list(encodings), refused))
        environment = tracing_environment(spool.ranks_folder, encodings)
        return Measurement(spool, config, nodes).run(signals, keep_stdout_clear, environment)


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
