"""Paraver's event types, and the .pcf and .row files that name things."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from solvemeter.text import numbered_lines

RUNNING = 1
POINT_TO_POINT, COLLECTIVE, OTHER_MPI = 50000001, 50000002, 50000003
MPI_TYPES = range(50000001, 50000006)
PRESETS = {
    "PAPI_L1_DCM": 42000000,
    "PAPI_L1_TCM": 42000006,
    "PAPI_L3_TCM": 42000008,
    "PAPI_TOT_INS": 42000050,
    "PAPI_LD_INS": 42000053,
    "PAPI_SR_INS": 42000054,
    "PAPI_BR_INS": 42000055,
    "PAPI_TOT_CYC": 42000059,
}
#: Extrae's numbers for the commonest calls.
CALLS = {
    **{"MPI_Send": 1, "MPI_Recv": 2, "MPI_Isend": 3, "MPI_Irecv": 4, "MPI_Wait": 5},
    **{"MPI_Waitall": 6, "MPI_Bcast": 7, "MPI_Barrier": 8, "MPI_Reduce": 9, "MPI_Allreduce": 10},
    **{"MPI_Init": 31, "MPI_Finalize": 32, "MPI_Sendrecv": 41},
}
_INCREMENT_TYPES = range(42000000, 43000000)  # The next million hold absolute readings.


@dataclass
class Labels:
    counters: dict[int, str] = field(default_factory=lambda: {n: e for e, n in PRESETS.items()})
    calls: dict[int, str] = field(default_factory=lambda: {n: name for name, n in CALLS.items()})
    nodes: list[str] = field(default_factory=list)


def companion(trace: Path, suffix: str) -> Path:
    return trace.with_name(
        re.sub(r"(?i)(\.prv)?(\.gz|\.bz2|\.xz|\.zst)?$", "", trace.name) + suffix
    )


def trace_files(trace: Path) -> list[Path]:
    return [companion(trace, suffix) for suffix in (".prv", ".pcf", ".row")]


def read_labels(trace: Path) -> Labels:
    """Without the .pcf, only the standard events are known."""
    labels, event_type, is_value = Labels(), 0, False
    for line in _lines(companion(trace, ".pcf")):
        words = line.split(None, 2)
        if line[:1].isalpha():
            is_value = line.upper().startswith("VALUES")
            event_type = event_type if line[0] in "Vv" else -1
        elif is_value and event_type in MPI_TYPES and words[1:] and words[0].isdecimal():
            labels.calls[int(words[0])] = words[1]
        elif not is_value and words[2:] and words[1].isdecimal():
            event_type, name = int(words[1]), words[2].split()[0].strip("()")
            if event_type in _INCREMENT_TYPES:
                labels.counters[event_type] = name.upper() if name.upper() in PRESETS else name

    level = ""
    for line in _lines(companion(trace, ".row")):
        if line.upper().startswith("LEVEL "):
            level = line.split()[1].upper()
        elif level == "NODE":
            labels.nodes.append(line)
    return labels


def _lines(path: Path) -> list[str]:
    lines = numbered_lines(path) if path.exists() else ()
    return [line.strip() for _, line in lines if line.strip()]
