"""Formatting of users' settings and text for display. The `analysis` extra is not needed."""

import unicodedata

from solvemeter.harness.records.configuration import DIMENSIONS, PARAMETER_PREFIX


def is_setting(column: str) -> bool:
    """Return whether a column of the job table is a campaign dimension or a user's parameter.

    The column of an environment variable does not count.
    """
    return column in DIMENSIONS or column.startswith(PARAMETER_PREFIX)


def setting_text(value: object) -> str:
    """Format a setting briefly, but with enough digits to distinguish it from any other value.

    >>> [setting_text(value) for value in (2.0, 1e10, 1000001.0, 0.1234567, "lu")]
    ['2', '1e+10', '1000001', '0.1234567', 'lu']
    """
    if not isinstance(value, float):
        return str(value)
    brief = f"{value:g}"
    return brief if float(brief) == value else str(value).removesuffix(".0")


def printable(text: str, keep: str = "") -> str:
    r"""Replace control characters, and bytes that were not UTF-8, by Python's escapes.

    A terminal would act on control characters, and cannot encode such bytes. The characters in
    `keep` stay as they are.

    >>> print(printable("\x1b[2J漢字\n"))
    \x1b[2J漢字\n
    """
    if text.isprintable():
        return text
    return "".join(
        character if _is_harmless(character) or character in keep else escaped(character)
        for character in text
    )


def escaped(character: str) -> str:
    """Return Python's ASCII escape for a character."""
    return character.encode("unicode_escape").decode()


def _is_harmless(character: str) -> bool:
    # Python counts every space but ASCII's as unprintable.
    return character.isprintable() or unicodedata.category(character) == "Zs"
