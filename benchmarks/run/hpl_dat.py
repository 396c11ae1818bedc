"""Reading and writing HPL's input file, HPL.dat."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

UNUSED_SETTINGS = (
    "only the sizes, block sizes and grids of HPL.dat apply; the output device, process mapping "
    "(always by rows), threshold (always 16), panel factorisation, broadcast, look-ahead depth, "
    "swapping, storage forms, equilibration and alignment do not"
)
_LINES_USED = 12
_MAX_VALUES = 20  # HPL's own limit.


@dataclass(frozen=True)
class HplCases:
    """The matrix sizes, block sizes and process grids that an HPL.dat file lists."""

    sizes: list[int]
    blocks: list[int]
    grids: list[tuple[int, int]]


@dataclass(frozen=True)
class HplVariant:
    """A choice of HPL's tuning parameters DEPTH (look-ahead), BCAST and RFACT.

    `panel` is the recursive panel factorisation: "L" for left-looking, "C" for Crout or "R" for
    right-looking.
    """

    depth: int = 1
    broadcast: int = 1
    panel: str = "C"


def read_hpl_dat(path: Path) -> HplCases:
    """Read the matrix sizes, block sizes and process grids from an HPL.dat file.

    As in HPL, a line's meaning is given by its position, and a list's length by the count before
    it.
    """
    lines = [line for _, line in islice(numbered_lines(path), _LINES_USED)]

    def values(line_number: int, what: str, count: int, low: int, high: int) -> list[int]:
        line = lines[line_number - 1] if line_number <= len(lines) else ""
        words = re.split(r"[\s,;]+", line.strip())[:count]
        numbers = [int(word) for word in words if re.fullmatch("[0-9]{1,12}", word)]
        if len(numbers) < count or not all(low <= number <= high for number in numbers):
            amount = "a whole number" if count == 1 else f"{count} whole numbers"
            raise InputError(
                f"{path}, line {line_number}: expected {what}, {amount} from {low} to {high:,}, "
                f"but found {line.strip()[:60]!r}; HPL.dat is read by line position"
            )
        return numbers

    def counted(count_line: int, what: str, line_number: int) -> list[int]:
        (count,) = values(count_line, f"the number of {what}", 1, 1, _MAX_VALUES)
        return values(line_number, f"the {what}", count, 1, 10**8)

    values(4, "the output device", 1, 0, 10**6)
    sizes, blocks = counted(5, "sizes", 6), counted(7, "block sizes", 8)
    values(9, "the process mapping", 1, 0, 1)
    heights, widths = counted(10, "grids' heights", 11), counted(10, "grids' widths", 12)
    return HplCases(sizes, blocks, list(zip(heights, widths, strict=True)))


def format_hpl_dat(
    size: int, grid: tuple[int, int], blocks: Sequence[int], variants: Sequence[HplVariant]
) -> str:
    """Return the text of an HPL.dat file for one size and grid, at the given settings.

    HPL runs every combination of the block sizes and of the variants' individual values, which may
    be more than the variants given. The other parameters follow HPL's tuning notes.
    """

    def counted(values: Iterable[int]) -> list[object]:
        distinct = list(dict.fromkeys(values))
        return [len(distinct), " ".join(map(str, distinct))]

    lines: list[object] = ["HPLinpack benchmark input file", "Written by solvemeter", "HPL.out", 6]
    lines += [1, size, *counted(blocks), 0, 1, *grid, 16.0]
    lines += [1, 2, 1, 4, 1, 2]  # PFACT right-looking, NBMIN 4, NDIV 2.
    lines += counted("LCR".index(variant.panel) for variant in variants)
    lines += counted(variant.broadcast for variant in variants)
    lines += counted(variant.depth for variant in variants)
    lines += [2, 64, 0, 0, 1, 8]  # Mixed swapping, storage forms, equilibration and alignment.
    lines += ["The rest is for hpcc", 0, 0, 0, 0]
    return "".join(f"{line}\n" for line in lines)
