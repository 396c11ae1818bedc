"""Paraver's event types, and the .pcf and .row files that name things.

Which of Extrae's event types are hardware counters, and what each counter is called.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from solvemeter.analysis.traces.bursts import RATIOS
from solvemeter.harness.records.result import counter_column
from solvemeter.text import numbered_lines

#: PAPI's presets in the order of their codes. Extrae's event type is 42000000 plus the code.
_PRESETS_BY_CODE = (
    "L1_DCM L1_ICM L2_DCM L2_ICM L3_DCM L3_ICM L1_TCM L2_TCM L3_TCM CA_SNP CA_SHR CA_CLN CA_INV "
    "CA_ITV L3_LDM L3_STM BRU_IDL FXU_IDL FPU_IDL LSU_IDL TLB_DM TLB_IM TLB_TL L1_LDM L1_STM "
    "L2_LDM L2_STM BTAC_M PRF_DM L3_DCH TLB_SD CSR_FAL CSR_SUC CSR_TOT MEM_SCY MEM_RCY MEM_WCY "
    "STL_ICY FUL_ICY STL_CCY FUL_CCY HW_INT BR_UCN BR_CN BR_TKN BR_NTK BR_MSP BR_PRC FMA_INS "
    "TOT_IIS TOT_INS INT_INS FP_INS LD_INS SR_INS BR_INS VEC_INS RES_STL FP_STAL TOT_CYC LST_INS "
    "SYC_INS L1_DCH L2_DCH L1_DCA L2_DCA L3_DCA L1_DCR L2_DCR L3_DCR L1_DCW L2_DCW L3_DCW L1_ICH "
    "L2_ICH L3_ICH L1_ICA L2_ICA L3_ICA L1_ICR L2_ICR L3_ICR L1_ICW L2_ICW L3_ICW L1_TCH L2_TCH "
    "L3_TCH L1_TCA L2_TCA L3_TCA L1_TCR L2_TCR L3_TCR L1_TCW L2_TCW L3_TCW FML_INS FAD_INS "
    "FDV_INS FSQ_INS FNV_INS FP_OPS SP_OPS DP_OPS VEC_SP VEC_DP REF_CYC"
)
PRESETS = {f"PAPI_{name}": 42000000 + code for code, name in enumerate(_PRESETS_BY_CODE.split())}
_PRESET_OF_TYPE = {event_type: name for name, event_type in PRESETS.items()}

# These types hold increments. The million above each range holds the same counters' running totals.
_PRESET_AND_OLD_NATIVE_TYPES = range(42000000, 43000000)
_NATIVE_TYPES = range(44000000, 45000000)  # Since Extrae 4.
_UNCORE_TYPES = range(46000005, 47000000)  # Since Extrae 4. The five below are malloc's statistics.
#: An event of either type says that another set of counters becomes active. The second is older.
SET_CHANGE_TYPES = (41999999, 42009999)

_BRACKETED_WORD = re.compile(r"[(\[]([^\s()\[\]]+)[)\]]")
_SYMBOL = re.compile(r"\w\S*[_:]\S+|[A-Z][A-Z0-9]{3,}|r[0-9a-f]+")
_OTHER_COLUMNS = ("start_seconds", "end_seconds", "node_concurrency", "stands_for", *RATIOS)


def is_counter(event_type: int) -> bool:
    """Return whether events of this type give a counter's increment since its last reading."""
    if event_type in _PRESET_AND_OLD_NATIVE_TYPES:
        return event_type not in SET_CHANGE_TYPES
    return event_type in _NATIVE_TYPES or event_type in _UNCORE_TYPES


class CounterNames:
    """Gives each counter of a trace a name of its own, from its label in the .pcf or its type."""

    def __init__(self, labels: Mapping[int, str]) -> None:
        self._names: dict[int, str] = {}
        self._columns_taken = set(_OTHER_COLUMNS)
        for event_type, label in sorted(labels.items()):
            self._add(event_type, label)

    def of(self, event_type: int) -> str:
        if event_type not in self._names:
            self._add(event_type, "")
        return self._names[event_type]

    def counts_on_a_core(self, event_type: int) -> bool:
        """Return False for the uncore's counters, and for PAPI's components, as in `rapl:::`."""
        return event_type not in _UNCORE_TYPES and ":::" not in self.of(event_type)

    def _add(self, event_type: int, label: str) -> None:
        name = _symbol_in(label) or _PRESET_OF_TYPE.get(event_type)
        if name is None:
            name = f"{label or 'extrae'}#{event_type}"
        while counter_column(name) in self._columns_taken:
            name = f"{name}#{event_type}"
        self._columns_taken.add(counter_column(name))
        self._names[event_type] = name


