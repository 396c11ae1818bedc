"""Which of Extrae's event types are hardware counters, and what each counter is called."""

import re
from collections.abc import Mapping

from solvemeter.analysis.bursts import RATIOS
from solvemeter.harness.storage.rows import counter_column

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
