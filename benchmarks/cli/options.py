"""The options, value parsers and output checks that several commands share."""

import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial, wraps
from itertools import count
from pathlib import Path
from typing import Any

import click
from msgspec import Struct, inspect

from solvemeter.analysis.traces.span import Selection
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
from solvemeter.harness.storage.output import Output, lock_of, require_not_input, reserving
from solvemeter.harness.storage.run_file import read_run

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

PATH = click.Path(path_type=Path, readable=False)
FIGURE_FORMATS = ("png", "pdf", "svg")

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as one JSON document."
)
force_option = click.option("--force", is_flag=True, help="Replace output files that exist.")
application_option = click.option(
    "--application",
    metavar="NAME",
    help="The name of the application that the bursts come from. By default, the name that the "
    "file records is used, or else a name is taken from the file's name.",
)
stand_in_option = click.option(
    "--stand-in",
    metavar="SOURCE",
    help="Apply the model to an implementation or a machine that it was not trained on, which is "
    "refused by default. SOURCE must name the model's own source: c6enpls, the name of its CPU, "
    "or unknown. The refusal gives the value to use.",
)


def output_option(help_text: str, required: bool = False) -> Decorator:
    """Return the option `-o` or `--output`, with the given help text."""
    return click.option("-o", "--output", type=PATH, required=required, help=help_text)


def reserve_output(path: Path, force: bool, inputs: Iterable[Path], min_bytes: int = 1) -> Output:
    """Lock an output file's name until the command ends, and return the `Output` to write to.

    Raise an error if the file is one of `inputs`, if it exists and `force` is false, or if
    `min_bytes` cannot be written there.
    """
    require_not_input(path, inputs)
    return click.get_current_context().with_resource(reserving(path, force, min_bytes))


def inputs_of_measurement(
    output: Path, settings: MeasurementOptions, words: Sequence[str] = ()
) -> list[Path]:
    """Return the paths that a measured command may read, which its output must not replace.

    These are the files named in the command's `words` or in the meter command, and standard input.
    A named directory may be where the command writes. So a directory counts only if the output
    would replace a file in it that is not an earlier measurement. The list is empty if `output`
    does not exist yet.
    """
    if identity_of(output) is None:
        return []  # A new file replaces nothing.
    named = paths_named_in([*words, settings.meter_command or "", "/dev/stdin"])
    files = [path for path in named if path.is_file()]
    folders = [path for path in named if is_inside(output, path)]
    return files + folders if folders and not _is_measurement(output) else files


def _is_measurement(path: Path) -> bool:
    """Return whether a file is the output of `measure`, `trace` or `monitor`."""
    with suppress(HarnessError):
        return read_run(path).kind in ("command", "traced", "monitor")
    return False


def number_between(low: float, high: float, unit: str = "") -> Callable[[str], float]:
    """Return a parser for a number from `low` to `high`. Unlike Click's range, it rejects NaN."""

    def number(text: str) -> float:
        with suppress(ValueError):
            if low <= (value := float(text)) <= high:
                return value
        raise ValueError(f"{text} is not a number{unit and f' of {unit}'} from {low:g} to {high:g}")

    return number


def figure_width_option(flag: str, parameter: str) -> Decorator:
    """Return the option `--figure-width`, which is refused unless the option `flag` is given too.

    `flag` says where figures are saved, and `parameter` is its name in the command's function. It
    must be eager, so that it is parsed first.
    """

    def require_a_figure(context: click.Context, _: click.Parameter, inches: float | None) -> Any:
        if inches and not isinstance(context.params.get(parameter), Path):
            raise InputError(f"--figure-width applies to saved figures, so it needs {flag}")
        return inches

    return click.option(
        "--figure-width",
        "width_inches",
        type=number_between(3, 20, "inches"),
        callback=require_a_figure,
        metavar="INCHES",
        help="Lay out saved figures for print at this width, with 7 pt text. By default PDF and "
        "SVG fill a journal's column of 3.5 inches, and PNG is laid out for a screen.",
    )


