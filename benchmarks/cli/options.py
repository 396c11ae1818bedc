"""The option with which a user lets a model speak for another implementation or machine.

Options and value types that several commands share.
"""

import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial, wraps
from itertools import count
from pathlib import Path
from typing import Any

import click
from msgspec import Struct, inspect

from solvemeter.errors import HarnessError, InputError
from solvemeter.harness.launch.launched import launched_rank
from solvemeter.harness.records.configuration import (
    MeasurementOptions,
    NodeChoice,
    PowerLimits,
    parse_grid,
)
from solvemeter.harness.records.settings import Declaration, Flag, declarations, settings_from
from solvemeter.harness.storage.input_files import identity_of, is_inside, paths_named_in
from solvemeter.harness.storage.output import Output, claiming, lock_of, require_not_input
from solvemeter.harness.storage.run_file import read_run

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

PATH = click.Path(path_type=Path, readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
force_option = click.option("--force", is_flag=True, help="Replace what exists.")
application_option = click.option(
    "--application", metavar="NAME", help="Whose bursts these are.  [default: by the file's name]"
)


def output_option(help_text: str, required: bool = False) -> Decorator:
    return click.option("-o", "--output", type=PATH, required=required, help=help_text)


def claim(path: Path, force: bool, inputs: Iterable[Path], least_bytes: int = 1) -> Output:
    """Claim an output until the command ends. An output that is one of the inputs is refused."""
    require_not_input(path, inputs)
    return click.get_current_context().with_resource(claiming(path, force, least_bytes))


def inputs_of_measurement(
    output: Path, settings: MeasurementOptions, words: Sequence[str] = ()
) -> list[Path]:
    """Return what a measurement may read: whatever `words` and the meter's command name.

    A folder among them may be where the command writes. So it counts only if the output would
    replace a file in it that is not an earlier measurement.
    """
    if identity_of(output) is None:
        return []  # A new file replaces nothing.
    named = paths_named_in([*words, settings.meter_command or "", "/dev/stdin"])
    files = [path for path in named if path.is_file()]
    folders = [path for path in named if is_inside(output, path)]
    return files + folders if folders and not _is_measurement(output) else files


def _is_measurement(path: Path) -> bool:
    with suppress(HarnessError):
        return read_run(path).kind in ("command", "traced", "monitor")
    return False


def number_between(least: float, most: float) -> Callable[[str], float]:
    """Click's own range lets NaN through."""

    def number(text: str) -> float:
        if not least <= (value := float(text)) <= most:
            raise ValueError(f"{text} is not from {least:g} to {most:g}")
        return value

    return number


FIGURE_FORMATS = ("png", "pdf", "svg")
figure_width_option = click.option(
    "--figure-width",
    "width_inches",
    type=number_between(3, 20),
    metavar="INCHES",
    help="Lay out saved figures for print at this width, with 7 pt text. By default PDF and SVG "
    "fill a journal's column of 3.5 inches, and PNG is laid out for a screen.",
)


def plot_options(subject: str) -> Decorator:
    """Return the options `--plot` and `--figure-width`, for a command that can plot `subject`."""
    help_text = f"Plot {subject} in this PNG, PDF or SVG file."
    plot_option = click.option("--plot", type=PATH, metavar="FILE", help=help_text)
    return lambda command: plot_option(figure_width_option(command))


def claim_plot(plot: Path | None, force: bool, inputs: Iterable[Path]) -> Output | None:
    if plot and plot.suffix[1:].lower() not in FIGURE_FORMATS:
        raise InputError("--plot needs a name that ends in .png, .pdf or .svg")
    return claim(plot, force, inputs) if plot else None


def name_and_value(text: str, form: str = "NAME=VALUE") -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not {form}")
    return name.strip(), value.strip()


where_option = click.option(
    "--where",
    type=lambda text: name_and_value(text, "COLUMN=VALUE"),
    multiple=True,
    metavar="COLUMN=VALUE",
    help="Only such jobs. Repeatable; values of one column are alternatives.",
)


def choice(*choices: str) -> "click.Choice[str]":
    return click.Choice(choices, case_sensitive=False)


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
    return next(path for path in candidates if not path.exists() and _reserve(path))


def _reserve(path: Path) -> bool:
    """The jobs of an array may start within one second. The claim takes over this empty lock."""
    if launched_rank() > 0:
        return True
    try:
        lock_of(path).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)  # The claim reports any other.
    click.get_current_context().call_on_close(partial(lock_of(path).unlink, missing_ok=True))
    return True


