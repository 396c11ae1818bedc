"""Which ranks are to be lost, and when. No MPI."""

import math
import random
import re
from dataclasses import dataclass

from solvemeter.errors import HarnessError

MOST_FAULTS = 10_000

_FAULT = re.compile(r"(\d+(?:,\d+)*)@(?:(step|checkpoint|catch-up):(\d+)|([\d.e+-]+)(%?))")


@dataclass(frozen=True)
class Fault:
    """`ranks` are lost together at a "fraction" of the steps, a "step", a "checkpoint"
    or a "catch-up"."""

    ranks: tuple[int, ...]
    unit: str
    when: float

    def step(self, steps: int) -> int | None:
        """How many steps are done when it strikes; None in a checkpoint or a catch-up."""
        if self.unit in ("checkpoint", "catch-up"):
            return None
        return math.floor(self.when * steps + 1e-9) if self.unit == "fraction" else int(self.when)


def parse_fault(text: str) -> Fault:
    """
    >>> parse_fault("3,0@0.5")
    Fault(ranks=(0, 3), unit='fraction', when=0.5)
    """
    match = _FAULT.fullmatch("".join(text.lower().split()))
    try:
        if not match:
            raise ValueError
        ranks, unit, count, fraction, percent = match.groups()
        when = int(count) if unit else float(fraction) / (100 if percent else 1)
    except ValueError:
        remedy = "write RANKS@WHEN, such as 0,3@0.5 or 1@step:12 or 2@checkpoint:1"
        raise HarnessError(f"cannot read the fault {text!r}; {remedy}") from None
    if not unit and not 0 <= when <= 1:
        remedy = "for a step, write @step:N"
        raise HarnessError(f"the fault {text!r} is not at a fraction from 0 to 1; {remedy}")
    return Fault(tuple(sorted(set(map(int, ranks.split(","))))), unit or "fraction", when)


def schedule_faults(
    texts: tuple[str, ...], random_count: int, seed: int, ranks: int
) -> list[Fault]:
    """Faults given for the same moment strike together. Each random one takes a single rank."""
    if not 0 <= random_count <= MOST_FAULTS - len(texts):
        raise HarnessError(f"a run can have from 0 to {MOST_FAULTS:,} faults")
    together: dict[tuple[str, float], set[int]] = {}
    for text in texts:
        fault = parse_fault(text)
        if fault.ranks[-1] >= ranks:
            named = f"the fault {text!r} names rank {fault.ranks[-1]}"
            raise HarnessError(f"{named}, but the ranks are 0 to {ranks - 1}")
        together.setdefault((fault.unit, fault.when), set()).update(fault.ranks)
    faults = [Fault(tuple(sorted(victims)), *moment) for moment, victims in together.items()]
    draw = random.Random(seed).random
    faults += [Fault((int(draw() * ranks),), "fraction", draw()) for _ in range(random_count)]
    return sorted(faults, key=lambda fault: fault.when)
