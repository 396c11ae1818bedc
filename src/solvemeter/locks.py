"""Locks between processes, on file systems with and without `flock`.

Where the file system has no locks, a process writes its name into the lock file instead. A holder
on this host keeps the lock while its process lives. A holder on another host keeps it while it goes
on touching the file, which is its heartbeat. So no lock outlasts its holder.
"""

import errno
import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

# How long to wait for a lock. The processes of a job that was just killed need a moment to exit.
_PATIENCE_SECONDS = 1.0
_POLL_SECONDS = 0.05
#: The interval between two touches of a heartbeat.
TOUCH_SECONDS = 0.4
# A file that was last touched longer ago than this is abandoned, even if the clocks differ.
_STALE_SECONDS = 20
# A heartbeat has stopped after this much silence, and is alive once it was watched for this long.
_QUIET_SECONDS, _LONGEST_WATCH_SECONDS = 1.2, 4.0


def name_of_this_process() -> str:
    """Return "PID START_TIME HOST", which identifies this process even if its PID is reused."""
    return f"{os.getpid()} {psutil.Process().create_time():.0f} {socket.gethostname()}"


def is_on_this_host(process_name: str) -> bool:
    """Return whether a name from `name_of_this_process` belongs to a process of this host."""
    return process_name.split(" ", 2)[2:] == [socket.gethostname()]


def living_process(process_name: str) -> psutil.Process | None:
    """Return the process with a name from `name_of_this_process`, if it still runs on this host."""
    with suppress(psutil.Error, ValueError):
        pid, started, _ = process_name.split(" ", 2)
        process = psutil.Process(int(pid))
        # The kernel counts start times from boot, so they shift when the system clock is set.
        is_same = is_on_this_host(process_name) and abs(process.create_time() - int(started)) < 2
        if is_same and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def terminate(process_name: str, seconds: float) -> bool:
    """Send SIGTERM to a process named by `name_of_this_process`, if it still runs on this host.

    Return whether it is gone within `seconds`.
    """
    if process := living_process(process_name):
        process.terminate()
    deadline = time.monotonic() + seconds
    while living_process(process_name):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def has_heartbeat(path: Path) -> bool:
    """Return whether some process keeps updating a file's modification time.

    The call blocks for a few seconds while it watches a file that was touched recently.
    """
    began = changed = time.monotonic()
    with suppress(OSError):
        touched = _modification_time(path)
        while time.time() - touched < _STALE_SECONDS:
            if time.monotonic() - changed > _QUIET_SECONDS:
                return False
            if changed - began > _LONGEST_WATCH_SECONDS:
                return True
            time.sleep(_POLL_SECONDS)
            if (latest := _modification_time(path)) != touched:
                touched, changed = latest, time.monotonic()
    return False


@contextmanager
def holding_lock(path: Path, refusal: Exception) -> Iterator[None]:
    """Hold an exclusive lock on `path` within the block, or raise `refusal` if it is taken.

    A taken lock is first awaited for a second. The lock file is created on entry and deleted on
    exit.
    """
    import filelock  # It is slow to load, and most ranks never lock anything.

    own_name = name_of_this_process()
    with ExitStack() as held:
        try:
            lock = filelock.UnixFileLock(path, thread_local=False, fallback_to_soft=False)
            if not path.parent.is_dir():  # filelock would create the directory.
                raise FileNotFoundError
            held.enter_context(lock.acquire(_PATIENCE_SECONDS))
        except filelock.Timeout:
            raise refusal from None
        except OSError:
            # Without locks, Lustre reports ENOSYS, NFS ENOLCK and Cray's DVS 524. An error with any
            # other cause is raised again by the fallback.
            if not _lock_without_flock(path, own_name):
                raise refusal from None
            held.enter_context(_touching(path))
        identity = path.stat()
        try:
            yield
        finally:
            with suppress(OSError):
                if os.path.samestat(identity, path.stat()):
                    path.unlink()


def lock_for_children(descriptor: int) -> None:
    """Lock a new file for as long as any process keeps it open, if its file system has locks."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def is_locked(path: Path) -> bool:
    """Return whether a process holds `flock`'s exclusive lock on a file, as HDF5's writers do.

    A file that is missing or cannot be opened counts as not locked.
    """
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def bind_on_this_host(name: str) -> socket.socket | None:
    """Take a host-wide lock by binding a socket to `name`, or return None if it is taken.

    The socket is in Linux's abstract namespace, so the lock depends on no directory or user. It is
    released when the socket is closed or its holder dies.
    """
    holder = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        holder.bind(f"\0{name}")
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return holder


def _lock_without_flock(path: Path, own_name: str) -> bool:
    """Append this process's name to a lock file, and return whether it now holds the lock.

    The lock belongs to the first process named in the file that is still alive. A process on
    another host counts as alive while the file has a heartbeat. The call waits briefly for an
    earlier holder to exit, and on failure takes `own_name` out again.
    """
    own_line = f"{own_name}\n"
    with path.open("a") as file:
        file.write(own_line)
    deadline, earlier = time.monotonic() + _PATIENCE_SECONDS, path.read_text(errors="replace")
    holders = earlier.rpartition(own_line)[0].splitlines()
    while any(map(living_process, holders)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    has_remote_holder = not all(map(is_on_this_host, holders))
    if not any(map(living_process, holders)) and not (has_remote_holder and has_heartbeat(path)):
        return True
    with suppress(OSError):
        path.write_text("".join(f"{holder}\n" for holder in holders))
    return False


@contextmanager
def _touching(path: Path) -> Iterator[None]:
    """Touch a file from a background thread within the block, as a heartbeat."""
    is_released = threading.Event()

    def touch() -> None:
        while not is_released.wait(TOUCH_SECONDS):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=touch, daemon=True).start()
    try:
        yield
    finally:
        is_released.set()


def _modification_time(path: Path) -> float:
    # Opening a file makes NFS ask its server, where a bare stat may be answered from a cache.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime
