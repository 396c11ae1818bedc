"""Each traced rank chooses its own counters, and they cover all of its threads."""

import sys
from pathlib import Path

import numpy as np
import pytest

from solvemeter.harness.interception.library import PYTHON_VARIABLE
from solvemeter.harness.records.result import EventRow, RankRow
from solvemeter.harness.storage.run_file import TABLES, read_run

from support.commands import solvemeter
from support.counters import describe_cpu, simulated_pmu, site_papi
from support.programs import AS_ROOT, OWN_MPI, PROGRAMS

FAULTS, CLOCK = "perf::PAGE-FAULTS", "perf::TASK-CLOCK"
# The pages that the threads of workers.c touch in its bursts, and those of its child process.
PAGES, CHILDS_PAGES = [1000, 2000, 3000, 4000], 5000


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    return OWN_MPI.build(PROGRAMS / "workers.c", "-pthread", folder=folder)


def trace(options, *commands):
    """Trace one rank for each command. Return the run, and each rank's printed CPU seconds."""
    words = [word for command in commands for word in (":", "-n", 1, "env", *command)][3:]
    done = solvemeter(f"trace {options} -o t.h5 --", *OWN_MPI.launcher(1), *words, env=AS_ROOT)
    printed = {int(rank): float(s) for rank, s in map(str.split, done.stdout.splitlines())}
    return read_run(Path("t.h5"), TABLES), printed


def of_scenes(run, rank, column):
    """Return a column for the last six bursts that a barrier ends on a rank's first thread."""
    bursts = run.tables["bursts"]
    is_chosen = (
        (bursts["rank"] == rank) & (bursts["thread"] == 0) & (bursts["call"] == "MPI_Barrier")
    )
    return bursts[column][is_chosen][-6:]


def test_either_source_counts_all_threads_once_and_spares_a_programs_own_papi(workers):
    prefix = site_papi()
    linking = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lpapi"
    with_papi = OWN_MPI.build(PROGRAMS / "workers.c", "-pthread", "-DWITH_PAPI", *linking)
    run, cpu_seconds = trace(
        f"--events {FAULTS},{CLOCK}",
        ["-u", "SOLVEMETER_LIBPFM", f"PAPI_DIR={prefix}", with_papi],
        ["SOLVEMETER_LIBPAPI=/absent/libpapi.so", workers],
    )
    assert [row.counter_source for row in run.rows(RankRow)] == ["papi", "perf"]
    assert run.result.counter_version.startswith("Linux ")
    assert ", PAPI 7." in run.result.counter_version
    assert run.result.counter_scope == "threads"
    for rank in (0, 1):
        assert of_scenes(run, rank, FAULTS)[:5] == pytest.approx([*PAGES, 0], abs=100)
        counted = of_scenes(run, rank, CLOCK)[5] / 1e9
        assert counted == pytest.approx(of_scenes(run, rank, "counted_cpu_seconds")[5], rel=0.1)
        # Unlike the CPU clock, the task clock includes time that a hypervisor takes away.
        assert 0.95 * cpu_seconds[rank] < counted < 1.9 * cpu_seconds[rank]
    bursts = run.tables["bursts"]
    assert set(np.isnan(bursts[FAULTS][bursts["thread"] == 1])) == {True}


def test_ranks_on_different_cpus_and_kernels_each_count_their_own_events(workers, tmp_path):
    preload = f"LD_PRELOAD={simulated_pmu()}"
    Path("python").write_text(f'#!/bin/sh\n{preload} exec {sys.executable} "$@"\n')
    Path("python").chmod(0o755)
    describe_cpu(tmp_path / "sys", "v2")
    on_pmu = preload, f"{PYTHON_VARIABLE}={tmp_path}/python"
    zen, intel = (f"SOLVEMETER_SYSFS={describe_cpu(tmp_path / n, n)}" for n in ("zen4", "spr"))
    run, _ = trace("", [*on_pmu, zen, workers], [*on_pmu, intel, "OLD_KERNEL=1", workers])

    assert of_scenes(run, 0, "zen::LOADS_DISPATCHED")[:5] == pytest.approx([*PAGES, 0], abs=100)
    assert of_scenes(run, 1, "PAPI_LD_INS")[:5] == pytest.approx([*PAGES, CHILDS_PAGES], abs=100)
    assert run.result.counter_scope == "threads and child processes"
    for rank, event in ((0, "PAPI_LD_INS"), (0, "PAPI_L3_TCM"), (1, "zen::LOADS_DISPATCHED")):
        assert np.isnan(of_scenes(run, rank, event)).all()
    assert not any(name.startswith("arm::") for name in run.tables["bursts"])
    reasons = {row.event: row.reason for row in run.rows(EventRow) if row.reason}
    assert "zen::LOADS_DISPATCHED is recorded" in reasons["PAPI_LD_INS"]
    assert "too few counters" in reasons["PAPI_BR_INS"]


def test_a_rank_without_python_counts_only_what_is_the_same_on_every_cpu(workers, tmp_path):
    describe_cpu(tmp_path / "sys", "spr")
    no_python, events = f"{PYTHON_VARIABLE}=/absent/python", ["PAPI_LD_INS", FAULTS]
    events += [f"r{code}" for code in range(1, 8)]
    run, _ = trace(f"--events {','.join(events[:2])}", [no_python, workers])
    assert of_scenes(run, 0, FAULTS)[:4] == pytest.approx(PAGES, abs=100)
    assert run.counted_events() == [FAULTS]
    assert "could not run solvemeter's Python" in run.rows(EventRow)[0].reason

    # The seven raw events do not fit the simulated PMU.
    preload = f"LD_PRELOAD={simulated_pmu()}"
    run, _ = trace(f"--force --events {','.join(events[2:])}", [no_python, preload, workers])
    assert run.result.counter_source == "clocks"
    assert {row.reason for row in run.rows(EventRow)} == {"perf: the CPU has too few counters free"}
