"""Starting other processes, and making sure that they end."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from subprocess import DEVNULL, PIPE, STDOUT
from threading import Lock, Thread
from typing import Any

import psutil

from solvemeter.errors import InputError

_INTERPRETER = sys.executable or ""
if "python" not in Path(_INTERPRETER).name.lower():  # That is an application which embeds Python.
    _INTERPRETER = f"{sys.exec_prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}"
# -P keeps a folder named like one of our modules, in the working directory, from being imported.
PYTHON = (_INTERPRETER, "-P")
SOLVEMETER = (*PYTHON, "-m", "solvemeter")
GRACE_SECONDS = 3
_TAIL_CHARACTERS = 500
_PRCTL = ctypes.CDLL(None).prctl
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 1, 36, 37
#: Changes to this process's own. None removes a variable.
Environment = Mapping[str, str | None]
_CAPTURED: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}
# The guard waits, as nobody's child, for a line. The end of its input without one means a death.
_IGNORED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
_GUARD = f"""trap '' {" ".join(f"{each:d}" for each in _IGNORED)}
exec 3<&0; (read -r _ <&3 || exec "$@") &"""
_started: dict[int, "subprocess.Popen[str]"] = {}
_starting = Lock()


@contextmanager
def running(
    command: Sequence[str],
    environment: Environment | None = None,
    is_tied: bool = True,
    **options: Any,
) -> Iterator["subprocess.Popen[str]"]:
    """Start a child that ends with the block, with all of its descendants.

    A child that `is_tied` also ends if this process is killed. Tying it takes a real fork, which
    is slow in a rank with much memory.
    """
    changed = {**os.environ, **(environment or {})}
    tie = partial(_PRCTL, _PR_SET_PDEATHSIG, signal.SIGTERM) if is_tied else None
    try:
        with _starting:
            process = subprocess.Popen(
                command,
                env={name: value for name, value in changed.items() if value is not None},
                text=True,
                errors="replace",
                preexec_fn=tie,
                **options,
            )
            _started[process.pid] = process
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        yield process
    finally:
        if process.poll() is None:
            _end(process)
        _started.pop(process.pid, None)


@contextmanager
def guarded(command: Sequence[str]) -> Iterator[None]:
    """If this process is killed within the block, have another run the command."""
    streams: dict[str, Any] = {"stdin": PIPE, "stdout": DEVNULL, "stderr": DEVNULL}
    words = ["sh", "-c", _GUARD, "guard", *command]
    with running(words, is_tied=False, start_new_session=True, **streams) as guard:
        guard.wait()
        try:
            yield
        finally:
            guard.communicate("\n")


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends, and so learn its CPU time."""
    _PRCTL(_PR_SET_CHILD_SUBREAPER, 1)


def is_adopting_orphans() -> bool:
    """Return whether orphans become this process's children, as in a container's first process."""
    _PRCTL(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper := ctypes.c_int()))
    return bool(is_subreaper.value) or os.getpid() == 1


def collect_if_own(pid: int) -> bool:
    """Collect a child that has ended, if `running` started it. Return False for an orphan."""
    with _starting:
        process = _started.get(pid)
    if process:
        process.poll()
    return process is not None


@contextmanager
def streaming(
    command: Sequence[str], environment: Environment | None = None, **options: Any
) -> Iterator[tuple["subprocess.Popen[str]", "SimpleQueue[str | None]"]]:
    """A child and the lines that it prints on either stream. None follows the last line."""
    lines: SimpleQueue[str | None] = SimpleQueue()
    with running(command, environment, **_CAPTURED, **options) as process:

        def listen() -> None:
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    lines.put(line)
            lines.put(None)

        Thread(target=listen, daemon=True).start()
        yield process, lines


def run(
    command: Sequence[str],
    environment: Environment | None = None,
    timeout_seconds: float | None = None,
    text_in: str = "",
    **options: Any,
) -> "subprocess.CompletedProcess[str]":
    """Run a command to its end, and capture its output. Raises `subprocess.TimeoutExpired`."""
    options = {"stdin": PIPE if text_in else DEVNULL, "stdout": PIPE, "stderr": PIPE} | options
    with running(command, environment, **options) as process:
        stdout, stderr = process.communicate(text_in or None, timeout_seconds)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def output_of(
    command: Sequence[str],
    environment: Environment | None = None,
    timeout_seconds: float | None = None,
    **options: Any,
) -> str:
    """Return all that a command prints on either stream, whatever its exit code."""
    try:
        return run(command, environment, timeout_seconds, stderr=STDOUT, **options).stdout
    except subprocess.TimeoutExpired:
        return f"no answer in {timeout_seconds:g} s"


def output_tail(output: str) -> str:
    """Return the last whole words of a failed command's output, on one line."""
    line = " ".join(word for word in output.replace("\0", " ").split() if word.strip("-"))
    is_long = len(line) > _TAIL_CHARACTERS
    return f"... {line[-_TAIL_CHARACTERS:].split(' ', 1)[-1]}" if is_long else line or "no output"


def descendants(process: "subprocess.Popen[str]") -> list[psutil.Process]:
    try:
        return psutil.Process(process.pid).children(recursive=True)
    except psutil.Error:
        return []


def status_of(process: psutil.Process | None) -> str | None:
    """None once it is dead."""
    with suppress(psutil.Error):
        if process and (status := process.status()) != psutil.STATUS_ZOMBIE:
            return status
    return None


def kill_all(family: Iterable[psutil.Process]) -> None:
    for member in family:
        with suppress(psutil.Error):
            member.kill()


@atexit.register
def _kill_remaining() -> None:
    """Kill the children for which a daemon thread still waits, such as a meter that hangs."""
    for process in list(_started.values()):
        if process.poll() is None:
            family = descendants(process)
            process.kill()
            kill_all(family)


def _end(process: "subprocess.Popen[str]") -> None:
    family = descendants(process)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    process.kill()
    process.wait()
    kill_all(family)
