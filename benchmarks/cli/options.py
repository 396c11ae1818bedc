"""Options and value types that several commands share."""

import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from datetime import datetime
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any

import click

from solvemeter.harness.storage.atomic import require_writable
from solvemeter.harness.storage.configuration import COUNTER_SOURCES, METERS, MeasurementOptions
from solvemeter.solvers.errors import InputError

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

PATH = click.Path(path_type=Path, readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
force_option = click.option("--force", is_flag=True, help="Replace what exists.")


def output_option(help_text: str, required: bool = False) -> Decorator:
    return click.option("-o", "--output", type=PATH, required=required, help=help_text)


def choice(*choices: str) -> "click.Choice[str]":
    return click.Choice(choices, case_sensitive=False)


def grid(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*[x×]\s*(\d{1,9})\s*", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a grid; write PxQ, such as 2x3")
    return int(match[1]), int(match[2])


def size_or_share(text: str) -> int | float:
    """A size, or as a float a share of memory."""
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else int(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither a whole number nor a share such as 60%") from None


def names(text: str) -> tuple[str, ...]:
    listed = (name.strip() for name in text.split(","))
    return tuple(dict.fromkeys(name for name in listed if name and name.lower() != "none"))


def fresh_name(stem: str, suffix: str = ".h5") -> Path:
    stamp = f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path(f"{stamp}{f'-{n}' if n > 1 else ''}{suffix}") for n in count(1))
    return next(path for path in candidates if not path.exists())


def require_output(output: Path, force: bool, inputs: Iterable[Path]) -> None:
    require_not_input(output, inputs)
    require_writable(output, force)


def require_not_input(output: Path, inputs: Iterable[Path]) -> None:
    if output.resolve() in map(Path.resolve, inputs):
        raise InputError(f"{output} is also an input; give the output a name of its own")


def stacked(*decorators: Decorator) -> Decorator:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _as_measurement(command: Command) -> Command:
    @wraps(command)
    def gathered(**options: Any) -> Any:
        given = {field.name: options.pop(field.name, None) for field in fields(MeasurementOptions)}
        chosen = {name: value for name, value in given.items() if value is not None}
        return command(measurement=MeasurementOptions(**chosen), **options)

    return gathered


counter_options = stacked(
    click.option("--events", type=names, metavar="A,B", help="Counters, by their PAPI names."),
    click.option("--counter-source", type=choice(*COUNTER_SOURCES), help="[default: auto]"),
)
idle_option = click.option(
    "--idle", "idle_seconds", type=float, metavar="SECONDS", help="Measure idle power first."
)
#: The command receives these, and the counter and idle options, as one `measurement`.
meter_options = stacked(
    click.option(
        "--meters",
        "--meter",
        type=names,
        metavar="A,B",
        help=f"Any of {', '.join(METERS)}; or none.  [default: all that are found]",
    ),
    click.option("--meter-command", metavar="COMMAND", help="Prints lines such as 'node 412 W'."),
    click.option(
        "--sample-interval",
        "sample_seconds",
        type=float,
        metavar="SECONDS",
        help=f"[default: {MeasurementOptions.sample_seconds}]",
    ),
    click.option(
        "--watts-per-core",
        type=float,
        help=f"For estimates without a meter.  [default: {MeasurementOptions.watts_per_core:g}]",
    ),
    _as_measurement,
)
