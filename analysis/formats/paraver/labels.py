"""Extrae's event types, and the reading of a Paraver trace's label files.

The .pcf file names the hardware counters, MPI calls and callers, and the .row file the nodes.
"""

import re
from collections import defaultdict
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

# The event types in these ranges hold counter increments. The million types above each range hold
# the running totals of the same counters.
_PRESET_AND_OLD_NATIVE_TYPES = range(42000000, 43000000)
_NATIVE_TYPES = range(44000000, 45000000)  # Since Extrae 4.
_UNCORE_TYPES = range(46000005, 47000000)  # Since Extrae 4. The five before are malloc statistics.
#: An event of either type means that another set of counters becomes active. Older versions of
#: Extrae use the second.
SET_CHANGE_TYPES = (41999999, 42009999)

_BRACKETED_WORD = re.compile(r"[(\[]([^\s()\[\]]+)[)\]]")
_SYMBOL = re.compile(r"\w\S*[_:]\S+|[A-Z][A-Z0-9]{3,}|r[0-9a-f]+")
_RESERVED_COLUMNS = ("start_seconds", "end_seconds", "node_concurrency", "stands_for", *RATIOS)

#: The number of Paraver's state "Running", in which a thread computes.
RUNNING = 1
#: Extrae's event types for MPI calls. An event's value says which call begins, or is 0 at its end.
POINT_TO_POINT, COLLECTIVE, OTHER_MPI = 50000001, 50000002, 50000003
MPI_TYPES = range(50000001, 50000006)
#: Extrae's event values for the commonest MPI calls.
CALLS = {
    **{"MPI_Send": 1, "MPI_Recv": 2, "MPI_Isend": 3, "MPI_Irecv": 4, "MPI_Wait": 5},
    **{"MPI_Waitall": 6, "MPI_Bcast": 7, "MPI_Barrier": 8, "MPI_Reduce": 9, "MPI_Allreduce": 10},
    **{"MPI_Init": 31, "MPI_Finalize": 32, "MPI_Sendrecv": 41},
}
UNNAMED_CALL = "(unnamed MPI call)"
#: Extrae's event types at the beginning of a collective call, and their labels.
SENT_BYTES, RECEIVED_BYTES, IS_ROOT, COMMUNICATOR = range(50100001, 50100005)
COLLECTIVE_LABELS = {
    SENT_BYTES: "Send Size in MPI Global OP",
    RECEIVED_BYTES: "Recv Size in MPI Global OP",
    IS_ROOT: "Root in MPI Global OP",
    COMMUNICATOR: "Communicator in MPI Global OP",
}
#: Extrae's event types for the function and the line that call MPI, and for those of the parallel
#: region that a thread works in.
CALLER, CALLER_LINE, PARALLEL_FUNCTION, PARALLEL_LINE = 70000001, 80000001, 60000018, 60000118
#: The event types with which solvemeter's traces add what Extrae does not record of a transfer. A
#: trace whose .pcf declares them is solvemeter's.
OPERATION, FUNCTION, MESSAGE_COMMUNICATOR, FLAGS, COMPLETING_CALL, RECEIVING_CALL = range(
    92000101, 92000107
)
OWN_LABELS = {
    OPERATION: "Number of the collective operation",
    FUNCTION: "Blocking function of the collective operation",
    MESSAGE_COMMUNICATOR: "Communicator of the next message",
    FLAGS: "Flags of the transfer (1 synchronous, 2 packed)",
    COMPLETING_CALL: "Begin of the call that completes the send or the operation, plus 1 ns",
    RECEIVING_CALL: "Begin of the call that completes the receive, plus 1 ns",
}
#: The .pcf declares this event type if the exported run failed or has no parallel efficiency. Its
#: label ends in the run's status. No record has it.
INCOMPLETE, INCOMPLETE_LABEL = 92000107, "The record may be partial. The status of the run is "
#: An event of this type ends each burst that the exported run's efficiencies do not cover.
OUTSIDE_SPAN, OUTSIDE_SPAN_LABEL = 92000108, "The efficiencies leave out this burst and its call"
#: The .pcf declares this event type if the exported run's ranks had threads. No record has it.
THREADED, THREADED_LABEL = 92000109, "The ranks computed with several threads"
IS_SYNCHRONOUS, IS_PACKED = 1, 2
MAX_THREADS = 10**6
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_TYPE_LINE = re.compile(r"\S+\s+(\d{1,18})\s+(.+)")
_VALUE_LINE = re.compile(r"(\d{1,18})\s+(.+)")


def is_counter(event_type: int) -> bool:
    """Return whether an Extrae event type holds the increments of a hardware counter."""
    if event_type in _PRESET_AND_OLD_NATIVE_TYPES:
        return event_type not in SET_CHANGE_TYPES
    return event_type in _NATIVE_TYPES or event_type in _UNCORE_TYPES


