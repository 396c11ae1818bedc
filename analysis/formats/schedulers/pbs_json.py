"""What `qstat -f -F json` prints, which is not quite JSON.

It leaves unquoted whatever C reads as a number, such as 007, .5, nan or nothing at all. In some
strings it escapes neither backslashes nor quotes.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from solvemeter.analysis.formats.schedulers.pbs_attributes import Attributes, Record
from solvemeter.errors import InputError
from solvemeter.text import text_blocks

_TOKEN = re.compile(
    r"""
      "(?P<closed>(?:[^"\\\n]|\\.)*+)" (?= \s*[:}\]] | ,\s*["{\[] )
    | "(?P<to_the_line_end>.*)" (?= ,?[ \t]*$ )
    | "(?P<over_lines>(?:[^"\\]|\\.)*+)"
    | (?<=:) [ \t]*+ (?!null\b) (?P<bare>[^"{}\[\],:\n]*+) (?= \s*[,}] )
    """,
    re.VERBOSE | re.MULTILINE,
)
_ESCAPE_OR_STRAY = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|["\\]')
_BLANKS = re.compile(r"\s*")


def parse(path: Path) -> Iterator[Record]:
    """A file may hold the output of several calls."""
    text = _TOKEN.sub(_as_string, "".join(text_blocks(path))).rstrip()
    decoder, place = json.JSONDecoder(strict=False), len(text) - len(text.lstrip())
    try:
        while place < len(text):
            document, end = decoder.raw_decode(text, place)
            place = next(_BLANKS.finditer(text, end)).end()
            for job_id, nested in document.get("Jobs", {}).items():
                flat: Attributes = {}
                for name, value in nested.items():
                    inner = value.items() if isinstance(value, dict) else [("", value)]
                    flat |= {f"{name}.{key}".lower().rstrip("."): str(item) for key, item in inner}
                yield 1, job_id, flat
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except (AttributeError, RecursionError):
        raise InputError(f"{path} is not the JSON of qstat -f -F json") from None


def _as_string(token: re.Match[str]) -> str:
    content = token[token.lastindex or 0]
    return '"{}"'.format(_ESCAPE_OR_STRAY.sub(lambda match: match[1] or f"\\{match[0]}", content))
