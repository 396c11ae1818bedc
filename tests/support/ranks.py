"""The pytest plugin of the tests that run under mpiexec."""

import sys
from contextlib import contextmanager

import pytest
from mpi4py import MPI

from support.commands import SUITE_RANKS


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.mpi)


def pytest_runtest_logreport(report):
    # The other ranks would wait for ever for one that failed.
    if report.failed:
        print(report.nodeid, report.longreprtext, sep="\n", file=sys.__stderr__, flush=True)
        MPI.COMM_WORLD.Abort(1)


@pytest.fixture
def comm():
    own = MPI.COMM_WORLD.Dup()
    yield own
    own.Free()


@pytest.fixture
def grids(comm):
    """A single process row or column is left to the smaller suites."""
    every = [(rows, comm.size // rows) for rows in range(1, comm.size + 1) if comm.size % rows == 0]
    return every[1:-1] if comm.size == max(SUITE_RANKS) else every


@pytest.fixture
def first_ranks(comm):
    """A communicator of the first ranks, or None on the others."""

    @contextmanager
    def split(count):
        fewest = min(ranks for ranks in SUITE_RANKS if ranks >= count)
        if comm.size != fewest:
            pytest.skip(f"it runs in the suite of {fewest} ranks")
        part = comm.Split(comm.rank < count)
        yield part if comm.rank < count else None
        part.Free()

    return split


@pytest.fixture
def shared_folder(comm, tmp_path):
    return comm.bcast(tmp_path)
