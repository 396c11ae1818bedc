"""Generate the manual's references of the commands and of the Python API from the code.

The pages are committed, so that they can be read without building the site. `make docs` runs this
script, and a test fails if the pages are out of date.
"""

import inspect
from collections.abc import Iterator
from pathlib import Path
from textwrap import indent
from typing import Any

import click
import griffe

import solvemeter
from solvemeter.benchmarks.cli.main import solvemeter as command_line

DIRECTORY = Path(__file__).parents[1] / "reference"
#: Only solvemeter itself calls these methods of the public classes.
_HIDDEN = {
    "DistributedSystem.transposed_positions",
    "DistributedSystem.transposed_share",
    "Factors.__init__",
}
_COMMANDS_OPENING = """# Commands

This page is generated from the output of `solvemeter COMMAND --help`. The exit codes and the rules
that all commands share are in [Results, exit codes and environment variables](results.md)."""
_API_OPENING = """# Python API

This page is generated from the docstrings. Its names are the whole public API. Import them from
`solvemeter` itself, because the submodules may change in any release. The guides to
[solving](../how-to/solve-from-python.md), [measuring](../how-to/measure-from-python.md) and
[analysing](../how-to/analyse-results.md) show them in use."""


def pages() -> dict[str, str]:
    """Return the text of each generated page, by its file name."""
    root = click.Context(command_line, info_name="solvemeter", terminal_width=100)
    names = sorted(solvemeter.__all__, key=lambda name: (name.endswith("Error"), name.lower()))
    api = (text.strip() for name in names for text in _describe(name, getattr(solvemeter, name)))
    return {
        "commands.md": "\n\n".join([_COMMANDS_OPENING, *_help_of(root)]) + "\n",
        "api.md": "\n\n".join([_API_OPENING, *api]) + "\n",
    }


def _help_of(context: click.Context) -> Iterator[str]:
    """Yield a section with the help of a command, and one for each of its subcommands."""
    yield f"## {context.command_path}"
    yield f"```text\n{context.get_help()}\n```"
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if (command := group.get_command(context, name)) and not command.hidden:
                yield from _help_of(click.Context(command, context, name))


def _describe(name: str, thing: Any) -> Iterator[str]:
    """Yield the paragraphs about a function or a class, and about the class's methods."""
    yield f"{'###' if '.' in name else '##'} {name}"
    if callable(thing) and not name.endswith("Error") and f"{name}.__init__" not in _HIDDEN:
        yield f"```python\n{_call_of(name, thing)}\n```"
    docstring = griffe.Docstring(inspect.getdoc(thing) or "")
    for section in docstring.parse("numpy", warnings=False):
        yield from _paragraphs_of(section)
    if inspect.isclass(thing):
        for member_name, member in vars(thing).items():
            is_method = inspect.isfunction(member) or isinstance(member, property)
            full_name = f"{name}.{member_name}"
            if is_method and member.__doc__ and member_name[0] != "_" and full_name not in _HIDDEN:
                yield from _describe(full_name, member)


def _call_of(name: str, thing: Any) -> str:
    """Return a signature without its annotations, since the docstring gives the types."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _paragraphs_of(section: griffe.DocstringSection) -> Iterator[str]:
    if isinstance(section, griffe.DocstringSectionText):
        yield section.value
        return
    yield f"**{section.title or section.kind.value.capitalize()}**"
    if isinstance(section, griffe.DocstringSectionAdmonition):
        yield section.value.description
    elif isinstance(section, griffe.DocstringSectionExamples):
        for kind, text in section.value:
            yield f"```pycon\n{text}\n```" if kind.value == "examples" else text
    else:
        yield "\n".join(map(_list_item, section.value))


def _list_item(entry: Any) -> str:
    """Format a parameter, an attribute, a returned value or an exception."""
    name = getattr(entry, "name", "")
    kind = f" ({entry.annotation})" if name and entry.annotation else ""
    return f"- `{name or entry.annotation}`{kind}: {indent(entry.description, '    ').lstrip()}"


if __name__ == "__main__":
    for file_name, text in pages().items():
        (DIRECTORY / file_name).write_text(text)
