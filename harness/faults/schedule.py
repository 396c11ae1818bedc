"""The schedule of faults: which ranks are lost or have a bit flipped, and when. It needs no MPI."""

import math
import random
import re
from dataclasses import dataclass

from solvemeter.errors import HarnessError

_MAX_FAULTS = 10_000

_FAULT = re.compile(r"(\d+(?:,\d+)*)@(?:([a-z][a-z_-]*):(\d+)|([\d.e+-]+)(%?))")
_FLIP = re.compile(r"(\d{1,9}@(?:step:\d{1,9}|[\d.][\d.e+-]*%?))(?::(\d{1,9}))?")


@dataclass(frozen=True)
class Fault:
    """A scheduled fault, in which `ranks` are lost together.

    `unit` says how to read `when`: as a "fraction" of all steps, as the number of a "step", or as
    the number of an operation that the solver names, such as a "checkpoint".
    """

    ranks: tuple[int, ...]
    unit: str
    when: float

    def step(self, steps: int) -> int | None:
        """Return how many of the solve's `steps` are complete when the fault occurs.

        Return None for a fault that occurs during an operation.
        """
        if self.unit not in ("fraction", "step"):
            return None
        return math.floor(self.when * steps + 1e-9) if self.unit == "fraction" else int(self.when)

    def is_due(self, step: int, steps: int, is_estimate: bool) -> bool:
        """Return whether the fault occurs when `step` of the solve's `steps` are complete.

        If `steps` is only an estimate, which changes as the solve goes on, a fraction is due as
        soon as it has been reached.
        """
        if is_estimate and self.unit == "fraction":
            return step >= self.when * steps
        return self.step(steps) == step


@dataclass(frozen=True)
class Flip:
    """A scheduled flip of one bit, on the one rank of `moment`.

    `seed` chooses the entry, and also the `bit` if that is None. Bit 0 is the lowest.
    """

    moment: Fault
    bit: int | None
    seed: str


def parse_fault(text: str) -> Fault:
    """Parse a --fault value of the form RANKS@WHEN, or raise `HarnessError`.

    WHEN is a fraction or a percentage of the solve, step:N, or an operation such as checkpoint:N.

    >>> parse_fault("3,0@0.5")
    Fault(ranks=(0, 3), unit='fraction', when=0.5)
    """
    match = _FAULT.fullmatch("".join(text.lower().split()))
    try:
        if not match or match[2] == "fraction":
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
    """Build a run's fault schedule from the --fault values and `random_count` random faults.

    Values with the same `unit` and `when` are merged into one fault, and the faults are sorted by
    `when` alone. Each random fault affects one of the `ranks` ranks at a random fraction of the
    solve. Raise `HarnessError` for a malformed value, a rank that does not exist, or too many
    faults.
    """
    if not 0 <= random_count <= _MAX_FAULTS - len(texts):
        raise HarnessError(f"the number of faults must be between 0 and {_MAX_FAULTS:,}")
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


def schedule_flips(texts: tuple[str, ...], seed: int, ranks: int, bits: int) -> list[Flip]:
    """Parse a run's --flip values of the form RANK@WHEN[:BIT], or raise `HarnessError`.

    The run has `ranks` ranks, and its widest numbers have `bits` bits.

    >>> [(flip.moment.when, flip.bit) for flip in schedule_flips(("0@0.5:7", "1@step:3"), 0, 2, 64)]
    [(0.5, 7), (3, None)]
    """
    if len(texts) > _MAX_FAULTS:
        raise HarnessError(f"the number of flips must be at most {_MAX_FAULTS:,}")
    flips = []
    for number, text in enumerate(texts):
        if not (match := _FLIP.fullmatch("".join(text.lower().split()))):
            remedy = "write RANK@WHEN or RANK@WHEN:BIT, such as 0@0.5 or 0@0.5:52 or 1@step:12:63"
            raise HarnessError(f"cannot read the flip {text!r}; {remedy}")
        try:
            moment = parse_fault(match[1])
        except HarnessError:
            remedy = "for a step, write @step:N"
            cause = f"the flip {text!r} is not at a fraction from 0 to 1; {remedy}"
            raise HarnessError(cause) from None
        bit = None if match[2] is None else int(match[2])
        if moment.ranks[0] >= ranks:
            named = f"the flip {text!r} names rank {moment.ranks[0]}"
            raise HarnessError(f"{named}, but the ranks are 0 to {ranks - 1}")
        if bit is not None and bit >= bits:
            named = f"the flip {text!r} names bit {bit}"
            raise HarnessError(f"{named}, but in this precision the bits are 0 to {bits - 1}")
        flips.append(Flip(moment, bit, f"{seed} {number} {moment}"))
    return flips
