"""Checking the `command` of a campaign, and filling in its {placeholders}. No shell runs it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cache

from solvemeter.errors import InputError

#: The placeholder for the MPI launcher, which expands to several words.
LAUNCH = "launch"
#: The placeholders for a job's settings and paths. The user's parameters are placeholders too.
SETTINGS = ("size", "compute_ranks", "nodes", "threads", "repetition")
PATHS = ("folder", "output")
MAX_CHARACTERS = 50_000
_FIELD = re.compile(r"\{\{|\}\}|\{(\w+)\}")
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.""")
#: A shell's redirections, pipes, lists, substitutions, variables and home directory.
_SHELL_SYNTAX = re.compile(r"[;&|<>`]+|\$(?:\(|\{|\w+)|(?<!\S)~(?=/|\s|$)")


@cache
def fields_of(command: str) -> frozenset[str]:
    """Return the names of the {placeholders} in a campaign's command."""
    return frozenset(name for word in _split(command) for name in _FIELD.findall(word) if name)


def require_no_shell_syntax(command: str) -> None:
    """Raise `InputError` if a command has unquoted shell syntax, such as `>` or `$NAME`.

    No shell runs the command, so the program would receive such characters as text.
    """
    if sign := _SHELL_SYNTAX.search(_QUOTED.sub("''", command)):
        remedy = "use sh -c '...', or put it in quotes if it is text"
        raise InputError(f"the command has {sign[0]}, but no shell runs it; {remedy}")


def require_fields(command: str, known: Sequence[str]) -> None:
    """Raise `InputError` if a command has a {placeholder} that will get no value.

    The names in `known` get one, as do `{folder}`, `{output}` and `{launch}`. It is also an error
    if `{launch}` is only part of a word.
    """
    for name in sorted(fields_of(command) - {*known, *PATHS, LAUNCH}):
        remedy = f"give it values under [dimensions.parameters], or write {{{{{name}}}}} for text"
        raise InputError(f"the command has {{{name}}}, which has no value; {remedy}")
    if any(LAUNCH in _FIELD.findall(word) and word != "{launch}" for word in _split(command)):
        raise InputError("{launch} must be a word by itself in the command")


def words_of(command: str, values: Mapping[str, object], launch: Sequence[str]) -> list[str]:
    """Split a command into its arguments, and replace each {placeholder} with its value.

    `{launch}` expands to the words of `launch`. Any other value stays within one argument, whatever
    characters it holds.

    >>> words_of("{launch} app -n {n} '{{x}}'", {"n": "1; 2"}, ["mpiexec"])
    ['mpiexec', 'app', '-n', '1; 2', '{x}']
    """

    def text_of(field: re.Match[str]) -> str:
        value = values[field[1]] if field[1] else field[0][0]
        return str(value).lower() if isinstance(value, bool) else str(value)

    filled = (launch if w == "{launch}" else [_FIELD.sub(text_of, w)] for w in _split(command))
    return [word for words in filled for word in words]


def _split(command: str) -> list[str]:
    if len(command) > MAX_CHARACTERS:  # shlex takes quadratic time for a long word.
        raise InputError(
            f"a command may have {MAX_CHARACTERS:,} characters at most; put it in a script"
        )
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"cannot read the command: {error}") from None
    if not words:
        raise InputError("the command is empty")
    return words
