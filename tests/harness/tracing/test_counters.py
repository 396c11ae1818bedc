"""Each traced host chooses its own counters, and they cover all of a rank's threads."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from solvemeter.harness.counters import for_trace, perf
from solvemeter.harness.counters.selection import counting_error
from solvemeter.harness.interception import library
from solvemeter.harness.interception.library import PYTHON_VARIABLE
from solvemeter.harness.launch import openmpi
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import PAPI_VARIABLES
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
    """Trace one rank for each command. Return the run, and the seconds that each rank printed."""
    words = [word for command in commands for word in (":", "-n", 1, "env", *command)][3:]
    done = solvemeter(f"trace {options} -o t.h5 --", *OWN_MPI.launcher(1), *words, env=AS_ROOT)
    printed = {int(rank): float(s) for rank, s in map(str.split, done.stdout.splitlines())}
    return read_run(Path("t.h5"), TABLES), printed


def counter_notes(run):
    return [note for note in run.result.notes if note.startswith("counters of")]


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
    of_callers = (bursts["thread"] > 0) & (bursts["calls"] > 0)
    assert set(np.isnan(bursts[FAULTS][of_callers])) == {True}
    assert counter_notes(run)[0].startswith("counters of rank 1: PAPI cannot be loaded: /absent/")


def test_what_other_threads_do_during_a_call_is_counted_and_the_callers_own_work_is_not():
    overlap = OWN_MPI.build(PROGRAMS / "overlap.c", "-pthread")
    limited = "sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", overlap
    events = FAULTS, CLOCK, "perf::CPU-CLOCK", "perf::MINOR-FAULTS", "perf::MAJOR-FAULTS"
    # The counters of 64 threads fit in half of the descriptors, and those of 120 do not.
    idle_threads = (64, 0), (0, 120), (120, 0)
    run, children = trace(f"--events {','.join(events)}", *((*limited, *n) for n in idle_threads))
    bursts = run.tables["bursts"]

    def faults(rank, *phases):
        of_rank = bursts["rank"] == rank
        return [np.nansum(bursts[FAULTS][of_rank & (bursts["phase"] == each)]) for each in phases]

    assert faults(0, "early", "late", "polled") == pytest.approx([5000, 6000, 7000], abs=100)
    assert faults(1, "early", "late") == pytest.approx([5500, 6500], abs=100)
    assert set(bursts["call"][(bursts["rank"] == 0) & (bursts["thread"] > 0)]) == {
        "(other threads)"
    }
    assert any(note.startswith("rank 1: the threads could not each") for note in run.result.notes)
    (note,) = counter_notes(run)
    assert note.startswith("counters of rank 2: the process has too few file descriptors")
    assert children == {0: 0, 1: 0, 2: 0}  # The counters were chosen before the ranks started.


def test_a_host_chooses_once_for_each_papi_and_not_at_all_if_nothing_counts(monkeypatch, tmp_path):
    Path("python").write_text("#!/bin/sh\necho >> runs\nprintf 'a\\tb\\tc\\t' >&0\n")
    Path("python").chmod(0o755)
    Path("libpapi.so").touch()
    Path("papi_avail").touch()
    variables = {library.FOLDER_VARIABLE: str(tmp_path), PYTHON_VARIABLE: str(tmp_path / "python")}
    variables |= {library.REQUEST_VARIABLE: "", library.NEEDS_PMU_VARIABLE: ""}

    def runs():
        library.choose_counters_ahead(variables)
        return len(Path("runs").read_text())

    assert [runs(), runs()] == [1, 1]
    monkeypatch.setenv("LD_LIBRARY_PATH", "/absent")
    assert runs() == 1
    names = *PAPI_VARIABLES, "SOLVEMETER_SYSFS", "LD_LIBRARY_PATH", "CRAY_LD_LIBRARY_PATH", "PATH"
    for count, name in enumerate(names, 2):
        monkeypatch.setenv(name, f"/absent:{tmp_path}")
        assert runs() == count
    monkeypatch.setenv("PAPI_DIR", "/another")
    variables[library.NEEDS_PMU_VARIABLE] = "yes"
    assert runs() == count + (not counting_error(perf, ["PAPI_TOT_CYC"]))


def test_ranks_on_other_hosts_get_a_hint_of_the_papi_on_the_search_path(monkeypatch, tmp_path):
    Path("libpapi.so").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    hint = json.loads(for_trace.request_for([FAULTS], "auto"))["variables"]["SOLVEMETER_PAPI_HINT"]
    assert hint == str(tmp_path)
    assert ["-x", f"SOLVEMETER_PAPI_HINT={hint}"] in openmpi.options(Placement(2))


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
    assert reasons["PAPI_LD_INS"].endswith("zen::LOADS_DISPATCHED, which is recorded")
    assert reasons["PAPI_L3_TCM"].endswith("FROM_DRAM, which was not counted")
    assert "too few counters" in reasons["zen::L1_DEMAND_REFILLS_FROM_DRAM"]
    assert not np.isnan(of_scenes(run, 0, "PAPI_BR_INS")).any()
    summary = " ".join(solvemeter("show t.h5").stdout.split())
    assert "zen::LOADS_DISPATCHED (for PAPI_LD_INS)" in summary
    assert "not counted: zen" not in summary


@pytest.mark.slow
def test_a_rank_without_python_counts_only_what_is_the_same_on_every_cpu(workers, tmp_path):
    describe_cpu(tmp_path / "sys", "spr")
    # Another PAPI_DIR keeps the rank from taking the choice that `trace` has made for this host.
    no_python = f"{PYTHON_VARIABLE}=/absent/python", "PAPI_DIR=/absent"
    events = ["PAPI_LD_INS", FAULTS]
    events += [f"r{code}" for code in range(1, 8)]
    run, _ = trace(f"--events {','.join(events[:2])}", [*no_python, workers])
    assert of_scenes(run, 0, FAULTS)[:4] == pytest.approx(PAGES, abs=100)
    assert run.counted_events() == [FAULTS]
    assert "could not run solvemeter's Python" in run.rows(EventRow)[0].reason
    assert "could not run solvemeter's Python" in counter_notes(run)[0]

    # The seven raw events do not fit the simulated PMU.
    preload = f"LD_PRELOAD={simulated_pmu()}"
    run, _ = trace(f"--force --events {','.join(events[2:])}", [*no_python, preload, workers])
    assert run.result.counter_source == "clocks"
    assert {row.reason for row in run.rows(EventRow)} == {"perf: the CPU has too few counters free"}
