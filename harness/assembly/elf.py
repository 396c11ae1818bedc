"""Reading the identity and the function symbols of a 64-bit, little-endian ELF file.

A large library has hundreds of thousands of symbols, so they are read as NumPy arrays.
"""

import os
import struct
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAGIC, _HEADER = b"\x7fELF\x02\x01", struct.Struct("<32xQQ8xH2xHH")
_SEGMENT = np.dtype([("type", "<u4"), ("", "V12"), ("address", "<u8"), ("", "V32")])
_SECTION = np.dtype(
    [
        *(("name", "<u4"), ("type", "<u4"), ("flags", "<u8"), ("address", "<u8")),
        *(("offset", "<u8"), ("size", "<u8"), ("", "V24")),
    ]
)
_SYMBOL = np.dtype(
    [
        *(("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2")),
        *(("address", "<i8"), ("size", "<i8")),
    ]
)
_LOADED_SEGMENT, _SECTION_WITHOUT_CONTENT, _FUNCTION_TYPES = 1, 8, (2, 10)
# This start of .eh_frame_hdr says that it has a sorted table of 32-bit offsets from the section.
_USUAL_FRAME_INDEX = bytes([1, 0x1B, 0x03, 0x3B])


class ElfFile:
    """An executable, a shared library, or a file of debugging information for one.

    The constructor and the methods raise `OSError` or `ValueError` if the file cannot be read.
    `first_address` is the address of its first loaded segment.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file() or not (header := self._read(0, _HEADER.size)).startswith(_MAGIC):
            raise ValueError(f"{path} is not an ELF file")
        segments_at, sections_at, segment_count, count, of_names = _HEADER.unpack(header)
        segments = self._read_array(segments_at, segment_count, _SEGMENT)
        self.first_address = int(min(segments["address"][segments["type"] == _LOADED_SEGMENT]))
        sections = self._read_array(sections_at, count, _SECTION)
        names = self._content(sections[of_names]) if of_names < count else b""
        stored = sections[sections["type"] != _SECTION_WITHOUT_CONTENT]
        self._sections = {_text_at(names, each["name"]): each for each in stored}

    @cached_property
    def build_id(self) -> str:
        """The linker's hash of the file's content in hexadecimal, or "" if there is none."""
        return self._section(".note.gnu.build-id")[16:].hex()

    @property
    def debug_link(self) -> tuple[str, int] | None:
        """The name and the CRC-32 of its separate file of debugging information, if any."""
        link = self._section(".gnu_debuglink")
        return (_text_at(link, 0), int.from_bytes(link[-4:], "little")) if link else None

    @property
    def dwarf_bytes(self) -> int:
        """The stored size of the debugging information. It is 0 if there is no table of lines."""
        sizes = {n: int(each["size"]) for n, each in self._sections.items() if "debug_" in n}
        return sum(sizes.values()) if sizes.keys() & {".debug_line", ".zdebug_line"} else 0

    def function_at(self, address: int) -> tuple[str, int] | None:
        """Return the symbol and the start of the function that really contains an address."""
        starts, symbols, names = self._functions
        before = int(np.searchsorted(starts, address, "right"))
        if not before:
            return None
        start = int(starts[before - 1])
        aliases = symbols[np.searchsorted(starts, start) : before]
        texts = [_text_at(names, at) for at in aliases["name"][address - start < aliases["size"]]]
        # Of several names for one function, the shortest is usually the public one.
        return (min(texts, key=lambda text: (len(text), text)), start) if texts else None

    def function_after(self, address: int) -> str:
        """Return the symbol of the first function that starts after an address, or ""."""
        starts, symbols, names = self._functions
        following = symbols[np.searchsorted(starts, address, "right") :]
        return _text_at(names, following[0]["name"]) if len(following) else ""

    def start_of_function(self, address: int) -> int:
        """Return where the function at an address starts, by the tables for exceptions.

        A stripped file keeps those tables. If the file has none, return the address itself.
        """
        before = int(np.searchsorted(self._function_starts, address, "right"))
        return int(self._function_starts[before - 1]) if before else address

    @cached_property
    def _functions(self) -> tuple[NDArray[np.int64], NDArray[Any], bytes]:
        """The functions' addresses in order, their symbols, and the table of their names."""
        tables = (".symtab", ".strtab") if ".symtab" in self._sections else (".dynsym", ".dynstr")
        symbols = np.frombuffer(self._section(tables[0]), _SYMBOL)
        is_function = np.isin(symbols["info"] & 0xF, _FUNCTION_TYPES)
        symbols = symbols[is_function & (symbols["section"] > 0) & (symbols["size"] > 0)]
        symbols = symbols[np.argsort(symbols["address"])]
        return symbols["address"].copy(), symbols, self._section(tables[1])

    @cached_property
    def _function_starts(self) -> NDArray[np.int64]:
        index = self._section(".eh_frame_hdr")
        if not index.startswith(_USUAL_FRAME_INDEX):
            return np.empty(0, np.int64)
        offsets = np.frombuffer(index, "<i4", offset=12)[::2].astype(np.int64)
        return offsets + int(self._sections[".eh_frame_hdr"]["address"])

    def _section(self, name: str) -> bytes:
        return self._content(self._sections[name]) if name in self._sections else b""

    def _content(self, section: np.void) -> bytes:
        return self._read(int(section["offset"]), int(section["size"]))

    def _read_array(self, offset: int, count: int, kind: np.dtype[Any]) -> NDArray[Any]:
        return np.frombuffer(self._read(offset, count * kind.itemsize), kind)

    def _read(self, offset: int, count: int) -> bytes:
        with self.path.open("rb") as file:
            if offset + count > os.fstat(file.fileno()).st_size:
                raise ValueError(f"{self.path} is cut short")
            file.seek(offset)
            return file.read(count)


def _text_at(table: bytes, offset: int) -> str:
    return os.fsdecode(table[offset : table.find(b"\0", offset)])