def stacked(*decorators: Decorator) -> Decorator:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


#: The command gets the fields of a `Tariff`.
tariff_options = stacked(
    click.option(
        "--carbon-intensity",
        "carbon_grams_per_kwh",
        type=number_between(0, 1e6),
        metavar="GRAMS",
        help="Of CO₂ for a kWh.",
    ),
    click.option(
        "--price",
        "price_per_kwh",
        type=number_between(0, 1e9),
        metavar="AMOUNT",
        help="Of a kWh, in any currency.",
    ),
)


def click_type(declared: Declaration) -> Any:
    kind = declared.kind
    if isinstance(kind, inspect.LiteralType):
        return choice(*map(str, kind.values))
    return _PARSERS[type(kind)]


def flags_of(
    record: type[Struct], without: Collection[str] = (), argument: str = "settings", **parsers: Any
) -> Decorator:
    """An option for each field that has a `Flag`. The command gets one record, as `argument`."""
    declared = {n: d for n, d in declarations(record).items() if d.flag and n not in without}

    def option(name: str, field: Declaration) -> Decorator:
        flag = field.flag or Flag()
        if isinstance(field.kind, inspect.BoolType):
            return click.option(*field.flags, name, is_flag=True, help=flag.help)
        parser = parsers.get(name, str if flag.is_repeated else click_type(field))
        has_default = field.default and not isinstance(field.default, tuple)
        text = flag.help + (f"  [default: {field.default}]" if has_default else "")
        settings = {"type": parser, "multiple": flag.is_repeated, "metavar": flag.metavar}
        return click.option(*field.flags, name, help=text, **settings)

    def gather(command: Command) -> Command:
        @wraps(command)
        def with_record(**values: Any) -> Any:
            given = {name: v for name in declared if (v := values.pop(name)) is not None}
            if isinstance(given.get("size"), float):
                given["memory_share"] = given.pop("size")
            settings = settings_from(record, given, lambda n: declarations(record)[n].flags[0])
            return command(**{argument: settings}, **values)

        return with_record

    # A record's own fields come before those that it inherits.
    inherited = getattr(record.__base__, "__struct_fields__", ())
    ordered = sorted(declared.items(), key=lambda item: item[0] in inherited)
    return stacked(*(option(*item) for item in ordered), gather)


_PARSERS: dict[type, Any] = {
    **{inspect.StrType: str, inspect.IntType: int, inspect.FloatType: float},
    **{inspect.TupleType: parse_grid, inspect.VarTupleType: names},
}


def _with_node_choice(command: Command) -> Command:
    @wraps(command)
    def gathered(nodes: int | None, node_launcher: list[str] | None, **values: Any) -> Any:
        choice = NodeChoice(nodes, node_launcher or (), values.pop("limits"))
        return command(nodes=choice, **values)

    return gathered


#: Of the commands that run one of the user's. They get a `NodeChoice`, as `nodes`.
command_options = stacked(
    click.option("--nodes", type=click.IntRange(1), help="[default: all of the allocation]"),
    click.option(
        "--node-launcher",
        type=shlex.split,
        metavar="COMMAND",
        help="Starts one process on each node.  [default: srun or mpiexec]",
    ),
    flags_of(PowerLimits, argument="limits"),
    force_option,
    json_option,
    click.argument("words", nargs=-1, required=True, metavar="-- COMMAND..."),
    _with_node_choice,
)


stand_in_option = click.option(
    "--stand-in",
    metavar="SOURCE",
    help="Apply the model to another implementation or machine than this one, its source.",
)