def _symbol_in(label: str) -> str | None:
    """Return the event's name, which Extrae has put before or after its description.

    >>> _symbol_in("Instr completed (PAPI_TOT_INS)"), _symbol_in("PM_CYC (Processor cycles)")
    ('PAPI_TOT_INS', 'PM_CYC')
    """
    first_word, _, rest = label.partition(" ")
    # A description may begin with a word such as DTLB, which is not followed by a bracket.
    stands_alone = rest.lstrip()[:1] in ("", "(", "[") or "_" in first_word or ":" in first_word
    candidates = [first_word] * stands_alone + _BRACKETED_WORD.findall(label)
    for word in filter(_SYMBOL.fullmatch, candidates):
        if word.upper() in PRESETS:
            return word.upper()
        if word == first_word or "_" in word or ":" in word:
            return word
    return None


RUNNING = 1
POINT_TO_POINT, COLLECTIVE, OTHER_MPI = 50000001, 50000002, 50000003
MPI_TYPES = range(50000001, 50000006)
#: Extrae's numbers for the commonest calls.
CALLS = {
    **{"MPI_Send": 1, "MPI_Recv": 2, "MPI_Isend": 3, "MPI_Irecv": 4, "MPI_Wait": 5},
    **{"MPI_Waitall": 6, "MPI_Bcast": 7, "MPI_Barrier": 8, "MPI_Reduce": 9, "MPI_Allreduce": 10},
    **{"MPI_Init": 31, "MPI_Finalize": 32, "MPI_Sendrecv": 41},
}
MOST_THREADS = 10**6
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_TYPE_LINE = re.compile(r"\S+\s+(\d{1,18})\s+(.+)")
_VALUE_LINE = re.compile(r"(\d{1,18})\s+(\S+)")


@dataclass
class Labels:
    """The names of a trace's counters, of its MPI calls by number, and of its nodes in order."""

    counters: CounterNames
    calls: dict[int, str]
    nodes: list[str]


def companion(trace: Path, suffix: str) -> Path:
    """Return the file beside a trace that has the trace's name with another suffix."""
    return trace.with_name(re.sub(r"(?i)\.prv$", "", _uncompressed_name(trace)) + suffix)


def trace_files(trace: Path) -> list[Path]:
    """Return the .prv, .pcf and .row that make up a trace of this name."""
    return [companion(trace, suffix) for suffix in (".prv", ".pcf", ".row")]


def is_label_file(path: Path, suffixes: tuple[str, ...] = (".pcf", ".row")) -> bool:
    return _uncompressed_name(path).lower().endswith(suffixes)


def label_files(trace: Path, suffix: str) -> list[Path]:
    """Return the names that a trace's .pcf or .row may have, plain or compressed."""
    if not trace.name:  # A folder such as "." is no trace.
        return []
    return [companion(trace, suffix + compression) for compression in ("", *_COMPRESSIONS)]


def read_labels(trace: Path, given_files: Sequence[Path] = ()) -> Labels:
    """Read the .pcf and .row among `given_files`, or else those beside the trace, if any."""

    def lines_of(suffix: str) -> Iterator[str]:
        paths = [path for path in given_files if is_label_file(path, (suffix,))]
        paths += [path for path in label_files(trace, suffix) if path.exists()]
        lines = numbered_lines(paths[0]) if paths else ()
        return filter(None, (line.strip() for _, line in lines))

    counters, calls = _read_pcf(lines_of(".pcf"))
    return Labels(CounterNames(counters), calls, [*islice(_nodes(lines_of(".row")), MOST_THREADS)])


def _read_pcf(lines: Iterable[str]) -> tuple[dict[int, str], dict[int, str]]:
    """Return the counters' labels by event type, and the MPI calls' names by number."""
    counters, calls = {}, {number: name for name, number in CALLS.items()}
    event_type, is_in_values = 0, False
    for line in lines:
        if line[0].isalpha():  # A keyword begins a section.
            is_in_values = line.upper().startswith("VALUES")
            event_type = event_type if is_in_values else 0
        elif is_in_values:
            if event_type in MPI_TYPES and (value := _VALUE_LINE.match(line)):
                calls[int(value[1])] = value[2]
        elif declared := _TYPE_LINE.match(line):
            event_type = int(declared[1])
            if is_counter(event_type):
                counters[event_type] = " ".join(declared[2].split())
    return counters, calls


def _nodes(row_lines: Iterable[str]) -> Iterator[str]:
    level = ""
    for line in row_lines:
        if line.upper().startswith("LEVEL "):
            level = line.split()[1].upper()
        elif level == "NODE":
            yield line


def _uncompressed_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in _COMPRESSIONS else path.name