def plot_options(subject: str) -> Decorator:
    """Return the options `--plot` and `--figure-width`, for a command that can plot `subject`."""
    help_text = f"Plot {subject} in this PNG, PDF or SVG file. By default nothing is plotted."
    plot_option = click.option("--plot", type=PATH, metavar="FILE", is_eager=True, help=help_text)
    return lambda command: plot_option(figure_width_option("--plot", "plot")(command))


def reserve_plot(plot: Path | None, force: bool, inputs: Iterable[Path]) -> Output | None:
    """Lock the output of `--plot` as `reserve_output` does, or return None if `plot` is None.

    Raise `InputError` if its name does not end in .png, .pdf or .svg.
    """
    if plot and plot.suffix[1:].lower() not in FIGURE_FORMATS:
        raise InputError("--plot needs a name that ends in .png, .pdf or .svg")
    return reserve_output(plot, force, inputs) if plot else None


def name_and_value(text: str, form: str = "NAME=VALUE") -> tuple[str, str]:
    """Split text such as "size=100" at its first "=" into a name and a value.

    Raise `ValueError` if there is no "=". `form` is the syntax that its message quotes.
    """
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not {form}")
    return name.strip(), value.strip()


where_option = click.option(
    "--where",
    type=lambda text: name_and_value(text, "COLUMN=VALUE"),
    multiple=True,
    metavar="COLUMN=VALUE",
    help="Use only the jobs that have this value in this column of the job table. Repeat the "
    "option to add conditions; several values for one column are alternatives. By default there "
    "is no filter.",
)


def choice(*choices: str) -> "click.Choice[str]":
    """Return a Click type that accepts one of these words, in upper or lower case."""
    return click.Choice(choices, case_sensitive=False)


def size_or_fraction(text: str) -> int | float:
    """Parse `--size` as an int, or as a float fraction of memory for text such as "60%"."""
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else int(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is neither a whole number nor a percentage such as 60%"
        ) from None


def name_list(text: str) -> tuple[str, ...]:
    """Parse a comma-separated list of names, dropping duplicates and the word "none"."""
    listed = (name.strip() for name in text.split(","))
    return tuple(dict.fromkeys(name for name in listed if name and name.lower() != "none"))


def fresh_name(stem: str, suffix: str = ".h5") -> Path:
    """Return an unused path of the form STEM-DATE-TIME plus `suffix`, locked against other runs.

    The path is in the current directory, and gets a number if the name is taken.
    """
    stamp = f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path(f"{stamp}{f'-{n}' if n > 1 else ''}{suffix}") for n in count(1))
    return next(path for path in candidates if not path.exists() and _lock_name(path))


def _lock_name(path: Path) -> bool:
    """Create the lock file for an output name, and return False if another process already has.

    The jobs of an array may start within the same second, and so try the same name. The lock file
    is empty, and is taken over when the output is reserved. It is removed when the command ends.
    Ranks other than 0 create nothing, and return True.
    """
    if launched_rank() > 0:
        return True
    try:
        lock_of(path).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)  # Reserving it reports other errors.
    click.get_current_context().call_on_close(partial(lock_of(path).unlink, missing_ok=True))
    return True


