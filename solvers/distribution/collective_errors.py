"""Error handling that keeps an exception on one rank from leaving the other ranks waiting."""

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
    """Run a local action on every rank, and raise an error on all ranks if it fails on any.

    Returns the action's result on this rank. The action must not communicate, since a rank that
    fails would leave the others waiting for it. The ranks raise `InputError` with the message of
    the lowest rank that failed, unless all of them failed with the same type of error and it is not
    an input error. Then each rank raises its own.
    """
    failure: Exception | None = None
    message = None
    try:
        result = action()
    except INPUT_ERRORS as error:
        failure, message = error, str(error) or repr(error)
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
    """Abort the MPI job if only some ranks raise an exception inside the block.

    An exception propagates as usual if every rank raises one within `_AGREEMENT_SECONDS`. Entering
    the block is collective.
    """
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
