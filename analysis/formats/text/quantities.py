"""Parsers for single values as schedulers print them: numbers, durations and sizes.

Each parser returns None for a blank or a placeholder such as "Unknown", and raises `ValueError` for
text that it cannot read.
"""

import math
import re
from collections.abc import Mapping

_BLANKS = ("", "-", "--", "unknown", "none", "n/a", "unlimited", "partition_limit", "invalid")
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+(?:\.\d+)?)")
_SCALED = re.compile(r"(\d+(?:\.\d*)?(?:e[-+]?\d+)?) *([kmgtp]?)(b|bytes|w|)[cn]?")


def text_or_none(text: str | None) -> str | None:
    """Return the stripped text, or None if it is blank or a placeholder such as "Unknown"."""
    return None if text is None or text.strip().lower() in _BLANKS else text.strip()


def first_nonblank(fields: Mapping[str, str], *names: str) -> str | None:
    """Return the value of the first of `names` that is not blank or a placeholder, or None."""
    return next(filter(None, (text_or_none(fields.get(name)) for name in names)), None)


def number(text: str | None) -> float | None:
    """Parse a finite decimal number.

    None, a blank or a placeholder such as "Unknown" gives None. Any other unreadable text raises
    `ValueError`.
    """
    if (given := text_or_none(text)) is None:
        return None
    if not re.fullmatch(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?", given) or math.isinf(float(given)):
        raise ValueError(f"{given!r} is not a number")
    return float(given)


def seconds(text: str | None) -> float | None:
    """Parse a duration, written as [days-][hours:]minutes:seconds or as a number, into seconds.

    None, a blank or a placeholder such as "Unknown" gives None. Any other unreadable text raises
    `ValueError`.

    >>> seconds("1-02:00:03"), seconds("4090:56:03"), seconds("01:02.5"), seconds("7")
    (93603.0, 14727363.0, 62.5, 7.0)
    """
    if match := _DURATION.fullmatch(text_or_none(text) or ""):
        parts = zip(match.groups(), (86400, 3600, 60, 1), strict=True)
        return sum(float(count or 0) * unit for count, unit in parts)
    try:
        return number(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a duration") from None


def scaled(text: str | None, base: int = 1024) -> float | None:
    """Parse a number with an optional prefix from k to P, whose steps are factors of `base`.

    With the default base, the result is a size in bytes. PBS's unit "w" is a word of 8 bytes. None,
    a blank or a placeholder such as "Unknown" gives None. Any other unreadable text raises
    `ValueError`.

    >>> scaled("2kb"), scaled("1.5 MB"), scaled("4.58M", 1000)
    (2048.0, 1572864.0, 4580000.0)
    """
    if (given := text_or_none(text)) is None:
        return None
    if not (match := _SCALED.fullmatch(given.lower())):
        raise ValueError(f"{given!r} is not an amount")
    return float(match[1]) * base ** "_kmgtp".index(match[2] or "_") * (8 if match[3] == "w" else 1)
