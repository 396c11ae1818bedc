"""Bad input that one rank finds is raised on all, so that none is left waiting."""

from collections.abc import Callable
from typing import TypeVar

from mpi4py import MPI

from solvemeter.solvers.errors import InputError

Result = TypeVar("Result")


def collectively(
    comm: MPI.Intracomm,
    action: Callable[[], Result],
    errors: tuple[type[Exception], ...] = (InputError,),
) -> Result:
    """Run a local action. If it complains on any rank, all raise the first as an `InputError`."""
    message = None
    try:
        result = action()
    except errors as error:
        message = str(error)
    first = comm.allreduce(comm.size if message is None else comm.rank, MPI.MIN)
    if first < comm.size:
        raise InputError(comm.bcast(message, first))
    return result
