"""The argument by which a program was told where to save its `Session`.

Repetitions of a job are saved under different names, so that argument is not one of its settings.
"""

import os
from collections.abc import Sequence
from pathlib import Path

_PLACEHOLDER = "OUTPUT"


def without_output(command: Sequence[str], output: Path) -> list[str] | None:
    """Replace the path of `output` in a command's arguments. Return None if none has it.

    >>> without_output(["heat.py", "mesh/1.h5", "--save=runs/1.h5"], Path("/work/runs/1.h5"))
    ['heat.py', 'mesh/1.h5', '--save=OUTPUT']
    """
    arguments = command[1:]
    candidates = [*arguments, *(word.partition("=")[2] for word in arguments)]
    if not (spellings := [text for text in candidates if _names_only(text, output)]):
        return None
    # A shorter path that ends alike may be that of an input.
    spelling = max(spellings, key=lambda text: len(Path(text).parts))

    def replaced(word: str) -> str:
        option, _, value = word.partition("=")
        if value == spelling:
            return f"{option}={_PLACEHOLDER}"
        return _PLACEHOLDER if word == spelling else word

    return [command[0], *map(replaced, arguments)]


def _names_only(text: str, output: Path) -> bool:
    """Return whether a path names `output`, and no other file, from the folders above `output`.

    A run does not store its working directory, so each of those folders may have been it.
    """
    path = Path(*(part for part in Path(os.path.normpath(text)).parts if part != os.pardir))
    if path.name != output.name:
        return False
    folders = {*output.absolute().parents, *output.resolve().parents}
    named = {os.path.realpath(folder / path) for folder in folders}
    own = os.path.realpath(output)
    return own in named and not any(map(os.path.exists, named - {own}))
