"""Starting other processes, and making sure that they end."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from subprocess import DEVNULL, PIPE, STDOUT
from threading import Thread
from typing import Any

import psutil

from solvemeter.errors import InputError

# -P keeps a folder named like one of our modules, in the working directory, from being imported.
SOLVEMETER = (sys.executable, "-P", "-m", "solvemeter")
GRACE_SECONDS = 3
_PR_SET_PDEATHSIG = 1
#: Changes to this process's own. None removes a variable.
Environment = Mapping[str, str | None]
_CAPTURED: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}


@contextmanager
def running(
    command: Sequence[str], environment: Environment | None = None, **options: Any
) -> Iterator["subprocess.Popen[str]"]:
    """A child that ends with the block, or with this process if that is killed."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: None
    changed = {**os.environ, **(environment or {})}
    try:
        process = subprocess.Popen(
            command,
            env={name: value for name, value in changed.items() if value is not None},
            text=True,
            errors="replace",
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            **options,
        )
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        yield process
    finally:
        if process.poll() is None:
            _end(process)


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


def output_of(
    command: Sequence[str],
    environment: Environment | None = None,
    timeout_seconds: float | None = None,
    **options: Any,
) -> str:
    """All that a command prints, whatever its exit code."""
    with running(command, environment, **_CAPTURED, **options) as process:
        try:
            return process.communicate(timeout=timeout_seconds)[0]
        except subprocess.TimeoutExpired:
            return f"no answer in {timeout_seconds:g} s"


def output_tail(output: str) -> str:
    """The end of a failed command's output, on one line."""
    return " ".join(word for word in output.split() if word.strip("-"))[-500:] or "no output"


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


def _end(process: "subprocess.Popen[str]") -> None:
    family = descendants(process)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    process.kill()
    process.wait()
    kill_all(family)
