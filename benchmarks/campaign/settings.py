"""Reading and validating a campaign's TOML file.

An error message names the faulty key and, for a misspelling, the closest valid name.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.inspect import LiteralType, StrType

from solvemeter.benchmarks.campaign.schedulers import SCHEDULERS
from solvemeter.benchmarks.campaign.site import Site
from solvemeter.benchmarks.campaign.toml_file import read_toml
from solvemeter.benchmarks.run.training_kernels import KERNELS
from solvemeter.errors import HarnessError, InputError
from solvemeter.harness.faults.schedule import parse_fault, schedule_flips
from solvemeter.harness.launch.launchers import LAUNCHERS, THREAD_VARIABLES
from solvemeter.harness.records.configuration import (
    DIMENSIONS,
    ENVIRONMENT_PREFIX,
    PARAMETER_PREFIX,
    SPREAD,
    Count,
    Line,
    MeasurementOptions,
    parse_grid,
)
from solvemeter.harness.records.settings import (
    require_known,
    settings_from,
    suggestion,
    validate,
    validate_choice,
)
from solvemeter.solvers.own.finding import FORMS, installed_names
from solvemeter.solvers.registry import BUILT_IN, solver_name

#: The values of each dimension that a table names. None represents a word such as "auto".
Axes = dict[str, list[Any]]

_KEYS = ("name", "directory", "dimensions", "exclude", "site", "measurement")
_MAX_SEEDED_FLIPS = 1000
#: The TOML tables of user-defined dimensions, each with the prefix that its names get.
_USER_TABLES = {"parameters": PARAMETER_PREFIX, "environment": ENVIRONMENT_PREFIX}
_ALIASES = {"mtbf": "mtbf_seconds", "flip": "flips"}
_AXIS_KEYS = (*DIMENSIONS, *_ALIASES, *_USER_TABLES)


@dataclass(frozen=True)
class Settings:
    """The validated contents of a campaign's TOML file.

    `path` is that file, and `folder` is the directory for the campaign's state and results.
    """

    name: str
    path: Path
    folder: Path
    dimensions: Axes
    repetitions: int
    exclusions: list[Axes]
    site: Site
    measurement: MeasurementOptions

    @property
    def home(self) -> Path:
        """The directory of the TOML file, from which the relative paths in it start."""
        return self.path.resolve().parent


def read_settings(path: Path) -> Settings:
    """Read and validate a campaign's TOML file. A mistake raises `InputError`."""
    try:
        given = read_toml(path)
        require_known(given, _KEYS, str)
        dimensions = given.get("dimensions", {})
        require_known(dimensions, [*_AXIS_KEYS, "repetitions"], "dimensions.{}".format)
        repetitions = validate("dimensions.repetitions", dimensions.pop("repetitions", 1), Count)
        folder = validate("directory", given.get("directory", f"{path.stem}.campaign"), Line)
        return Settings(
            validate("name", given.get("name", path.stem), Line),
            path,
            _campaign_folder(path, folder),
            _axes("dimensions", dimensions),
            repetitions,
            [_axes("exclude", table) for table in _as_list(given.get("exclude", []))],
            _site(given.get("site", {})),
            settings_from(
                MeasurementOptions, given.get("measurement", {}), "measurement.{}".format
            ),
        )
    except HarnessError as error:
        raise InputError(f"{path}: {error}") from None


def dimension_value(key: str, name: str, value: Any) -> Any:
    """Validate one value of the dimension `name`, and return it in canonical form.

    A word that leaves the dimension unset, such as "auto", becomes None. An invalid value raises an
    error, whose message calls the dimension `key`.
    """
    declared = DIMENSIONS[name]
    if name == "solver":
        return _solver(key, value)
    if name == "kernel":
        return validate_choice(key, value, KERNELS)
    if name == "flips":
        return _flips(key, value)
    if name == "fault_moment":
        return _moment(key, value)
    if name == "grid" and str(value).lower() == "auto":
        return "auto"
    if name == "grid":
        return None if str(value).lower() == "squarest" else parse_grid(str(value))
    if isinstance(declared.kind, LiteralType) and declared.default is None:
        word = validate_choice(key, value, ["auto", *map(str, declared.kind.values)])
        return None if word == "auto" else word
    if isinstance(declared.kind, StrType) and declared.dimension:
        return None if value == declared.dimension.unset else validate(key, value, Line)
    if isinstance(value, str) and declared.dimension and declared.dimension.unset:
        validate_choice(key, value, [declared.dimension.unset])
        return None
    return validate(key, value, declared.annotation)


def _campaign_folder(path: Path, name: str) -> Path:
    """Return the absolute path of the campaign's directory `name`, without creating it.

    A relative `name` starts from the directory of the TOML file at `path`, and ~ is expanded.
    """
    try:
        folder = path.resolve().parent / Path(name).expanduser()
        folder.exists()  # This raises for a name that is too long.
    except (RuntimeError, OSError) as error:
        cause = getattr(error, "strerror", "its ~ matches no user's home directory")
        raise HarnessError(f"the directory cannot be used: {cause}") from None
    return folder


