"""Naming addresses in the executable or a shared library of a run, if its file is unchanged."""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial, reduce
from pathlib import Path

from msgspec.structs import replace

from solvemeter.harness.assembly.demangling import demangled
from solvemeter.harness.assembly.elf import ElfFile
from solvemeter.harness.assembly.source_lines import Line, LineFinder, open_lines
from solvemeter.harness.records.result import SiteRow
from solvemeter.harness.records.samples import BLAS_THREAD_POOL, READING_CLOCK, SYSTEM_HEADER

#: The directory in which distributions install separate files of debugging information.
DEBUG_DIRECTORY = Path("/usr/lib/debug")
_VDSO = "[vdso]"
# OpenBLAS's threads wait in private functions, which have no symbols in a stripped library. These
# are the public functions that follow them in the same source files.
_AFTER_BLAS_WAITING = re.compile(r"openblas_setaffinity|blas_thread_init|[sdcz]\w+_thread_\w{1,3}")
# A library's lines are read for its samples only if it ran for a second for each this many bytes of
# DWARF. Reading them then takes less time than the library ran.
_DWARF_BYTES_PER_SAMPLED_SECOND = 10**7


class Library:
    """An executable or a shared library that a run had loaded; see native/libraries.h.

    Names come only from a file with the build id that the run recorded. If it recorded none, the
    file must have the same size and time of modification. `problem` says why names are missing
    that the library may have had.
    """

    def __init__(self, path: str, build_id: str, size: int, modified_ns: int) -> None:
        self.path, self.problem = path, ""
        self._build_id, self._stamp = build_id, (size, modified_ns)
        self._find_lines: LineFinder | None = None

    def call_sites(self, addresses: Sequence[int]) -> list[SiteRow]:
        """Return the site of each address. Two calls in one function are two sites."""
        return self._sites(addresses, self._lines(addresses))

    def sampled_sites(self, addresses: Sequence[int], seconds: float) -> list[SiteRow]:
        """Return the site of each sampled address. `seconds` is the library's sampled time.

        An address without a line gets the site of the start of its function.
        """
        if self.path == _VDSO:
            return [SiteRow(READING_CLOCK)] * len(addresses)
        dwarf_bytes = self._named.dwarf_bytes if self._named else 0
        has_lines = self._find_lines or dwarf_bytes <= seconds * _DWARF_BYTES_PER_SAMPLED_SECOND
        lines = self._lines(addresses) if has_lines else [[] for _ in addresses]
        pairs = zip(addresses, lines, strict=True)
        places = [at if own and own[0].line else self._start_of_function(at) for at, own in pairs]
        return list(map(self._with_pool_marked, self._sites(places, lines)))

    def _with_pool_marked(self, site: SiteRow) -> SiteRow:
        if site.function or "libopenblas" not in self.path or not self._loaded:
            return site
        with suppress(OSError, ValueError):
            if _AFTER_BLAS_WAITING.fullmatch(self._loaded.function_after(site.offset or 0)):
                return replace(site, function=BLAS_THREAD_POOL)
        return site

    def _sites(self, addresses: Sequence[int], lines: Sequence[list[Line]]) -> list[SiteRow]:
        sites = []
        for address, inlined in zip(addresses, lines, strict=True):
            symbol = (self._function_at(address) or ("",))[0]
            while inlined[1:] and SYSTEM_HEADER.search(inlined[0].file):
                inlined = inlined[1:]
            # Without any line, a reader of DWARF has only guessed from the nearest symbol.
            source = inlined[0] if any(each.line for each in inlined) else Line("", "", 0)
            if source.file and (inlined[1:] or symbol in ("", "MAIN__")):
                symbol = source.symbol
            function = demangled(symbol, source.file)
            sites.append(SiteRow(function, source.file, source.line or None, self.path, address))
        return sites

    def _function_at(self, address: int) -> tuple[str, int] | None:
        for elf in filter(None, (self._named, self._loaded)):
            with suppress(OSError, ValueError):
                if function := elf.function_at(address):
                    return function
        return None

    def _start_of_function(self, address: int) -> int:
        if function := self._function_at(address):
            return function[1]
        with suppress(OSError, ValueError):
            return self._loaded.start_of_function(address) if self._loaded else address
        return address

    def _lines(self, addresses: Sequence[int]) -> list[list[Line]]:
        if self._named and self._named.dwarf_bytes and not self.problem:
            try:
                self._find_lines = self._find_lines or open_lines(self._named)
                return self._find_lines(addresses)
            except ValueError as error:
                self.problem = f"the sites in {self.path} have no source lines: {error}"
        return [[] for _ in addresses]

    @cached_property
    def _loaded(self) -> ElfFile | None:
        """The library's own file, or None if it is gone or has changed."""
        with suppress(OSError, ValueError):
            elf = ElfFile(Path(self.path))
            status = elf.path.stat()
            if self._build_id and elf.build_id:
                return elf if elf.build_id == self._build_id else None
            return elf if (status.st_size, status.st_mtime_ns) == self._stamp else None
        return None

    @cached_property
    def _named(self) -> ElfFile | None:
        """The file that has the most of the library's names and lines, or None if none has any."""
        if self._loaded and self._loaded.dwarf_bytes:
            return self._loaded
        if not (elf := next(self._debug_files(), self._loaded)) and self.path.startswith("/"):
            self.problem = (
                f"the sites in {self.path} have only offsets, since that file has changed since "
                "it was loaded, or cannot be read on this host"
            )
        return elf

    def _debug_files(self) -> Iterator[ElfFile]:
        """Yield the library's separate files of debugging information, from where GDB looks."""
        identity, folder, link = self._build_id, Path(self.path).parent, None
        paths = [DEBUG_DIRECTORY / f".build-id/{identity[:2]}/{identity[2:]}.debug"] * bool(
            identity
        )
        with suppress(OSError, ValueError):
            if self._loaded and (link := self._loaded.debug_link):
                folders = folder, folder / ".debug", Path(f"{DEBUG_DIRECTORY}{folder}")
                paths += [each / link[0] for each in folders if each / link[0] != Path(self.path)]
        for path in paths:
            with suppress(OSError, ValueError):
                elf = ElfFile(path)
                if elf.build_id == identity and (identity or (link and _crc_of(path) == link[1])):
                    yield elf


def _crc_of(path: Path) -> int:
    with path.open("rb") as file:
        blocks = iter(partial(file.read, 2**20), b"")
        return reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0)
