"""Locks between processes, on file systems with and without `flock`.

A lock's file names its holder. Where the file system has no locks, that name is the lock: a holder
on this host counts while its process lives, and one on another host while it keeps touching the
file. So no lock outlasts its holder, wherever it is.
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

# The processes of a job that was just killed may need a moment to go.
_PATIENCE_SECONDS = 1.0
_POLL_SECONDS = 0.05
TOUCH_SECONDS = 0.4
# A file that was last touched longer ago than this is abandoned, even if the clocks differ.
_STALE_SECONDS = 20
_QUIET_SECONDS, _LONGEST_WATCH_SECONDS = 1.2, 4.0


def name_of_this_process() -> str:
    """Return a name that tells this process from any other, also after its id has been reused."""
    return f"{os.getpid()} {psutil.Process().create_time():.0f} {socket.gethostname()}"


def is_on_this_host(process_name: str) -> bool:
    return process_name.split(" ", 2)[2:] == [socket.gethostname()]


def living_process(process_name: str) -> psutil.Process | None:
    """Return the process of that name, if it runs on this host."""
    with suppress(psutil.Error, ValueError):
        pid, started, _ = process_name.split(" ", 2)
        process = psutil.Process(int(pid))
        # The kernel counts from its boot, whose time of day moves when the clock is set.
        is_same = is_on_this_host(process_name) and abs(process.create_time() - int(started)) < 2
        if is_same and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def is_kept_touched(path: Path) -> bool:
    """Return whether some process keeps touching a file. It may watch for a few seconds."""
    began = changed = time.monotonic()
    with suppress(OSError):
        touched = _time_of_touch(path)
        while time.time() - touched < _STALE_SECONDS:
            if time.monotonic() - changed > _QUIET_SECONDS:
                return False
            if changed - began > _LONGEST_WATCH_SECONDS:
                return True
            time.sleep(_POLL_SECONDS)
            if (latest := _time_of_touch(path)) != touched:
                touched, changed = latest, time.monotonic()
    return False


@contextmanager
def holding_lock(path: Path, refusal: Exception) -> Iterator[None]:
    """Hold a lock, or raise `refusal` if another holds it. The file exists only meanwhile."""
    import filelock  # It is slow to load, and most ranks never lock anything.

    own_name = name_of_this_process()
    with ExitStack() as held:
        try:
            lock = filelock.UnixFileLock(path, thread_local=False, fallback_to_soft=False)
            if not path.parent.is_dir():  # filelock would make the folder.
                raise FileNotFoundError
            held.enter_context(lock.acquire(_PATIENCE_SECONDS))
        except filelock.Timeout:
            raise refusal from None
        except OSError:
            # Lustre says ENOSYS, NFS ENOLCK and Cray's DVS 524. Any other failure comes again.
            if not _take_by_name(path, own_name):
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
    """Return whether a process holds `flock`'s exclusive lock on a file, as HDF5's writers do."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def bind_on_this_host(name: str) -> socket.socket | None:
    """Take a name that one process of this host can hold at a time, or return None.

    The name is a socket's, so it depends on no folder or user, and is freed when its holder dies.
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


def _take_by_name(path: Path, own_name: str) -> bool:
    """Join the names in a lock's file. The first one whose process lives has the lock."""
    own_line = f"{own_name}\n"
    with path.open("a") as file:
        file.write(own_line)
    deadline, earlier = time.monotonic() + _PATIENCE_SECONDS, path.read_text(errors="replace")
    holders = earlier.rpartition(own_line)[0].splitlines()
    while any(map(living_process, holders)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    is_elsewhere = not all(map(is_on_this_host, holders))
    if not any(map(living_process, holders)) and not (is_elsewhere and is_kept_touched(path)):
        return True
    with suppress(OSError):
        path.write_text("".join(f"{holder}\n" for holder in holders))
    return False


@contextmanager
def _touching(path: Path) -> Iterator[None]:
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


def _time_of_touch(path: Path) -> float:
    # Opening a file makes NFS ask its server, where a bare stat may be answered from a cache.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime
