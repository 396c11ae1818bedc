"""The phases of a traced process, from its calls of MPI_Pcontrol and from its Session."""

import json
from collections.abc import Iterator, Sequence

from solvemeter.harness.assembly.bursts import Mark

STARTUP, MAIN, SHUTDOWN = "startup", "main", "shutdown"
#: Stands for those past the limits.
FURTHER = "(further phases)"


def marks_of(facts: Sequence[tuple[str, str]]) -> Iterator[Mark]:
    """`facts` are the lines of a journal.

    >>> calls = "1 2 x", "2 1 io", "3 -1 io", "4 0 "
    >>> [mark.phase for mark in marks_of([("control", call) for call in calls])]
    ['phase 2', 'io', 'phase 2', 'main']
    """
    controls = [_control(text) for fact, text in facts if fact == "control"]
    # A call without a name has anything in its place, so a name counts only if -1 repeats it.
    opened, closed = ({name for _, each, name in controls if each == level} for level in (1, -1))
    names = (opened & closed) - {""}
    nested: list[str] = []
    for fact, text in facts:
        if fact == "control":
            time_ns, level, name = _control(text)
            if level == 1 and name in names:
                nested.append(name)
            elif level < 0:
                nested = nested[:-1]
            else:
                nested = [f"phase {level}"] if level else []
            yield Mark(time_ns, nested[-1] if nested else MAIN)
        elif fact == "phase":
            time, _, quoted = text.partition(" ")
            yield Mark(int(time), json.loads(quoted) or MAIN)
        elif fact == "unmarked":
            yield Mark(int(text), FURTHER)


def _control(text: str) -> tuple[int, int, str]:
    time_ns, level, name = text.split(" ", 2)
    return int(time_ns), int(level), name.strip() if name.isprintable() else ""
