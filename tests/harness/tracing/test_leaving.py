"""Calls, libraries and threads that go away before the interposer expects it."""

from pathlib import Path

import numpy as np
import pytest

from solvemeter.harness.storage.run_file import read_run

from support.commands import solvemeter
from support.programs import DEBIAN_MPIS, PROGRAMS

MPICH = DEBIAN_MPIS[1]
LEAVING = PROGRAMS / "leaving.c"


def trace(*command):
    solvemeter("trace -o t.h5 --", *command)
    return read_run(Path("t.h5"), ["bursts", "sites", "code_samples"])


def sampled(*command):
    if not (run := trace(*command)).tables["code_samples"]:
        pytest.skip("perf is not available")
    return run


def test_recording_resumes_after_a_jump_out_of_a_call():
    run = trace(MPICH.build(LEAVING, "-O2"))
    bursts = run.tables["bursts"]
    calls = [call.removeprefix("MPI_") for call in bursts["call"]]
    assert calls == ["Init", "Send", "Barrier", "Send", "Barrier", "Barrier", "Finalize"]
    assert np.isfinite(bursts["call_seconds"]).all()
    assert run.result.parallel_efficiency is None and "longjmp" in "".join(run.result.notes)


def test_samples_in_a_closed_library_are_not_taken_for_generated_code():
    library = MPICH.build(LEAVING, "-shared", "-fPIC").rename("leaving.so").absolute()
    tables = sampled(MPICH.build(LEAVING), library).tables
    functions = [tables["sites"]["function"][site] for site in tables["code_samples"]["site"]]
    assert tables["code_samples"]["site"].all() and {"compute", "(not sampled)"} & set(functions)


def test_threads_that_are_too_brief_to_count_give_no_efficiency():
    result = sampled(MPICH.build(PROGRAMS / "pthreads.c", "-pthread"), 50, 1).result
    assert (result.threads, result.parallel_efficiency) == (None, None)
    assert result.load_balance == 1 and "too soon to be counted" in "".join(result.notes)
