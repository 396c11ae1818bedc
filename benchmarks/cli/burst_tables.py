"""Where a run's ranks spent their time: in which parts of its steps, and in which MPI functions."""

from collections.abc import Mapping, Sequence

from solvemeter.analysis.burst_totals import CallTotal, PartTotal
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.cli.printing import MISSING, number

# Below this share of a part's time, a counter's sum is marked as partial.
_WHOLE = 0.995


def print_parts(parts: Sequence[PartTotal], stderr: bool) -> None:
    def counted(part: PartTotal, event: str) -> str:
        total, share = part.counters[event], part.counted_shares[event]
        return MISSING if total is None else f"{'*' * (share < _WHOLE)}{total:.3g}"

    events = list(parts[0].counters)
    times = {"Computing (s)": "seconds", "CPU (s)": "cpu_seconds", "In MPI (s)": "mpi_seconds"}
    rows = [[title, *(getattr(part, key) for part in parts)] for title, key in times.items()]
    rows += [[event, *(counted(part, event) for part in parts)] for event in events]
    is_partial = any(0 < share < _WHOLE for p in parts for share in p.counted_shares.values())
    footnote = "* counted in only some of the bursts" if is_partial else ""
    headings = ["All ranks", *(part.part for part in parts)]
    printing.print_section(headings, rows, footnote, stderr)


def print_calls(calls: Mapping[str, CallTotal], stderr: bool) -> None:
    def row(name: str, total: CallTotal) -> list[str]:
        size = MISSING if total.bytes is None else f"{total.bytes:,}"
        mark = "*" if _is_partial(total) else ""
        return [name + mark, f"{total.calls:,}", number(total.seconds), size]

    is_partial = any(map(_is_partial, calls.values()))
    footnote = "* the time or bytes of some calls are unknown, and left out" if is_partial else ""
    rows = [row(*item) for item in calls.items()]
    printing.print_section(["All ranks", "Calls", "Seconds", "Bytes"], rows, footnote, stderr)


def _is_partial(total: CallTotal) -> bool:
    return total.unmeasured_calls > 0 and total.seconds is not None
