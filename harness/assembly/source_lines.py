"""Looking up the source lines of addresses in a file's DWARF debugging information.

The package symbolic reads DWARF. On processors for which it has no wheel, binutils' addr2line does.
"""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from solvemeter.harness.assembly.elf import ElfFile

_ADDR2LINE_SECONDS = 600


class Line(NamedTuple):
    """A line of source code, and the symbol of its function. What is unknown is empty or 0."""

    symbol: str
    file: str
    line: int


#: A function that returns the lines of each address. The first is the one that the code came from.
#: If that was inlined, the line of the call follows, and so on.
LineFinder = Callable[[Sequence[int]], list[list[Line]]]


def open_lines(elf: ElfFile) -> LineFinder:
    """Return a finder of the lines in a file. This, or the finder, may raise `ValueError`."""
    try:
        from symbolic.debuginfo import Archive
        from symbolic.exceptions import SymbolicError
    except ImportError:
        return lambda addresses: ask_addr2line(elf, addresses)

    try:
        index: Any = next(Archive.open(os.fsencode(elf.path)).iter_objects()).make_symcache()
    except SymbolicError:
        return lambda addresses: ask_addr2line(elf, addresses)

    def lines_at(address: int) -> list[Line]:
        found = index.lookup(address - elf.first_address)
        return [Line(each.symbol, each.full_path or "", each.line) for each in found]

    return lambda addresses: list(map(lines_at, addresses))


def ask_addr2line(elf: ElfFile, addresses: Sequence[int]) -> list[list[Line]]:
    """Return the lines of each address, as addr2line gives them. Raise `ValueError` if it fails."""
    try:
        printed = subprocess.run(
            ["addr2line", "--addresses", "--functions", "--inlines", "--exe", elf.path],
            input="".join(f"{address:#x}\n" for address in addresses).encode(),
            capture_output=True,
            check=True,
            timeout=_ADDR2LINE_SECONDS,
            env=os.environ | {"DEBUGINFOD_URLS": ""},  # It must not wait for a server.
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise ValueError("neither the package symbolic nor addr2line could read them") from error
    answers = re.split(r"(?m)^0x[0-9a-f]+$", os.fsdecode(printed))[1:]
    return list(map(_lines_in, answers))


def _lines_in(answer: str) -> list[Line]:
    frames = re.findall(r"\n(.*)\n(.*):(\d+|\?)", answer)
    lines = [
        Line(_known(name), _known(file), int(_known(line) or 0)) for name, file, line in frames
    ]
    # addr2line gives a static function of C++ the name of the function into which it was inlined.
    if lines[1:] and lines[0].symbol == lines[-1].symbol:
        lines[0] = lines[0]._replace(symbol="")
    return lines


def _known(text: str) -> str:
    return text if text.strip("?") else ""