def _axes(table: str, given: Any) -> Axes:
    """Validate a `[dimensions]` or `[[exclude]]` table, and return the values of each dimension."""
    require_known(given, _AXIS_KEYS, f"{table}.{{}}".format)
    axes: Axes = {}
    for word, values in given.items():
        key, name = f"{table}.{word}", _ALIASES.get(word, word)
        if word in _USER_TABLES:
            axes |= _user_axes(key, _USER_TABLES[word], values)
        else:
            axes[name] = [dimension_value(key, name, value) for value in _values(key, values)]
    return axes


def _user_axes(table: str, prefix: str, given: Any) -> Axes:
    """Validate a table of parameters or environment variables, and add `prefix` to their names.

    Return the list of values for each name. `table` is what an error message calls the table.
    """
    if not isinstance(given, dict):
        raise HarnessError(f"{table} must be a table of names and their values, not {given!r}")
    axes: Axes = {}
    for name, values in given.items():
        key = f"{table}.{name}"
        if not (name.isidentifier() and name.isascii()):
            raise HarnessError(
                f"{key}: a name has only letters, digits and _, and cannot start with a digit"
            )
        if prefix == ENVIRONMENT_PREFIX and name in THREAD_VARIABLES:
            raise HarnessError(f"{key} is set from the dimension threads; sweep threads instead")
        axes[prefix + name] = [_user_value(key, prefix, each) for each in _values(key, values)]
    return axes


def _user_value(key: str, prefix: str, value: Any) -> Any:
    """Validate and return one value of a user's parameter or environment variable.

    `prefix` tells which of the two it is. A parameter keeps its type. An environment variable
    becomes text, except that `false` becomes None, which removes the variable.
    """
    if not isinstance(value, int | float):
        return value if value == "" else validate(key, value, Line)
    return value if prefix == PARAMETER_PREFIX else None if value is False else str(value).lower()


def _solver(key: str, value: Any) -> str:
    """Validate a value of `solver`, without importing a user's own."""
    try:
        return solver_name(validate(key, value, Line))
    except InputError:
        hint = suggestion(value, [*BUILT_IN, *installed_names()])
        own = "" if hint.endswith("?") else f", or give your own as {FORMS}"
        raise HarnessError(f"{key} cannot be {value!r}; {hint}{own}") from None


def _flips(key: str, value: Any) -> str | None:
    """Validate a value of `flips`, and return it as text, or None if it asks for no flip."""
    words = str(value).lower().split()
    if words in (["0"], ["none"]):
        return None
    if type(value) is int and 0 < value <= _MAX_SEEDED_FLIPS:
        return str(value)
    try:
        schedule_flips(tuple(words or [""]), 0, sys.maxsize, 64)
    except HarnessError as error:
        forms = f'a number of flips up to {_MAX_SEEDED_FLIPS:,}, or a flip such as "0@0.5:52"'
        raise HarnessError(f"{key} must be {forms}: {error}") from None
    return " ".join(words)


def _moment(key: str, value: Any) -> str:
    """Validate a value of `fault_moment`, and return its canonical spelling."""
    if (moment := str(value).lower()) == SPREAD:
        return moment
    try:
        fault = parse_fault(f"0@{moment}")
    except HarnessError:
        forms = f'"{SPREAD}", a fraction of the steps from 0 to 1, or a moment such as "step:12"'
        raise HarnessError(f"{key} must be {forms}, not {value!r}") from None
    return str(fault.when) if fault.unit == "fraction" else f"{fault.unit}:{fault.when}"


def _values(key: str, values: Any) -> list[Any]:
    if values == []:
        raise HarnessError(f"{key} is empty; give it a value, or leave it out")
    return _as_list(values)


def _as_list(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values]


def _site(given: Any) -> Site:
    require_known(given, Site.__struct_fields__, "site.{}".format)
    for name, registry in (("scheduler", SCHEDULERS), ("launcher", LAUNCHERS)):
        if name in given:
            given[name] = validate_choice(f"site.{name}", given[name], registry)
    if "wall_time" in given:
        given["wall_time"] = _wall_seconds(given["wall_time"])
    is_local = given.get("scheduler", "local") == "local"
    site = settings_from(Site, {"oversubscribe": is_local} | given, "site.{}".format)
    if not is_local and "cores_per_node" not in given:
        raise HarnessError("site.cores_per_node is missing; a campaign on a cluster needs it")
    return site


def _wall_seconds(value: Any) -> int:
    """Convert a wall time of the form [DAYS-]HH:MM:SS to seconds.

    Raise `HarnessError` if it has another form or is zero.
    """
    match = re.fullmatch(r"(?:(\d{1,3})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", str(value))
    parts = zip(match.groups() if match else (), (86400, 3600, 60, 1), strict=False)
    if not (seconds := sum(int(part or 0) * unit for part, unit in parts)):
        raise HarnessError(f'site.wall_time must be a positive time like "01:30:00", not {value!r}')
    return seconds