def stacked(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, as if they were written above a function in this order."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


#: The options `--carbon-intensity` and `--price`, which arrive as the fields of a `Tariff`.
def _with_selection(command: Command) -> Command:
    """Wrap a command so that it gets --phase, --from and --to as one `Selection`."""

    @wraps(command)
    def with_selection(
        phase: str | None, start: float | None, end: float | None, **given: Any
    ) -> Any:
        if start is not None and end is not None and end <= start:
            raise InputError(f"--to {end:g} must be later than --from {start:g}")
        return command(selection=Selection(phase, start, end), **given)

    return with_selection


_moment = number_between(0, 1e9, "seconds")
selection_options = stacked(
    click.option(
        "--phase",
        metavar="NAME",
        help="Analyse only this phase. By default, the span of the run's efficiencies is analysed.",
    ),
    click.option(
        "--from",
        "start",
        type=_moment,
        metavar="SECONDS",
        help="Analyse only the time after this, counted from the start of the run.",
    ),
    click.option(
        "--to", "end", type=_moment, metavar="SECONDS", help="Analyse only the time before this."
    ),
    _with_selection,
)

tariff_options = stacked(
    click.option(
        "--carbon-intensity",
        "carbon_grams_per_kwh",
        type=number_between(0, 1e6),
        metavar="GRAMS",
        help="The grams of CO₂ emitted per kWh, from which each job's emissions are computed. By "
        "default, emissions are not shown.",
    ),
    click.option(
        "--price",
        "price_per_kwh",
        type=number_between(0, 1e9),
        metavar="AMOUNT",
        help="The price of one kWh in any currency, from which each job's cost is computed. By "
        "default, costs are not shown.",
    ),
)


_PARSERS: dict[type, Any] = {
    **{inspect.StrType: str, inspect.IntType: int, inspect.FloatType: float},
    **{inspect.TupleType: parse_grid, inspect.VarTupleType: name_list},
}


def click_type(declared: Declaration) -> Any:
    """Return the Click type or parser for the values of a declared setting."""
    kind = declared.kind
    if isinstance(kind, inspect.LiteralType):
        return choice(*map(str, kind.values))
    return _PARSERS[type(kind)]


def flags_of(
    record: type[Struct],
    without: Collection[str] = (),
    argument: str = "settings",
    help_texts: Mapping[str, str] | None = None,
    **parsers: Any,
) -> Decorator:
    """Return a decorator that gives a command an option for each field of `record` with a `Flag`.

    The command receives the validated values as one record, in its parameter named by `argument`.
    The fields in `without` get no option. `help_texts` and `parsers` replace the declared help text
    and the parser of the fields that they name.
    """
    declared = {n: d for n, d in declarations(record).items() if d.flag and n not in without}

    def option(name: str, field: Declaration) -> Decorator:
        flag = field.flag or Flag()
        text = (help_texts or {}).get(name, flag.help)
        if isinstance(field.kind, inspect.BoolType):
            return click.option(*field.flags, name, is_flag=True, help=text)
        parser = parsers.get(name, str if flag.is_repeated else click_type(field))
        if field.default is not None and not isinstance(field.default, tuple):
            text += f"  [default: {field.default}]"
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


def _with_node_choice(command: Command) -> Command:
    """Wrap a command so that it receives its node options and power limits as one `NodeChoice`.

    It arrives in the parameter `nodes`.
    """

    @wraps(command)
    def gathered(nodes: int | None, node_launcher: list[str] | None, **values: Any) -> Any:
        choice = NodeChoice(nodes, node_launcher or (), values.pop("limits"))
        return command(nodes=choice, **values)

    return gathered


#: The options that `measure` and `trace` share. The command receives a `NodeChoice` as `nodes`, and
#: the user's command line as `words`.
command_options = stacked(
    click.option(
        "--nodes",
        type=click.IntRange(1),
        metavar="COUNT",
        help="The number of nodes to meter. By default, these are all nodes of the batch "
        "allocation or, outside one, the hosts that the command's mpiexec is given.",
    ),
    click.option(
        "--node-launcher",
        type=shlex.split,
        metavar="COMMAND",
        help="A command that starts one process on each node, which is used to start the agents "
        "that sample the nodes. By default, srun or mpiexec is used.",
    ),
    flags_of(PowerLimits, argument="limits"),
    force_option,
    json_option,
    click.argument("words", nargs=-1, required=True, metavar="-- COMMAND..."),
    _with_node_choice,
)
