"""Reading users' text files, which may be compressed and may begin with a byte order mark.

Every reader of a text format goes through this module.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

import webencodings
from xopen import xopen

from solvemeter.errors import InputError

BLOCK_BYTES = 2**20
LONGEST_LINE = 2**24
#: The limits on how far a file's comments and blank lines may exceed its data. A megabyte of gzip
#: can hold a gigabyte of them, and a reader would skip or collect them for minutes.
MAX_FILLER_LINES, MAX_FILLER_CHARACTERS = 10**6, 5 * 10**7
# How far a reader looks past the end of its block for the end of the last line.
_OVERLAP_BYTES = 2**15
_LINE_END = re.compile(r"\r\n?|\n|\Z")
# A run of lines that are comments, or that have no letter or digit.
_FILLER = re.compile(r'\n(?!\w)((?:[ \t"]*+[#%;!].*+\n|[^\w\n]*+\n)++)')


class NotText(InputError):
    """The error for a file that holds binary data where text is expected."""


class _FillerLimit:
    """A running count of a file's comments and blank lines, which refuses a file with too many."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._excess_lines = self._excess_characters = 0

    def checked(self, block: str) -> str:
        """Add a block's comments and blank lines to the count, and return the block unchanged.

        Raise `InputError` if they now exceed the data by too many lines or characters.
        """
        filler = "".join(_FILLER.findall(f"\n{block}"))
        filler_lines = filler.count("\n")
        self._excess_lines += filler_lines - (block.count("\n") - filler_lines)
        self._excess_characters += len(filler) - (len(block) - len(filler))
        if self._excess_lines > MAX_FILLER_LINES:
            limit = f"{MAX_FILLER_LINES:,} lines"
        elif self._excess_characters > MAX_FILLER_CHARACTERS:
            limit = f"{MAX_FILLER_CHARACTERS:,} characters"
        else:
            return block
        raise InputError(
            f"{self._path} has too many comments and blank lines: they exceed its data by more "
            f"than {limit}"
        )


def text_blocks(
    path: Path, block_bytes: int = BLOCK_BYTES, errors: str = "backslashreplace"
) -> Iterator[str]:
    """Yield a file's text in large blocks that end at line boundaries.

    The file may be compressed. Every kind of line ending becomes a line feed, and `errors` says how
    to decode invalid bytes. Raise `InputError` if the file is unreadable or binary, has an overlong
    line, or has far more comments and blank lines than data.
    """
    newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
    filler_limit = _FillerLimit(path)
    with _opened(path) as stream:
        chunks = iter(partial(stream.read, block_bytes), b"")
        for number, text in enumerate(webencodings.iter_decode(chunks, "utf-8", errors)[0]):
            if number == 0 and text.count("\0", 0, 512) > 1:  # Allow one stray NUL.
                raise NotText(f"{path} is not text, plain or compressed")
            lines, ending, rest = (rest + newlines.decode(text)).rpartition("\n")
            if len(rest) >= LONGEST_LINE:
                raise InputError(f"{path} has a line of more than {LONGEST_LINE:,} characters")
            if ending:
                yield filler_limit.checked(lines + ending)
    if rest := rest + newlines.decode("", final=True):
        yield rest


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line of a text file with its number, counted from 1, and without its ending."""
    blocks = (block.removesuffix("\n").split("\n") for block in text_blocks(path))
    return enumerate((line for block in blocks for line in block), 1)


def read_text(path: Path) -> str:
    """Return the whole text of a small file, such as one that is written by hand.

    Raise `InputError` if it cannot be read or decoded, or has over a million characters.
    """
    text = ""
    for block in text_blocks(path, errors="strict"):
        if len(text := text + block) > 10**6:
            raise InputError(f"{path} may have at most 1 MB")
    return text


def blocks_for_reader(path: Path, reader: int, readers: int) -> Iterator[str]:
    """Yield one reader's part of a text file that several readers read in parallel.

    The file is cut into blocks of complete lines, which are dealt to the readers in turn. `reader`
    counts from 0.
    """
    if readers == 1:
        yield from text_blocks(path)
        return
    filler_limit = _FillerLimit(path)
    with _opened(path) as stream:
        encoding = webencodings.decode(stream.read(3), "utf-8")[1]
        for start in count(reader * BLOCK_BYTES, readers * BLOCK_BYTES):
            stream.seek(start)
            decode = webencodings.IncrementalDecoder(encoding).decode
            if not (raw := stream.read(BLOCK_BYTES)):
                return
            block = decode(raw, final=len(raw) < BLOCK_BYTES)
            # The line that crosses a boundary belongs to the block before it.
            overlap = decode(stream.read(_OVERLAP_BYTES), final=True)
            if _first_line_end(overlap) > _OVERLAP_BYTES // 3:
                raise InputError(f"{path} has a line of more than 10,000 characters")
            text = block[_first_line_end(block) if start else 0 :]
            text += overlap[: _first_line_end(overlap)]
            newlines = io.IncrementalNewlineDecoder(None, translate=True)
            yield filler_limit.checked(newlines.decode(text, final=True))


def _first_line_end(text: str) -> int:
    return next(_LINE_END.finditer(text)).end()


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """Open a file as a stream of decompressed bytes, and turn any read error into `InputError`."""
    try:
        # Without a file name, xopen detects the compression from the content. That matters because
        # browsers unpack downloads and leave the suffix .gz on them.
        raw = os.fdopen(os.open(path, os.O_RDONLY), "rb")
        with raw, xopen(raw, "rb", threads=0) as stream:
            yield stream
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not valid {error.encoding.upper()} text; save it as UTF-8"
        ) from None
    except Exception as error:  # Each decompressor has errors of its own.
        if reason := getattr(error, "strerror", None):
            raise InputError(f"cannot read {path}: {reason}") from None
        raise InputError(f"{path} is truncated or damaged ({error})") from None
