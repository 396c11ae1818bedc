"""How a setting is declared, and how users' values are checked against the declaration."""

import difflib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect

from solvemeter.errors import HarnessError

Settings = TypeVar("Settings", bound=Struct)
_LEAST_LIKENESS = 0.75  # Two swapped letters in four.


def between(least: float, most: float) -> Meta:
    kind = "a whole number" if isinstance(least, int) else "a number"
    return Meta(ge=least, le=most, description=f"{kind} from {least:g} to {most:,.0f}")


@dataclass(frozen=True)
class Flag:
    """Makes a field an option of the command line, by default under the field's name."""

    help: str = ""
    metavar: str | None = None
    names: str = ""
    is_repeated: bool = False


@dataclass(frozen=True)
class Dimension:
    """Lets a campaign sweep a field. `unset` is the word that stands for None there."""

    unset: str = ""


@dataclass(frozen=True)
class Declaration:
    name: str
    annotation: Any
    default: Any
    flag: Flag | None
    dimension: Dimension | None

    @property
    def flags(self) -> list[str]:
        return (self.flag.names.split() if self.flag else []) or [
            f"--{self.name.replace('_', '-')}"
        ]

    @property
    def kind(self) -> inspect.Type:
        """That of its values other than None."""
        return _described(inspect.type_info(self.annotation))[0]


@cache
def declarations(record: type[Struct]) -> dict[str, Declaration]:
    found = {}
    for field in msgspec.structs.fields(record):
        marks = {type(mark): mark for mark in getattr(field.type, "__metadata__", ())}
        found[field.name] = Declaration(
            field.name, field.type, field.default, marks.get(Flag), marks.get(Dimension)
        )
    return found


def settings_from(
    record: type[Settings], given: Mapping[str, Any], key_of: Callable[[str], str] = str
) -> Settings:
    """`key_of` gives the name that the user knows a field by."""
    declared = declarations(record)
    require_known(given, declared, key_of)
    return record(**{n: checked(key_of(n), v, declared[n].annotation) for n, v in given.items()})


def require_known(given: Any, known: Collection[str], key_of: Callable[[str], str]) -> None:
    if not isinstance(given, Mapping):
        raise HarnessError(f"{key_of('').rstrip('.')} must be a table, not {given!r}")
    for name in given.keys() - known:
        raise HarnessError(f"there is no key {key_of(name)}; {suggestion(name, known)}")


def checked(key: str, value: Any, annotation: Any) -> Any:
    """A choice may be in any case, and one value stands for a list of one."""
    kind, wanted = _described(inspect.type_info(annotation))
    if isinstance(kind, inspect.VarTupleType) and isinstance(value, str):
        value = [value]
    if isinstance(kind, inspect.LiteralType):
        value = chosen(key, value, list(map(str, kind.values)))
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        cause = f" must be {wanted}, not {value!r}" if wanted else f" cannot be {value!r}: {error}"
        raise HarnessError(key + cause) from None


def chosen(key: str, value: Any, choices: Collection[str]) -> str:
    if str(value).lower() not in choices:
        raise HarnessError(f"{key} cannot be {value!r}; {suggestion(str(value), choices)}")
    return str(value).lower()


def suggestion(word: str, valid: Collection[str]) -> str:
    """The valid word that this one is a slip for, or else all of them.

    >>> suggestion("sizes", ["size", "solver"]), suggestion("colour", ["size", "solver"])
    ('did you mean size?', 'choose from size, solver')
    """
    by_lower_case = {each.lower(): each for each in valid}
    for nearest in difflib.get_close_matches(word.lower(), by_lower_case, 1, _LEAST_LIKENESS):
        return f"did you mean {by_lower_case[nearest]}?"
    return f"choose from {', '.join(valid)}"


def _described(kind: inspect.Type) -> tuple[inspect.Type, str | None]:
    if isinstance(kind, inspect.UnionType):
        return _described(kind.types[0])
    if isinstance(kind, inspect.Metadata):
        return _described(kind.type)[0], (kind.extra_json_schema or {}).get("description")
    return kind, None
