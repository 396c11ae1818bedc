"""Running a command with the interposer in its ranks.

The variables that put the interposer into every rank, on whatever host and by any launcher.

The interposer keeps itself in LD_PRELOAD from there on; see interception/native/launchers.c.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from solvemeter.errors import InputError, Unavailable
from solvemeter.harness.assembly.saving import recording
from solvemeter.harness.counters import perf
from solvemeter.harness.interception import library
from solvemeter.harness.launch.signals import catching
from solvemeter.harness.nodes.measure import Measurement
from solvemeter.harness.records.configuration import MeasurementOptions, NodeChoice, TracedConfig
from solvemeter.harness.spool.events import EventsAsked
from solvemeter.harness.storage.output import Kept

# Open MPI 5 passes on only the variables that this one names.
_OPEN_MPI_5_NAMES = "PMIX_MCA_pmdl_ompi_include_envars"
# AddressSanitizer otherwise refuses to start after a preloaded library.
_SANITIZER, _ANY_ORDER = "ASAN_OPTIONS", "verify_asan_link_order=0"


def tracing_environment(folder: Path, encodings: Mapping[str, tuple[int, int]]) -> dict[str, str]:
    """Return the variables that make a command's processes load the interposer.

    `encodings` has the type and the config of each perf event that the ranks are to count.
    """
    if re.search("[ :,]", str(library.PATH)):
        raise InputError(
            f"cannot preload {library.PATH}: install solvemeter under a path without spaces, "
            "colons or commas"
        )
    passed_on = os.environ.get(_OPEN_MPI_5_NAMES, "OMPI_*,OPAL_*"), "OMPI_SOLVEMETER_*"
    return {
        library.FOLDER_VARIABLE: str(folder),
        library.EVENTS_VARIABLE: "".join(f"{k},{c},{name}," for name, (k, c) in encodings.items()),
        "LD_PRELOAD": _joined(":", os.environ.get("LD_PRELOAD"), str(library.PATH)),
        _SANITIZER: _joined(":", os.environ.get(_SANITIZER), _ANY_ORDER),
        _OPEN_MPI_5_NAMES: _joined(",", *passed_on, "LD_PRELOAD", _SANITIZER),
    }


def _joined(separator: str, *words: str | None) -> str:
    return separator.join(filter(None, words))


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
