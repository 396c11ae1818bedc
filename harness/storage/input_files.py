"""Finding the files that a command reads, so that its output replaces none of them.

Files are compared by device and inode, so links and different spellings of a path do not matter.
"""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import h5py

from solvemeter.harness.storage import checksums
from solvemeter.hdf5_files import open_for_reading

#: The environment variables that list the directories in which HDF5 looks for linked files.
_HDF5_PREFIX_VARIABLES = ("HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX", "HDF5_EXTFILE_PREFIX")
#: These characters may end a file's name within a word, as in --in=FILE or FILE:DATASET.
_SEPARATORS = re.compile(r"""[\s=,:;<>|&()@'"`]+""")
_HDF5_ERRORS = (OSError, KeyError, RuntimeError, ValueError)

Identity = tuple[int, int]


def real_path(path: Path) -> Path:
    """Resolve a path's symbolic links and `..`. Unlike `Path.resolve`, accept a loop of links."""
    return Path(os.path.realpath(path))


def identity_of(path: Path) -> Identity | None:
    """Return the device and inode of a file or directory, or None if it does not exist."""
    try:
        status = real_path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def is_same_file(first: Path, second: Path) -> bool:
    """Return whether two names lead to one file, which need not exist yet."""
    if identity := identity_of(first):
        return identity == identity_of(second)
    first, second = real_path(first), real_path(second)
    return first.name == second.name and is_same_file(first.parent, second.parent)


def is_inside(path: Path, folder: Path) -> bool:
    """Return whether `path`, or the file that it links to, lies at any depth in a directory."""
    identity, home = identity_of(folder), real_path(path.parent)
    parents = {home, *home.parents, *real_path(path).parents}
    return identity is not None and identity in map(identity_of, parents)


def files_read_through(path: Path) -> Iterator[Path]:
    """Yield an input path, and every file that reading it may involve.

    For a directory that is all of its content. For an HDF5 file it is all the files that it links
    to. A path that does not exist yields nothing.
    """
    is_folder = os.path.isdir(path)  # noqa: PTH112, as Path.is_dir may raise.
    waiting, seen = [path], set[Identity]()
    while waiting:
        current = waiting.pop()
        identity = identity_of(current)
        if identity is None or identity in seen:
            continue
        seen.add(identity)
        yield current
        with suppress(OSError, ValueError):  # The input's own reader reports what is unreadable.
            if is_folder:
                waiting += current.iterdir()
            elif current.is_file():
                waiting += _linked_files(current)


def paths_named_in(words: Iterable[str]) -> list[Path]:
    """Return the existing files and directories that the words of a command line name.

    A name may be a whole word, a program on the PATH, the value of an option (`--in=FILE` or
    `-iFILE`), an item of a list, or a word of a script for `sh -c`.
    """
    names = dict.fromkeys(name for word in words for name in _possible_names(word) if name)
    programs = filter(None, map(shutil.which, names))
    return [path for path in map(Path, [*names, *programs]) if identity_of(path)]


def without_output(command: Sequence[str], output: Path) -> tuple[str, ...] | None:
    """Return the command with "OUTPUT" for each argument that names `output`; None if none does.

    Repetitions of a job are saved under different names, so that argument must not count as a
    setting of the job.

    >>> without_output(["heat.py", "mesh/1.h5", "--save=runs/1.h5"], Path("runs/1.h5"))
    ('heat.py', 'mesh/1.h5', '--save=OUTPUT')
    """

    def replaced(word: str) -> str:
        option, sign, value = word.partition("=")
        if real_path(Path(word)) == real_path(output):
            return "OUTPUT"
        return f"{option}=OUTPUT" if sign and real_path(Path(value)) == real_path(output) else word

    words = (*command[:1], *map(replaced, command[1:]))
    return None if words == tuple(command) else words


def _possible_names(word: str) -> Iterator[str]:
    """Yield every part of a command-line word that could be a file name."""
    parts = [word]
    with suppress(ValueError):  # A word with an unpaired quote is no script.
        parts += shlex.split(word)
    for part in parts:
        value = part.partition("=")[2]
        for text in (part, value, part[2:] if part.startswith("-") else ""):
            yield text
            yield text.rpartition(":")[0]
            yield from _SEPARATORS.split(text)


def _linked_files(path: Path) -> list[Path]:
    """Return the files that hold an HDF5 file's external links, virtual and external datasets."""
    # HDF5 may hang on a damaged file, so a file that fails its checksums is not opened.
    if not h5py.is_hdf5(path) or checksums.is_broken(path):
        return []
    names: list[str] = []

    def collect(name: str, link: object) -> None:
        with suppress(*_HDF5_ERRORS):  # Skip an unreadable object, and check the others.
            if isinstance(link, h5py.ExternalLink):
                names.append(link.filename)
            elif isinstance(link, h5py.HardLink) and isinstance(node := file[name], h5py.Dataset):
                names.extend(_storage_names(node))

    with suppress(*_HDF5_ERRORS), open_for_reading(path) as file:
        file.visititems_links(collect)
    return [found for name in set(names) for found in _places_searched(name, path)]


def _storage_names(dataset: h5py.Dataset) -> list[str]:
    """Return the names of the other files that hold a virtual or external dataset's data."""
    if not dataset.is_virtual:
        return [name for name, _, _ in dataset.external or ()]
    properties = dataset.id.get_create_plist()
    names = map(properties.get_virtual_filename, range(properties.get_virtual_count()))
    return [name.replace("%%", "%") for name in names if name != "."]


def _places_searched(name: str, parent_file: Path) -> Iterator[Path]:
    """Yield every file to which HDF5 may resolve a file name that is stored in `parent_file`."""
    folders = [Path(), parent_file.parent, real_path(parent_file).parent]
    for variable in _HDF5_PREFIX_VARIABLES:
        prefixes = os.environ.get(variable, "").replace("${ORIGIN}", str(parent_file.parent))
        folders += map(Path, prefixes.split(":"))
    # A virtual dataset may name a series of files, with %b for their numbers.
    pattern = Path(glob.escape(name).replace("%b", "*"))
    if pattern.is_absolute():
        if found := list(Path("/").glob(str(pattern.relative_to("/")))):
            yield from found
            return
        pattern = Path(pattern.name)
    for folder in dict.fromkeys(folders) if pattern.name else ():
        yield from folder.glob(str(pattern))
