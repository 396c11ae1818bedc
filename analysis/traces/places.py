"""The places in a program's code that a run's tables refer to by their column `site`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from msgspec import Struct

from solvemeter.harness.records.result import SiteRow
from solvemeter.harness.records.samples import SYSTEM_HEADER
from solvemeter.harness.storage.run_file import read_run

_RUNTIME = re.compile(
    r"^(lib(c|m|mvec|stdc\+\+|c\+\+|gcc_s|gfortran)[-.]|ld-|(lib)?python)|\.cpython-"
)
# A name such as "(kernel)" stands for code that has no function of its own.
_STAND_IN = re.compile(r"\([^()]*\)")
_ADDRESS = re.compile(r".*\+0x[0-9a-f]+")
# The pieces of a demangled C++ name. An operator's brackets and spaces are part of its piece.
_PIECE = re.compile(
    r"""\boperator(?: \(\) | \[\] | <=> | <<=?(?!\w) | >>=? | [<>]=? | ->\*? | \ [\w :*&]+(?:\[\])?)
    | \{unnamed\ type | \)(?:\ const\b | \ volatile\b | \ &&?)* | \ ?[<\[] | -> | .""",
    re.VERBOSE,
)
_CLOSERS = {"(": ")", "<": ">", "[": "]"}
_LONGEST_NAME = 80


class Place(Struct, frozen=True):
    """A place in a program's code. What is unknown of it is None.

    Where a program has no symbols, `function` names the library and the offset in it, as in
    `libapp.so+0x11c9`.
    """

    function: str | None = None
    file: str | None = None
    line: int | None = None
    library: str | None = None
    offset: int | None = None

    @property
    def is_of_system(self) -> bool:
        """Whether the place is in the kernel or in a language's runtime, and so not the user's."""
        is_in_runtime = _RUNTIME.search(PurePosixPath(self.library or "").name)
        is_in_header = SYSTEM_HEADER.search(self.file or "")
        is_nameless = not self.function or _STAND_IN.fullmatch(self.function)
        return bool(is_in_runtime or is_in_header or is_nameless)

    def __str__(self) -> str:
        """Name the place for a reader, as in "exchange (halo.c:42)"."""
        source = PurePosixPath(self.file).name if self.file else ""
        source += f":{self.line}" if source and self.line else ""
        function = short_name(self.function or "")
        if function and source:
            return f"{function} ({source})"
        return function or source or "an unknown place"


def hottest_line(seconds: Mapping[Place, float]) -> Place:
    """Return the hottest place on the line with the most time, given a function's time by place.

    Places without a line are chosen only if no line has any time.
    """
    by_line = defaultdict[tuple[str | None, int | None], float](float)
    for place, own in seconds.items():
        by_line[place.file, place.line] += own
    line = max(by_line, key=lambda key: (bool(key[1]) and by_line[key] > 0, by_line[key]))
    return max((p for p in seconds if (p.file, p.line) == line), key=seconds.__getitem__)


def short_name(function: str) -> str:
    """Return a function's name without its return type, template arguments and parameters.

    A name that is still very long loses its middle.

    >>> short_name("void app::Halo<std::pair<int, int> >::order<3>(int) const")
    'app::Halo::order'
    >>> short_name("solve.<locals>.<lambda>")
    'solve.<locals>.<lambda>'
    """
    is_plain = _ADDRESS.fullmatch(function) or ".<" in function  # Python has `f.<locals>.g`.
    name = function if is_plain else _without_brackets(function) or function
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _without_brackets(function: str) -> str:
    """Return a name's last word outside brackets, or "" if it has none or they do not match."""
    word, closers, has_brackets = "", list[str](), False
    for piece in _PIECE.findall(function.replace("(anonymous namespace)::", "")):
        # Within parentheses, an angle bracket may be a comparison.
        if (opener := piece.lstrip()) in _CLOSERS and (opener != "<" or ")" not in closers):
            closers.append(_CLOSERS[opener])
            has_brackets = True
        elif not closers:
            word = "" if piece == " " else word + piece
        elif piece[0] == closers[-1]:
            closers.pop()
    if not has_brackets and "(anonymous namespace)::" not in function:
        return ""
    return "" if closers else word.removeprefix("::")


def read_places(path: Path) -> list[Place]:
    """Return the place for each row of a run's table of sites. It is empty if the run has none."""
    return list(map(_place_of, read_run(path, ["sites"]).rows(SiteRow)))


def _place_of(site: SiteRow) -> Place:
    offset = None if site.offset is None else int(site.offset)
    library = PurePosixPath(site.library).name
    address = f"{library}+{offset:#x}" if library and offset is not None else library
    line = int(site.line) if site.line else None
    function = site.function or address or None
    return Place(function, site.file or None, line, site.library or None, offset)
