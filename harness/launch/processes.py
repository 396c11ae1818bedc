"""Helpers that start child processes and make sure that they terminate."""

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
if "python" not in Path(_INTERPRETER).name.lower():  # Python is embedded in another application.
    _INTERPRETER = f"{sys.exec_prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}"
# -P stops Python from importing from the working directory, which could shadow a needed module.
PYTHON = (_INTERPRETER, "-P")
SOLVEMETER = (*PYTHON, "-m", "solvemeter")
GRACE_SECONDS = 3
_TAIL_CHARACTERS = 500
_PRCTL = ctypes.CDLL(None).prctl
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 1, 36, 37
#: Changes to this process's environment for a child. A value of None removes the variable.
Environment = Mapping[str, str | None]
_CAPTURED: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}
# The guard is a detached shell that ignores signals and waits for a line on its input. If the input
# closes without a line, the guarded process has died, and the guard runs its command.
_IGNORED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
_GUARD = f"""trap '' {" ".join(f"{each:d}" for each in _IGNORED)}
exec 3<&0; (read -r _ <&3 || exec "$@") &"""
_started: dict[int, "subprocess.Popen[str]"] = {}
_starting = Lock()


@contextmanager
def running(
    command: Sequence[str],
    environment: Environment | None = None,
    dies_with_parent: bool = True,
    **options: Any,
) -> Iterator["subprocess.Popen[str]"]:
    """Start a child process, and terminate it with its descendants if it outlives the block.

    With `dies_with_parent`, the child also gets SIGTERM if this process is killed. That needs a
    real fork, which is slow in a rank that uses much memory. Raise `InputError` if the command
    cannot be started. `environment` holds changes to this process's environment, and `options` go
    to `subprocess.Popen`.
    """
    changed = {**os.environ, **(environment or {})}
    set_death_signal = (
        partial(_PRCTL, _PR_SET_PDEATHSIG, signal.SIGTERM) if dies_with_parent else None
    )
    try:
        with _starting:
            process = subprocess.Popen(
                command,
                env={name: value for name, value in changed.items() if value is not None},
                text=True,
                errors="replace",
                preexec_fn=set_death_signal,
                **options,
            )
            _started[process.pid] = process
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        yield process
    finally:
        if process.poll() is None:
            _terminate(process)
        _started.pop(process.pid, None)


@contextmanager
def guarded(command: Sequence[str]) -> Iterator[None]:
    """Start a guard process that runs `command` if this process is killed during the block."""
    streams: dict[str, Any] = {"stdin": PIPE, "stdout": DEVNULL, "stderr": DEVNULL}
    words = ["sh", "-c", _GUARD, "guard", *command]
    with running(words, dies_with_parent=False, start_new_session=True, **streams) as guard:
        guard.wait()
        try:
            yield
        finally:
            guard.communicate("\n")


def adopt_orphans() -> None:
    """Make this process the parent of its orphaned descendants, so that it gets their CPU time."""
    _PRCTL(_PR_SET_CHILD_SUBREAPER, 1)


def is_adopting_orphans() -> bool:
    """Return whether orphans become this process's children, as in a container's first process."""
    _PRCTL(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper := ctypes.c_int()))
    return bool(is_subreaper.value) or os.getpid() == 1


def collect_if_own(pid: int) -> bool:
    """Return whether `running` started this child, and if so, reap it if it has exited."""
    with _starting:
        process = _started.get(pid)
    if process:
        process.poll()
    return process is not None


@contextmanager
def streaming(
    command: Sequence[str], environment: Environment | None = None, **options: Any
) -> Iterator[tuple["subprocess.Popen[str]", "SimpleQueue[str | None]"]]:
    """Run a child process during the block, and yield it with a queue of its output lines.

    The queue holds both stdout and stderr. None follows the last line.
    """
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
    """Run a command to completion and capture its output, with `text_in` as its input.

    A non-zero exit code is not an error. Raise `InputError` if the command cannot be started. After
    `timeout_seconds`, terminate it and raise `subprocess.TimeoutExpired`.
    """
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
    """Run a command and return its combined stdout and stderr, whatever its exit code.

    If the command times out, return a text that says so. Raise `InputError` if it cannot be
    started.
    """
    try:
        return run(command, environment, timeout_seconds, stderr=STDOUT, **options).stdout
    except subprocess.TimeoutExpired:
        return f"no answer in {timeout_seconds:g} s"


def output_tail(output: str) -> str:
    """Shorten a failed command's output to its last words on one line, for an error message."""
    line = " ".join(word for word in output.replace("\0", " ").split() if word.strip("-"))
    is_long = len(line) > _TAIL_CHARACTERS
    return f"... {line[-_TAIL_CHARACTERS:].split(' ', 1)[-1]}" if is_long else line or "no output"


def descendants(process: "subprocess.Popen[str]") -> list[psutil.Process]:
    try:
        return psutil.Process(process.pid).children(recursive=True)
    except psutil.Error:
        return []


def status_of(process: psutil.Process | None) -> str | None:
    """Return a process's psutil status, or None if it is dead or a zombie."""
    with suppress(psutil.Error):
        if process and (status := process.status()) != psutil.STATUS_ZOMBIE:
            return status
    return None


def kill_all(victims: Iterable[psutil.Process]) -> None:
    """Send SIGKILL to each process, and ignore those that are already gone."""
    for member in victims:
        with suppress(psutil.Error):
            member.kill()


@atexit.register
def _kill_remaining() -> None:
    """Kill the children that still run at exit, such as a hung meter command of a daemon thread."""
    with _starting:  # A child that another thread is starting runs before it is registered.
        started = list(_started.values())
    for process in started:
        if process.poll() is None:
            tree = descendants(process)
            process.kill()
            kill_all(tree)


def _terminate(process: "subprocess.Popen[str]") -> None:
    tree = descendants(process)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    process.kill()
    process.wait()
    kill_all(tree)
