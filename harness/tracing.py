"""Running a command with the interposer library preloaded into its MPI ranks.

Environment variables carry the library to every rank, on any host and through any launcher. If a
launcher or a script sets LD_PRELOAD itself, the library adds itself back; see
interception/native/launchers.c.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from solvemeter.errors import InputError, Unavailable
from solvemeter.harness.assembly.saving import recording
from solvemeter.harness.counters import perf
from solvemeter.harness.interception import library
from solvemeter.harness.launch.signals import catching_signals
from solvemeter.harness.nodes.measure import Measurement
from solvemeter.harness.records.configuration import (
    MeasurementOptions,
    NodeChoice,
    TracedCommandConfig,
)
from solvemeter.harness.spool.events import EventsAsked
from solvemeter.harness.storage.output import SavedResult

# Open MPI 5 forwards to its ranks only the environment variables that this variable lists.
_OPEN_MPI_5_NAMES = "PMIX_MCA_pmdl_ompi_include_envars"
# Without this option, AddressSanitizer refuses to start after a preloaded library.
_SANITIZER, _ANY_ORDER = "ASAN_OPTIONS", "verify_asan_link_order=0"


def trace_command(
    config: TracedCommandConfig,
    output: Path,
    force: bool,
    nodes: NodeChoice,
    keep_stdout_clear: bool,
    ranks_parent: Path | None,
) -> tuple[int, SavedResult]:
    """Run and meter a command, record the MPI calls of its ranks, and save the run's file.

    Return the command's exit code and where the result was saved. `keep_stdout_clear` redirects the
    command's stdout to stderr. The ranks write their records below `ranks_parent` if it is given,
    and otherwise into the spool beside `output`.
    """
    encodings, refused = _encode_events(config)
    with (
        catching_signals() as signals,
        perf.warmed_up(),
        recording(output, force, config, ranks_parent=ranks_parent) as spool,
    ):
        spool.record(EventsAsked(list(encodings), refused))
        environment = _tracing_environment(spool.ranks_folder, encodings)
        return Measurement(spool, config, nodes).run(signals, keep_stdout_clear, environment)


def _encode_events(
    options: MeasurementOptions,
) -> tuple[dict[str, tuple[int, int]], dict[str, str]]:
    """Return the perf type and config of each requested counter, and why any was refused.

    No counter is opened here. Each rank does that itself, since its CPU may differ from this
    node's. Raise `InputError` if the options ask for PAPI as the source.
    """
    if options.counter_source == "papi":
        raise InputError(
            "trace counts only through perf, which accepts PAPI's event names; leave out "
            "--counter-source papi"
        )
    if options.counter_source == "clocks":
        return {}, dict.fromkeys(options.events, "counters are turned off")
    encodings, refused = {}, {}
    for event in options.events:
        try:
            encodings[event] = perf.encode(event)
        except Unavailable as error:
            refused[event] = f"perf: {error}"
    return encodings, refused


def _tracing_environment(folder: Path, encodings: Mapping[str, tuple[int, int]]) -> dict[str, str]:
    """Return the environment variables that make a command's processes load the interposer.

    The ranks record into `folder`. `encodings` has the perf type and config of each event that they
    are to count. Raise `InputError` if the interposer's path has a space, colon or comma.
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
