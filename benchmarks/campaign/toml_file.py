"""Parsing a campaign's TOML file, within limits on its depth and on the length of its words."""

import re
import tomllib
from pathlib import Path
from typing import Any

from solvemeter.errors import HarnessError
from solvemeter.text import read_text

MAX_DEPTH = 16
MAX_WORD_CHARACTERS = 200
# The TOML tokens that the limits concern, and the strings and comments to skip. A string's closing
# quotes are optional, so that an unclosed string is scanned only once.
_TOKEN = re.compile(
    "|".join(
        [
            r'"""(?:[^"\\]++|\\.|"(?!""))*+(?:"{3,5})?',
            r"'''(?:[^']++|'(?!''))*+(?:'{3,5})?",
            r'"(?:[^"\\\n]++|\\.)*+"?',
            r"'[^'\n]*+'?",
            r"#[^\n]*+",
            r"(?P<word>[\w+-]++)",
            r"(?P<dot>\.)",
            r"(?P<opening>[\[{])",
            r"(?P<closing>[\]}])",
            r"(?P<separator>[,=\n])",
        ]
    ),
    re.DOTALL,
)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, after checking that its nesting and its keys are within safe limits.

    A mistake in the file raises `HarnessError`, whose message does not include the file's name.
    """
    text = read_text(path)
    _require_within_limits(text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise HarnessError(str(error)) from None


def _require_within_limits(text: str) -> None:
    """Raise `HarnessError` if TOML text is nested too deeply, or has an overlong key or number.

    `tomllib` has no such limits. It recurses into nested values, and takes quadratic memory for a
    dotted key.
    """
    depth = dots = 0
    for token in _TOKEN.finditer(text):
        kind, problem = token.lastgroup, None
        if kind == "dot":
            dots += 1
        elif kind in ("opening", "closing", "separator"):
            dots = 0
            depth += (kind == "opening") - (kind == "closing")
        if depth > MAX_DEPTH:
            problem = f"lists or tables that are nested more than {MAX_DEPTH} deep"
        elif dots >= MAX_DEPTH:
            problem = f"a dotted key of more than {MAX_DEPTH} parts"
        elif kind == "word" and len(token[0]) > MAX_WORD_CHARACTERS:
            problem = f"a number or key of more than {MAX_WORD_CHARACTERS} characters"
        if problem:
            line_number = text.count("\n", 0, token.start()) + 1
            raise HarnessError(f"line {line_number} has {problem}")
