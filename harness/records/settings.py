"""The annotations that declare a setting, and the validation of users' values against them."""

import difflib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect

from solvemeter.errors import HarnessError

Settings = TypeVar("Settings", bound=Struct)
# A name this similar to a mistyped one is suggested. Two swapped letters in four still qualify.
_MIN_LIKENESS, _MIN_WORD_LIKENESS = 0.75, 0.6


def between(low: float, high: float) -> Meta:
    """Return an annotation that limits a number to the range from `low` to `high`, inclusive."""
    kind = "a whole number" if isinstance(low, int) else "a number"
    return Meta(ge=low, le=high, description=f"{kind} from {low:g} to {high:,.0f}")


@dataclass(frozen=True)
class Flag:
    """An annotation that makes a record's field a command-line option.

    `names` has the option's spellings, separated by spaces. By default the option is named after
    the field. With `is_repeated`, the user gives the option once for each item of a tuple.

    The field's default is appended to `help`, unless it is None or a tuple. In those cases `help`
    must describe it.
    """

    help: str = ""
    metavar: str | None = None
    names: str = ""
    is_repeated: bool = False


@dataclass(frozen=True)
class Dimension:
    """An annotation that lets a campaign sweep a record's field.

    `unset` is the word, such as "auto", that means None in a campaign file.
    """

    unset: str = ""


@dataclass(frozen=True)
class Declaration:
    """A field of a settings record, with any `Flag` and `Dimension` annotations that it has."""

    name: str
    annotation: Any
    default: Any
    flag: Flag | None
    dimension: Dimension | None

    @property
    def flags(self) -> list[str]:
        """The spellings of the field's command-line option, with the usual spelling first."""
        return (self.flag.names.split() if self.flag else []) or [
            f"--{self.name.replace('_', '-')}"
        ]

    @property
    def kind(self) -> inspect.Type:
        """The type of the field's values, without None and without annotations."""
        return _unwrap(inspect.type_info(self.annotation))[0]


@cache
def declarations(record: type[Struct]) -> dict[str, Declaration]:
    """Return the declaration of each field of a settings record, by the field's name."""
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
    """Validate a user's values, and build a settings record from them.

    Raise `HarnessError` for an unknown key or an invalid value. For that message, `key_of`
    translates a field's name into the option or key that the user wrote.
    """
    declared = declarations(record)
    require_known(given, declared, key_of)
    return record(**{n: validate(key_of(n), v, declared[n].annotation) for n, v in given.items()})


def require_known(given: Any, known: Collection[str], key_of: Callable[[str], str]) -> None:
    """Raise `HarnessError` unless `given` is a mapping whose keys are all in `known`.

    For the message, `key_of` translates a key into the full name that the user wrote.
    """
    if not isinstance(given, Mapping):
        raise HarnessError(f"{key_of('').rstrip('.')} must be a table, not {given!r}")
    for name in given.keys() - known:
        raise HarnessError(f"there is no key {key_of(name)}; {suggestion(name, known)}")


def validate(key: str, value: Any, annotation: Any) -> Any:
    """Convert a user's value to the annotated type, or raise a `HarnessError` that names `key`.

    A choice is matched without regard to case. A single string is accepted in place of a list.
    """
    kind, wanted = _unwrap(inspect.type_info(annotation))
    if isinstance(kind, inspect.VarTupleType) and isinstance(value, str):
        value = [value]
    if isinstance(kind, inspect.LiteralType):
        value = validate_choice(key, value, list(map(str, kind.values)))
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        cause = f" must be {wanted}, not {value!r}" if wanted else f" cannot be {value!r}: {error}"
        raise HarnessError(key + cause) from None


def validate_choice(key: str, value: Any, choices: Collection[str]) -> str:
    """Return a value in lower case, or raise `HarnessError` if it is not among the choices."""
    if str(value).lower() not in choices:
        raise HarnessError(f"{key} cannot be {value!r}; {suggestion(str(value), choices)}")
    return str(value).lower()


def suggestion(word: str, valid: Collection[str]) -> str:
    """Return a hint for an error message: the valid word closest to `word`, or all valid words.

    >>> suggestion("sizes", ["size", "solver"]), suggestion("colour", ["size", "solver"])
    ('did you mean size?', 'choose from size, solver')
    >>> suggestion("sockets_per_node", ["cores_per_node", "queue"])
    'choose from cores_per_node, queue'
    """
    by_lower_case = {each.lower(): each for each in valid}
    for nearest in difflib.get_close_matches(word.lower(), by_lower_case, 1, _MIN_LIKENESS):
        # Names that differ in a whole word, like ranks_per_node and cores_per_node, are no typos.
        given, known = word.lower().split("_"), nearest.split("_")
        pairs = zip(given, known, strict=True) if len(given) == len(known) else ()
        if all(difflib.SequenceMatcher(None, *pair).ratio() > _MIN_WORD_LIKENESS for pair in pairs):
            return f"did you mean {by_lower_case[nearest]}?"
    return f"choose from {', '.join(valid)}"


def _unwrap(kind: inspect.Type) -> tuple[inspect.Type, str | None]:
    """Strip None and annotations from a type, and return it with the description of its limits."""
    if isinstance(kind, inspect.UnionType):
        return _unwrap(kind.types[0])
    if isinstance(kind, inspect.Metadata):
        return _unwrap(kind.type)[0], (kind.extra_json_schema or {}).get("description")
    return kind, None
