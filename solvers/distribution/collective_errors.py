"""An error on one rank must not leave the others waiting."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from solvemeter.errors import INPUT_ERRORS, InputError
from solvemeter.solvers.distribution.mpi import Comm

Result = TypeVar("Result")
_AGREEMENT_SECONDS = 10


def collectively(comm: Comm, action: Callable[[], Result]) -> Result:
    """Run an action that sends no messages. If it fails on any rank, every rank raises.

    They raise `InputError` with the first cause, unless all have the same error of another type.
    """
    failure: Exception | None = None
    message = None
    try:
        result = action()
    except INPUT_ERRORS as error:
        failure, message = error, str(error)
    except Exception as error:
        failure, message = error, f"rank {comm.rank} raised {type(error).__name__}: {error}"
    kinds, messages = zip(*comm.allgather((type(failure).__name__, message)), strict=True)
    if not any(messages):
        return result
    if failure and len(set(kinds)) == 1 and not isinstance(failure, INPUT_ERRORS):
        raise failure
    raise InputError(next(filter(None, messages))) from failure


@contextmanager
def aborting_on_lone_error(comm: Comm) -> Iterator[None]:
    """An exception leaves the block if every rank has one. Otherwise it ends the job."""
    own = comm.Dup()
    try:
        yield
    except BaseException:
        all_failed, deadline = own.Ibarrier(), time.monotonic() + _AGREEMENT_SECONDS
        while not all_failed.Test():
            if time.monotonic() > deadline:
                traceback.print_exc()
                comm.Abort(1)
            time.sleep(0.001)
        raise
    finally:
        own.Free()