class CounterNames:
    """Unique names for the hardware counters of a Paraver trace, by event type.

    A name comes from the counter's label in the .pcf, or else from its event type. A name that is
    already taken gets `#` and the event type appended.
    """

    def __init__(self, labels: Mapping[int, str]) -> None:
        self._names: dict[int, str] = {}
        self._columns_taken = set(_RESERVED_COLUMNS)
        for event_type, label in sorted(labels.items()):
            self._add(event_type, label)

    def name_of(self, event_type: int) -> str:
        if event_type not in self._names:
            self._add(event_type, "")
        return self._names[event_type]

    def has_name(self, name: str) -> bool:
        return name in self._names.values()

    def counts_on_a_core(self, event_type: int) -> bool:
        """Return whether a counter belongs to a CPU core, unlike uncore and `rapl:::` counters.

        Any name with `:::` is taken to be from one of PAPI's components, which count outside the
        core.
        """
        return event_type not in _UNCORE_TYPES and ":::" not in self.name_of(event_type)

    def _add(self, event_type: int, label: str) -> None:
        name = _event_name_in(label) or _PRESET_OF_TYPE.get(event_type)
        if name is None:
            name = f"{label or 'extrae'}#{event_type}"
        while counter_column(name) in self._columns_taken:
            name = f"{name}#{event_type}"
        self._columns_taken.add(counter_column(name))
        self._names[event_type] = name


@dataclass
class Labels:
    """The names of a Paraver trace's counters, its MPI calls by number, and its nodes in order.

    `types` has the label of every event type. `callers` and `caller_lines` have those of the values
    of the events for an MPI call's site.
    """

    types: dict[int, str]
    counters: CounterNames
    calls: dict[int, str]
    callers: dict[int, str]
    caller_lines: dict[int, str]
    nodes: list[str]


def read_labels(trace: Path, given_files: Sequence[Path] = ()) -> Labels:
    """Read the names of a Paraver trace's counters, MPI calls and nodes from its .pcf and .row.

    Files among `given_files` take precedence over those beside the trace. Both files are optional.
    """

    def lines_of(suffix: str) -> Iterator[str]:
        paths = [path for path in given_files if is_label_file(path, (suffix,))]
        paths += [path for path in label_files(trace, suffix) if path.exists()]
        lines = numbered_lines(paths[0]) if paths else ()
        return filter(None, (line.strip() for _, line in lines))

    types, values = _read_pcf(lines_of(".pcf"))
    counters = CounterNames({number: text for number, text in types.items() if is_counter(number)})
    # The common calls have their names even if the file does not list them.
    calls = {number: name for name, number in CALLS.items()}
    calls |= {n: text.split()[0] for each in MPI_TYPES for n, text in values[each].items()}
    nodes = [*islice(_node_names(lines_of(".row")), MAX_THREADS)]
    return Labels(types, counters, calls, values[CALLER], values[CALLER_LINE], nodes)


def companion_file(trace: Path, suffix: str) -> Path:
    """Return a Paraver trace's path with `suffix` in place of .prv and any compression suffix."""
    return trace.with_name(re.sub(r"(?i)\.prv$", "", _uncompressed_name(trace)) + suffix)


def trace_files(trace: Path) -> list[Path]:
    """Return the paths of the .prv, .pcf and .row files that make up the named Paraver trace.

    The paths have no compression suffix, even if `trace` has one, and need not exist.
    """
    return [companion_file(trace, suffix) for suffix in (".prv", ".pcf", ".row")]


def is_label_file(path: Path, suffixes: tuple[str, ...] = (".pcf", ".row")) -> bool:
    """Return whether a path names a Paraver .pcf or .row file, plain or compressed."""
    return _uncompressed_name(path).lower().endswith(suffixes)


def label_files(trace: Path, suffix: str) -> list[Path]:
    """Return the paths that a trace's .pcf or .row file may have, plain or compressed.

    `suffix` is ".pcf" or ".row". The paths need not exist.
    """
    if not trace.name:  # A directory such as "." is not a trace.
        return []
    return [companion_file(trace, suffix + compression) for compression in ("", *_COMPRESSIONS)]


def _read_pcf(lines: Iterable[str]) -> tuple[dict[int, str], dict[int, dict[int, str]]]:
    """Parse a .pcf file into the labels of its event types, and of the values of calls and callers.

    A list of values applies to all the event types of its section.
    """
    types: dict[int, str] = {}
    values: dict[int, dict[int, str]] = defaultdict(dict)
    section, is_in_values = set[int](), False
    for line in lines:
        if line[0].isalpha():  # A keyword begins a section.
            is_in_values = line.upper().startswith("VALUES")
            section = section & {*MPI_TYPES, CALLER, CALLER_LINE} if is_in_values else set()
        elif is_in_values:
            for event_type in section:
                if value := _VALUE_LINE.match(line):
                    values[event_type][int(value[1])] = value[2]
        elif declared := _TYPE_LINE.match(line):
            section.add(int(declared[1]))
            types[int(declared[1])] = " ".join(declared[2].split())
    return types, values


def _node_names(row_lines: Iterable[str]) -> Iterator[str]:
    """Yield the node names that the lines of a .row file list."""
    level = ""
    for line in row_lines:
        if line.upper().startswith("LEVEL "):
            level = line.split()[1].upper()
        elif level == "NODE":
            yield line


def _event_name_in(label: str) -> str | None:
    """Return the hardware event's name in a .pcf label, or None if the label has none.

    Depending on its version, Extrae puts the name before or after the description.

    >>> _event_name_in("Instr completed (PAPI_TOT_INS)")
    'PAPI_TOT_INS'
    >>> _event_name_in("PM_CYC (Processor cycles)")
    'PM_CYC'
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


def _uncompressed_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in _COMPRESSIONS else path.name
