"""Reading a campaign's file. A mistake is answered with its key and the nearest valid name."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from solvemeter.benchmarks.run.problem import SOLVERS
from solvemeter.benchmarks.run.training_kernels import KERNEL_NAMES
from solvemeter.harness.errors import HarnessError
from solvemeter.harness.machine import usable_cores
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.solvers.distribution.plan import PRECISIONS
from solvemeter.solvers.errors import InputError

Check = Callable[[str, Any], Any]
_LARGEST_FILE_BYTES = 10**6


@dataclass(frozen=True)
class Site:
    scheduler: str = "local"
    launcher: str | None = None
    launcher_options: tuple[str, ...] = ()
    cores_per_node: int = field(default_factory=usable_cores)
    sockets_per_node: int = 1
    oversubscribe: bool = False
    queue: str | None = None
    account: str | None = None
    wall_time: int = 3600
    directives: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    window: int = 20
    submit_retries: int = 5


@dataclass(frozen=True)
class Settings:
    """`folder` holds the campaign's state and results."""

    name: str
    path: Path
    folder: Path
    dimensions: dict[str, list[Any]]
    exclusions: list[dict[str, list[Any]]]
    site: Site
    measurement: MeasurementOptions


def read_settings(path: Path) -> Settings:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE_BYTES)
        if len(content) == _LARGEST_FILE_BYTES:
            raise InputError("a campaign's file may have 1 MB")
        is_utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        given = _CAMPAIGN("", tomllib.loads("\n".join(text.splitlines())))
        if "size" not in given.get("dimensions", {}):
            raise InputError("dimensions.size is missing")
        site = given.get("site", {})
        is_local = site.get("scheduler", "local") == "local"
        if not is_local and "cores_per_node" not in site:
            raise InputError("site.cores_per_node is missing")
        measurement = MeasurementOptions.from_fields(given.get("measurement", {}))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeError, InputError, HarnessError) as error:
        raise InputError(f"{path}: {error}") from None
    folder = os.path.expanduser(given.get("directory", f"{path.stem}.campaign"))  # noqa: PTH111
    return Settings(
        given.get("name", path.stem),
        path,
        path.resolve().parent / folder,
        given["dimensions"],
        given.get("exclude", []),
        Site(**{"oversubscribe": is_local} | site),
        measurement,
    )


def _suggest(word: str, valid: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), valid, 1, 0.4)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(valid)}"


def _table(checks: Mapping[str, Check]) -> Check:
    def check(key: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise InputError(f"{key} must be a table, not {value!r}")
        prefix = f"{key}." if key else ""
        for name in value.keys() - checks.keys():
            raise InputError(f"there is no key {prefix}{name}; {_suggest(name, checks)}")
        return {name: checks[name](prefix + name, item) for name, item in value.items()}

    return check


def _several(
    check_one: Check, kind: Callable[[Any], Any] = list, may_be_empty: bool = False
) -> Check:
    """One value stands for a list of one."""

    def check(key: str, value: Any) -> Any:
        if value == [] and not may_be_empty:
            raise InputError(f"{key} is empty; give it a value, or leave it out")
        return kind(
            check_one(key, item) for item in (value if isinstance(value, list) else [value])
        )

    return check


def _typed(*types: type, wanted: str) -> Check:
    def check(key: str, value: Any) -> Any:
        if type(value) not in types:
            raise InputError(f"{key} must be {wanted}, not {value!r}")
        return value

    return check


def _choice(*valid: str) -> Check:
    def check(key: str, value: Any) -> str:
        if str(value).lower() not in valid:
            raise InputError(f"{key} cannot be {value!r}; {_suggest(str(value), valid)}")
        return str(value).lower()

    return check


def _count(least: int, most: int = 10**8, *words: str) -> Check:
    def check(key: str, value: Any) -> int | str:
        if isinstance(value, str) and words:
            return str(_choice(*words)(key, value))
        if type(value) is not int or not least <= value <= most:
            raise InputError(
                f"{key} must be a whole number from {least} to {most:,}, not {value!r}"
            )
        return value

    return check


def _line(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value or re.search(r"[\x00-\x08\x0a-\x1f]", value):
        raise InputError(f"{key} must be one line of text, not {value!r}")
    return value


def _condition(key: str, value: Any) -> float | None:
    return None if value == "random" else float(_number(key, value))


def _wall_seconds(key: str, value: Any) -> int:
    match = re.fullmatch(r"(?:(\d{1,3})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", str(value))
    parts = zip(match.groups() if match else (), (86400, 3600, 60, 1), strict=False)
    if not (seconds := sum(int(part or 0) * unit for part, unit in parts)):
        raise InputError(f'{key} must be a time such as "01:30:00", not {value!r}')
    return seconds


_number = _typed(int, float, wanted="a number")
_lines = _several(_line, tuple, may_be_empty=True)
_DIMENSIONS = {
    "solver": _several(_choice(*SOLVERS)),
    "kernel": _several(_choice(*KERNEL_NAMES)),
    "size": _several(_count(1)),
    "compute_ranks": _several(_count(1, 10**6)),
    "nodes": _several(_count(1, 10**6, "fewest")),
    "precision": _several(_choice(*PRECISIONS)),
    "tolerance": _several(_count(0, 64)),
    "faults": _several(_count(0, 10**4, "tolerance")),
    "placement": _several(_choice("fill", "span")),
    "condition": _several(_condition),
    "block": _several(_count(1, 10**8, "auto")),
    "checkpoint_every": _several(_count(1, 10**8, "auto")),
}
_SITE = {
    "scheduler": _choice("local", "slurm", "pbs", "lsf"),
    "launcher": _choice("openmpi", "mpich", "srun"),
    **dict.fromkeys(("launcher_options", "directives", "setup"), _lines),
    **dict.fromkeys(("cores_per_node", "sockets_per_node", "window"), _count(1, 10_000)),
    **dict.fromkeys(("queue", "account"), _line),
    "oversubscribe": _typed(bool, wanted="true or false"),
    "wall_time": _wall_seconds,
    "submit_retries": _count(0, 10**6),
}
_MEASUREMENT = {
    **{option.name: _number for option in fields(MeasurementOptions)},
    **dict.fromkeys(("events", "meters"), _lines),
    **dict.fromkeys(("counter_source", "meter_command"), _line),
}
_CAMPAIGN = _table(
    {
        "name": _line,
        "directory": _line,
        "dimensions": _table(_DIMENSIONS | {"repetitions": _count(1)}),
        "exclude": _several(_table(_DIMENSIONS), may_be_empty=True),
        "site": _table(_SITE),
        "measurement": _table(_MEASUREMENT),
    }
)
