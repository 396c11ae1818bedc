"""Finding the MPI library that a user's program is linked to, and the launcher that belongs to it.

Another installation's mpiexec does one of two things to a program. Open MPI's puts its own library
first on the library path, so the program runs on an MPI that it was not built for. A launcher of
another family cannot connect the processes, so each runs alone as rank 0.
"""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.allocation import user_launcher_command
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.reach import mpiexec_words
from solvemeter.harness.records.configuration import LaunchOptions

_LDD_LINE = re.compile(r"^\s*(libmpi(?:ch)?\.so\.\d+) => (?:not found|(.+) \(0x)", re.MULTILINE)
# The names of the library in Open MPI 2 and later, and in MPICH and the MPIs that share its ABI.
_VENDORS_BY_LIBRARY = {
    **dict.fromkeys(("libmpi.so.20", "libmpi.so.40"), ("openmpi",)),
    **dict.fromkeys(("libmpi.so.12", "libmpich.so.12"), ("mpich", "intel")),
}
# Debian installs several MPIs under one prefix, and gives each one's launcher a suffix.
_LAUNCHER_NAMES = ("mpiexec", "mpirun", "mpiexec.openmpi", "mpiexec.mpich")
_LDD_SECONDS, _MAX_PROGRAMS, _SCRIPT_BYTES = 10, 20, 2**16


@dataclass(frozen=True)
class Linkage:
    """A program, the name of the MPI library that it needs, and that library's file if found."""

    program: str
    name: str
    library: Path | None

    def own_launcher(self) -> str | None:
        """Return the launcher that was installed with the library, or None if there is none."""
        prefix = self._prefix()
        paths = (str(prefix / "bin" / name) for name in _LAUNCHER_NAMES) if prefix else ()
        launchers = (Launcher.find(program=[path]) for path in paths if shutil.which(path))
        vendors = _VENDORS_BY_LIBRARY[self.name]
        return next((each.program[0] for each in launchers if each.vendor in vendors), None)

    def conflict_with(self, launcher: Launcher) -> str | None:
        """Describe how a launcher would break the program, or return None if it should not.

        srun and Cray's PALS belong to no MPI, and so are trusted.
        """
        if launcher.vendor in ("srun", "pals"):
            return None
        path = Path(shutil.which(launcher.program[0]) or launcher.program[0]).absolute()
        linked = f"{self.program} is linked to {self.library or self.name}"
        if launcher.vendor not in _VENDORS_BY_LIBRARY[self.name]:
            return f"{linked}, but {path} is another MPI's, so each rank would run alone or fail"
        prefix = path.resolve().parents[1]
        places = (prefix.glob(f"{folder}/{self.name}") for folder in ("lib*", "lib/*-linux-*"))
        brought = next(chain(*places), None)
        if launcher.vendor != "openmpi" or not brought or brought.resolve() == self.library:
            return None
        # A site's launcher may be how the program is meant to find its library. A wheel's is not.
        if self.library or prefix == Path(sys.prefix).resolve():
            linked += "" if self.library else ", which is not on the library path"
            return f"{linked}, but {path} can make it load {brought} instead"
        return None

    def notes_on(self, launcher: Launcher) -> list[str]:
        """Return a note with the cause and the remedy if a launcher does not fit the program."""
        conflict = self.conflict_with(launcher)
        return [f"{conflict}; {self.remedy()}"] if conflict else []

    def remedy(self) -> str:
        if own := self.own_launcher():
            return f"start it with {own}"
        return "load the module of its MPI, and start it with that MPI's launcher"

    def _prefix(self) -> Path | None:
        """Return the directory into which the library's MPI was installed."""
        folders = self.library.parents if self.library else ()
        return next((each.parent for each in folders if each.name in ("lib", "lib64")), None)


def launcher_for(words: Sequence[str], options: LaunchOptions) -> tuple[Launcher, list[str]]:
    """Return the launcher for a user's program and its arguments, with notes for the user.

    That is the usual launcher, unless it belongs to another MPI than the program's. Then the
    program's own is used, and `InputError` is raised if there is none. A launcher from
    SOLVEMETER_MPIEXEC is always kept. So is the usual one for a script, which may change its
    environment before it starts a program.
    """
    launcher, linkage = Launcher.from_options(options), find_linkage(words)
    if linkage is None or user_launcher_command():
        linkage = linkage or _linkage_in_script(words)
        return launcher, linkage.notes_on(launcher) if linkage else []
    if not (conflict := linkage.conflict_with(launcher)):
        return launcher, []
    own = linkage.own_launcher()
    if not own or options.launcher not in (None, *_VENDORS_BY_LIBRARY[linkage.name]):
        raise InputError(f"{conflict}; {linkage.remedy()}, which SOLVEMETER_MPIEXEC can name")
    chosen = Launcher.find(options.launcher, [own, *options.launcher_options])
    return chosen, [f"{linkage.program} is started with {own}, the launcher of its own MPI"]


def notes_on_command(command: Sequence[str]) -> list[str]:
    """Return a note if a user's mpiexec command starts a program that belongs to another MPI.

    There is none if the command sets the ranks' library path, which is then the user's choice.
    """
    before = mpiexec_words(command)
    if not before or any("LD_LIBRARY_PATH" in word for word in command):
        return []
    words = command[len(before) :]
    linkage = find_linkage(words) or _linkage_in_script(words)
    return linkage.notes_on(Launcher.find(program=before[:1])) if linkage else []


def find_linkage(words: Sequence[str]) -> Linkage | None:
    """Return the first executable among a command's words that is linked to a known MPI library.

    A wrapper such as `env` or `numactl` may thus precede the program.
    """
    paths = dict.fromkeys(filter(None, map(shutil.which, dict.fromkeys(words))))
    binaries = [path for path in paths if _start_of(path).startswith(b"\x7fELF")]
    for path in binaries[:_MAX_PROGRAMS] if shutil.which("ldd") else ():
        command = ["ldd", str(Path(path).resolve())]
        listing = processes.output_of(command, {"LD_PRELOAD": None, "LC_ALL": "C"}, _LDD_SECONDS)
        for name, library in _LDD_LINE.findall(listing):
            if name in _VENDORS_BY_LIBRARY:
                return Linkage(path, name, Path(library).resolve() if library else None)
    return None


def _linkage_in_script(words: Sequence[str]) -> Linkage | None:
    """Return the first MPI program that is named in a shell script, or in the text of `sh -c`."""
    if not words:
        return None
    if Path(words[0]).name in ("sh", "bash"):
        script = next((word for word in words[1:] if not word.startswith("-")), "")
        text = os.fsdecode(_start_of(script)) or script
    else:
        text = os.fsdecode(_start_of(shutil.which(words[0]) or ""))
        text = text if re.match(r"#!.*sh\b", text) else ""
    return find_linkage(re.findall(r"[\w./+-]+", re.sub(r"(?m)^\s*#.*", "", text)))


def _start_of(path: str) -> bytes:
    """Return the first bytes of a regular file, or none if it is not one or cannot be read."""
    with suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(_SCRIPT_BYTES)
    return b""
