"""A group of commands that imports each of them only when it is used."""

import keyword
from collections.abc import Collection, Mapping
from importlib import import_module
from typing import Any

import click


class LazyGroup(click.Group):
    """A Click group whose subcommands are the modules `commands/PREFIXNAME.py`.

    An MPI rank therefore never loads the analysis libraries, nor a replay the models. `summaries`
    has each subcommand's line in the help, and the help does not list those that are `hidden`.
    """

    def __init__(
        self,
        summaries: Mapping[str, str],
        prefix: str = "",
        hidden: Collection[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._summaries, self._prefix, self._hidden = summaries, prefix, hidden

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self._summaries)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in (*self._summaries, *self._hidden):
            return None
        module = self._prefix + name + "_" * keyword.iskeyword(name)
        return import_module(f"{__package__}.commands.{module}").command

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(self._summaries.items()))
