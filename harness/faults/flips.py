"""Flipping one seeded bit of a solver's data, and the records of flips and of their detection."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.faults.schedule import Flip


@dataclass
class Flipped:
    """The record of one injected flip. `value` is the entry before it, as hexadecimal text.

    `alarm` is the index of the alarm that the flip led to, or None if it led to none.
    """

    rank: int
    step: int
    time_seconds: float
    bit: int
    value: str
    alarm: int | None = None


@dataclass
class Alarm:
    """The record of one suspected silent error, from the failed check at `step` until its end.

    `caught_up_seconds` is when the solve was as far as before the check. A settled alarm without an
    `outcome` was caused by rounding.
    """

    step: int
    time_seconds: float
    caught_up_seconds: float | None = None
    is_settled: bool = False
    outcome: str | None = None


def flip_bit(arrays: Sequence[NDArray[Any]], flip: Flip) -> tuple[int, float] | None:
    """Flip a bit of one entry of the arrays, and return the bit and the entry's former value.

    Every entry that has such a bit is equally likely. Returns None if there is none.
    """
    wide_enough = [array for array in arrays if 8 * array.itemsize > (flip.bit or 0) and array.size]
    if not wide_enough:
        return None
    draw = random.Random(flip.seed)
    (array,) = draw.choices(wide_enough, [array.size for array in wide_enough])
    place = np.unravel_index(draw.randrange(array.size), array.shape)
    bit = draw.randrange(8 * array.itemsize) if flip.bit is None else flip.bit
    value, words = float(array[place]), array.view(f"u{array.itemsize}")
    words[place] ^= words.dtype.type(1 << bit)
    return bit, value
