"""Running a command with the interposer library preloaded into its MPI ranks.

Environment variables carry the library to every rank, on any host and through any launcher. If a
launcher or a script sets LD_PRELOAD itself, the library adds itself back; see
interception/native/launchers.c.
"""

import os
import re
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.assembly.saving import recording
from solvemeter.harness.counters import for_trace, perf
from solvemeter.harness.interception import library
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.signals import catching_signals
from solvemeter.harness.nodes.measure import Measurement
from solvemeter.harness.records.configuration import NodeChoice, TracedCommandConfig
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
    with (
        catching_signals() as signals,
        perf.warmed_up(),
        recording(output, force, config, ranks_parent=ranks_parent) as spool,
    ):
        environment = _tracing_environment(spool.ranks_folder, config)
        library.choose_counters_ahead(environment)
        return Measurement(spool, config, nodes).run(signals, keep_stdout_clear, environment)


def _tracing_environment(folder: Path, options: TracedCommandConfig) -> dict[str, str]:
    """Return the environment variables that make a command's processes load the interposer.

    The ranks record into `folder`. Each host chooses its own counters, since its CPU may differ
    from this one's. Raise `InputError` if the interposer's path has a space, colon or comma.
    """
    if re.search("[ :,]", str(library.PATH)):
        raise InputError(
            f"cannot preload {library.PATH}: install solvemeter under a path without spaces, "
            "colons or commas"
        )
    passed_on = os.environ.get(_OPEN_MPI_5_NAMES, "OMPI_*,OPAL_*"), "OMPI_SOLVEMETER_*"
    wanted = options.events, options.counter_source
    needs_pmu = all(event.upper().startswith("PAPI_") for event in options.events)
    has_choice = options.events and options.counter_source != "clocks"
    return {
        library.FOLDER_VARIABLE: str(folder),
        library.PYTHON_VARIABLE: processes.PYTHON[0] if has_choice else "",
        library.REQUEST_VARIABLE: for_trace.request_for(*wanted),
        library.NEEDS_PMU_VARIABLE: "yes" * needs_pmu,
        library.FALLBACK_VARIABLE: for_trace.fallback_choice(*wanted),
        library.SAMPLING_VARIABLE: str(options.code_sample_hertz),
        "LD_PRELOAD": _joined(":", os.environ.get("LD_PRELOAD"), str(library.PATH)),
        _SANITIZER: _joined(":", os.environ.get(_SANITIZER), _ANY_ORDER),
        _OPEN_MPI_5_NAMES: _joined(",", *passed_on, "LD_PRELOAD", _SANITIZER),
    }


def _joined(separator: str, *words: str | None) -> str:
    return separator.join(filter(None, words))
