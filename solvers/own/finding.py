"""Importing a user's solver from a file, a module or an installed package's entry point."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from contextlib import redirect_stdout, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

from solvemeter.errors import InputError
from solvemeter.solvers.distribution.mpi import without_starting_mpi

ENTRY_POINTS = "solvemeter.solvers"
FORMS = "FILE.py:NAME or MODULE:NAME"
_PACKAGE = Path(__file__).parents[2]


class Found(NamedTuple):
    """A user's function or class, with a hash of the file that defines it, if that can be read."""

    code: Any
    source_hash: str | None


def installed_names() -> list[str]:
    """Return the names of the solvers that installed packages offer, without importing them."""
    return sorted(entry_points(group=ENTRY_POINTS).names)


def is_file(name: str) -> bool:
    """Return whether a solver's name has the form FILE.py:NAME."""
    return name.rpartition(":")[0].endswith(".py")


def file_of(name: str) -> Path | None:
    """Return the FILE.py of a solver's name, or None if the name has another form."""
    return Path(name.rpartition(":")[0]) if is_file(name) else None


def with_absolute_file(name: str, folder: Path) -> str:
    """Return a solver's name with any relative FILE.py made absolute, starting from `folder`.

    A MODULE that is a file in the folder counts as that file.
    """
    place, _, attribute = name.rpartition(":")
    file = folder / os.path.expanduser(place if is_file(name) else f"{place}.py")  # noqa: PTH111
    return f"{file}:{attribute}" if is_file(name) or os.path.isfile(file) else name  # noqa: PTH113


def find_solver(name: str) -> Found:
    """Import the function or class that a name refers to, or raise `InputError`.

    The name is FILE.py:NAME, MODULE:NAME, or one of the `installed_names`. Whatever the import
    prints goes to standard error, since standard output may be a JSON document.
    """
    place, _, attribute = name.rpartition(":")
    try:
        with without_starting_mpi(), redirect_stdout(sys.stderr):
            if not place:
                code = entry_points(group=ENTRY_POINTS)[name].load()
            else:
                module = _import_file(Path(place)) if is_file(name) else _import_module(place)
                code = getattr(module, attribute, None)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"the solver {name} cannot be imported: {describe_error(error)}") from None
    if code is None:
        own = (n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__)
        raise InputError(f"{place} has no {attribute!r}; it defines {', '.join(own) or 'nothing'}")
    if not callable(code):
        raise InputError(f"the solver {name} is a {type(code).__name__}, not a function or a class")
    return Found(code, _hash_source(code, file_of(name)))


def describe_error(error: BaseException) -> str:
    """Return an exception as one line, with the innermost place in code that is not a library's."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith(("<", sys.prefix, sys.base_prefix))]
    own = [frame for frame in own if Path(frame.filename).is_absolute()]
    own = [frame for frame in own if not Path(frame.filename).is_relative_to(_PACKAGE)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{'' if isinstance(error, SyntaxError) else place}"


def _import_file(path: Path) -> Any:
    """Run a Python file as a module. As for a script, the modules beside it can be imported."""
    if not path.is_file():
        raise InputError(f"cannot read the solver from {path}: No such file")
    path = path.resolve()
    name = f"_solver_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    # Cached bytecode would hide an edit that keeps the file's length and its second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _import_module(name: str) -> Any:
    """Import a module that is installed, on PYTHONPATH, or else in the current directory."""
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _hash_source(code: Any, path: Path | None) -> str | None:
    with suppress(TypeError, OSError):
        return hashlib.sha256((path or Path(inspect.getfile(code))).read_bytes()).hexdigest()[:12]
    return None
