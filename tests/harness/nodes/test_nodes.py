"""measure, monitor, doctor, and a user's own program."""

import json
import shlex
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from solvemeter.harness.launch import library
from solvemeter.harness.launch.signals import Signals
from solvemeter.harness.nodes import agents
from solvemeter.harness.nodes.monitor import stop_monitor
from solvemeter.harness.storage.run_file import TABLES, read_run, read_saved_run

from support.commands import (
    FIXTURES,
    ROOT,
    execute,
    in_background,
    python_on_ranks,
    refusal,
    result_of,
    solvemeter,
    strict_json,
    wait_until,
    write_program,
)

STEADY_METER = ("--meter-command", "printf 'node 100 W\\ncpu 60 W\\n'")


def measure(*words, exit_code=0, **options):
    done = solvemeter("measure --json", *STEADY_METER, *words, exit_code=exit_code, **options)
    return strict_json(done.stdout)


def test_measure_passes_on_the_exit_code_and_keeps_its_json_clean():
    result = measure("--", "sh", "-c", "echo noise; sleep 0.5; exit 7", exit_code=7)
    assert (result["exit_code"], result["energy_measured"]) == (7, True)
    assert result["seconds"] >= 0.5
    watts = {
        name: joules / result["seconds"] for name, joules in result["component_joules"].items()
    }
    assert watts == pytest.approx({"node": 100, "cpu": 60})
    assert result["energy_joules"] == result["component_joules"]["node"]


def test_measure_leaves_the_commands_output_and_arguments_alone():
    assert solvemeter("measure --", "echo", "$(date) 'a' --json").stdout == "$(date) 'a' --json\n"
    assert "not found" in refusal("measure -- no-such-program")


def test_measure_saves_what_it_has_when_a_scheduler_ends_the_job():
    with in_background("measure -o job.h5 -- sh -c", "touch begun; exec sleep 60") as job:
        wait_until(Path("begun").exists)
        time.sleep(0.2)
        job.terminate()
        assert job.wait(30) == 128 + signal.SIGTERM
    assert read_run(Path("job.h5")).result.status == "interrupted"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signalled_measure_leaves_none_of_its_commands_children(number):
    def child(name, prefix=""):
        return f"{prefix} sh -c 'echo $$ >{name}.new; mv {name}.new {name}.pid; exec sleep 99'"

    # An orphan in a session of its own; one that has no environment; and one that is waited for.
    script = f"({child('a', 'setsid')} &); {child('b', 'env -i')} & {child('c')}; sleep 99"
    with in_background("measure -o job.h5 -- sh -c", script) as job:
        wait_until(lambda: len(list(Path().glob("*.pid"))) == 3)
        children = [psutil.Process(int(path.read_text())) for path in Path().glob("*.pid")]
        job.send_signal(number)
        assert job.wait(30) == 128 + number
    for each in children:
        with suppress(psutil.NoSuchProcess):
            assert each.status() == psutil.STATUS_ZOMBIE
    assert read_run(Path("job.h5")).result.exit_code == 128 + number


@pytest.mark.slow
def test_measure_covers_every_node_of_an_allocation_once(tmp_path):
    launcher = write_program(
        tmp_path / "three agents",
        '#!/bin/sh\nfor node in a b b; do SOLVEMETER_NODE=$node "$@" & done\nwait\n',
    )
    Path("nodes").write_text("a\na\nb\n")
    options = ("-o", "job.h5", "--node-launcher", shlex.quote(str(launcher)), "--", "sleep", "0.5")
    result = measure(*options, env={"PBS_NODEFILE": "nodes"})
    assert result["energy_joules"] == pytest.approx(200 * result["seconds"])
    assert read_run(Path("job.h5")).provenance.hosts == ("a", "b")
    assert "0 of 2 nodes" in refusal("measure --nodes 2 --node-launcher false -- true")


@pytest.mark.slow
def test_an_agent_that_samples_rarely_is_no_lost_host():
    options = "--node-launcher", "env", "--nodes", 1, "--sample-interval", 60
    assert measure(*options, "--", "true")["status"] == "completed"


def test_measure_says_so_when_it_cannot_meter_the_hosts_of_its_command(tmp_path):
    launcher = write_program(tmp_path / "mpiexec", '#!/bin/sh\ncase "$*" in *agent*) exit 1; esac')
    result = measure("--", launcher, "--host", "localhost,b", "true")
    assert "was metered, since only 0 of 2 nodes could be sampled" in " ".join(result["notes"])
    assert result["energy_complete"] is False
    # This host's energy would say nothing about a command that runs only on others.
    assert "0 of 2 nodes" in refusal("measure --", launcher, "--host", "a,b", "true")


def test_a_measurement_from_another_host_records_the_cpu_of_the_metered_node(tmp_path):
    agent = "from solvemeter.harness import machine; machine.cpu_description = lambda: 'Far CPU'\n"
    agent += "from solvemeter.benchmarks.cli.main import main; main()"
    on_far = f'SOLVEMETER_NODE=far exec {sys.executable} -c "{agent}" "${{@: -2}}"'
    launcher = write_program(tmp_path / "on-far", f"#!/bin/bash\n{on_far}")
    measure("-o", "job.h5", "--node-launcher", launcher, "--", "true")
    provenance = read_run(Path("job.h5")).provenance
    assert (provenance.hosts, provenance.cpu) == (("far",), "Far CPU")


def test_measure_refuses_an_srun_that_would_make_its_own_allocation(tmp_path):
    srun = write_program(tmp_path / "srun", "#!/bin/sh\ntouch ran")
    assert "under salloc or sbatch" in refusal("measure --", srun, "true")
    assert not Path("ran").exists()


@pytest.mark.parametrize("start", ["./srun -w far true", "sleep 0.3; exec env A=1 ./srun true"])
def test_an_srun_inside_the_command_makes_the_energy_partial(tmp_path, start):
    # The stand-in runs until it has been seen.
    seen = "grep -qs ReachedOutside job.h5.spool-*/*"
    write_program(tmp_path / "srun", f"#!/bin/sh\nuntil {seen}; do sleep 0.05; done")
    result = measure("-o", "job.h5", "--", "sh", "-c", start)
    assert result["energy_complete"] is False
    assert any("started srun, whose nodes were not metered" in note for note in result["notes"])


@pytest.mark.parametrize(("nodes", "is_complete"), [("localhost", True), ("localhost\nb", False)])
def test_a_launcher_must_stay_on_the_metered_part_of_an_allocation(tmp_path, nodes, is_complete):
    mpiexec = write_program(tmp_path / "mpiexec", "#!/bin/sh")
    Path("nodes").write_text(nodes)
    result = measure("--nodes", 1, "--", mpiexec, "true", env={"PBS_NODEFILE": "nodes"})
    assert result["energy_complete"] == is_complete
    assert any(note.endswith("not metered: b") for note in result["notes"]) != is_complete


def test_an_agents_slow_meter_is_awaited_before_the_work_and_after_it(monkeypatch):
    monkeypatch.setattr(agents, "_LAST_SAMPLE_SECONDS", 0)
    lines, receiver = SimpleQueue(), agents.Agents(Mock(origin_ns=0))

    def send(record):
        message = "n1", time.monotonic_ns(), record and json.dumps(record)
        lines.put(f"@agent {json.dumps(message)}")

    def send_sample(seconds_ago):
        send(["sample", "redfish", time.monotonic_ns() - seconds_ago * 10**9, [300]])

    threading.Thread(target=receiver.listen, args=[lines], daemon=True).start()
    send(["cpu", ""])
    wait_until(lambda: receiver.cpus)
    send_sample(5)
    threading.Timer(0.2, send, [None]).start()
    receiver.await_nodes(1, Signals(), seconds=0)
    with ThreadPoolExecutor() as pool:
        silent = pool.submit(receiver.await_last_samples)
        while not wait([silent], 0.2).done:
            send_sample(0)
    assert silent.result() == []
    lines.put(None)


def test_a_prologue_starts_the_monitor_and_an_epilogue_stops_it():
    node = {"SOLVEMETER_NODE": "n7"}
    solvemeter("monitor --detach --seconds 60 -o {node}.h5", *STEADY_METER, env=node)
    assert "already" in refusal("monitor -o n7.h5")
    result = result_of("monitor --stop -o {node}.h5", env=node)
    assert (result["status"], result["mean_power_watts"]) == ("completed", pytest.approx(100))
    assert [path.name for path in Path().iterdir()] == ["n7.h5"]


@pytest.mark.slow
def test_a_killed_monitor_loses_no_sample():
    with in_background("monitor -o node.h5", *STEADY_METER) as monitor:
        wait_until(Path("node.h5").exists)
        monitor.kill()
    taken = next(Path().glob("node.h5.spool-*/*.samples")).read_text().count('["sample","site"')
    assert read_run(Path("node.h5")).result.status == "running"
    assert "--stop" in refusal("monitor -o node.h5")
    assert result_of("monitor --stop -o node.h5")["status"] == "interrupted"
    assert (
        read_run(Path("node.h5"), TABLES).tables["samples"]["value"].tolist().count(100)
        >= taken
        > 2
    )


def test_a_journal_of_format_1_is_saved():
    shutil.copy(FIXTURES / "monitor-v1.h5.samples", "node.h5.samples")
    assert result_of("monitor --stop -o node.h5")["mean_power_watts"] == pytest.approx(100)


def test_a_journal_with_damaged_lines_is_saved_and_says_so():
    lines = (FIXTURES / "monitor-v1.h5.samples").read_bytes().splitlines(True)
    Path("m.h5.samples").write_bytes(b"".join([*lines[:-3], b"\xff]\n7\n", *lines[-3:]]))
    assert (
        "damaged, and 2 of its lines" in read_saved_run(stop_monitor(Path("m.h5"))).result.notes[0]
    )


def test_doctor_gives_a_remedy_for_all_that_is_missing(sysfs):
    sysfs.write("class/hwmon/hwmon0", name="power_meter", power1_average=300 * 10**6)
    findings = {finding["name"]: finding for finding in result_of("doctor")}
    assert all(findings[name]["available"] for name in ("MPI", "mpiexec", "BLAS", "meter: hwmon"))
    assert findings["ULFM"]["available"] == (library.vendor() == library.OPEN_MPI)
    assert not findings["meter: cray"]["available"]
    assert all(finding["available"] or finding["remedy"] for finding in findings.values())


def test_the_example_program_is_measured():
    done = python_on_ranks(2, ROOT / "docs/examples/heat.py")
    assert done.returncode == 0, done.stderr
    run = read_run(Path("heat.h5"), TABLES)
    assert {"exchange", "sweep"} <= set(run.tables["bursts"]["phase"])
    assert (run.tables["bursts"]["call"] == "MPI_Sendrecv").sum() == 2 * 2 * 200
    bursts = run.tables["bursts"]
    useful = np.bincount(bursts["rank"], bursts["end_seconds"] - bursts["start_seconds"])
    assert run.result.load_balance == pytest.approx(useful.mean() / useful.max())


@pytest.mark.slow
def test_a_rank_that_works_a_third_as_long_leaves_an_efficiency_of_two_thirds():
    program = "import solvemeter, time\nwith solvemeter.Session('a.h5') as s:"
    python_on_ranks(2, "-c", f"{program} time.sleep(0.5 + s.comm.rank); s.comm.Barrier()")
    result = read_run(Path("a.h5")).result
    assert [result.load_balance, result.parallel_efficiency] == pytest.approx([2 / 3] * 2, abs=0.06)


def test_an_error_on_one_rank_of_a_session_ends_the_job():
    program = "import solvemeter\nwith solvemeter.Session('a.h5') as s:"
    program += " s.comm.Barrier() if s.comm.rank else 1 / 0"
    done = python_on_ranks(2, "-c", program, timeout=60)
    assert done.returncode != 0
    assert "ZeroDivisionError" in done.stderr
    result = read_run(Path("a.h5")).result
    assert (result.status, result.error) == ("failed", "ZeroDivisionError('division by zero')")


def test_so_does_one_rank_that_cannot_read_back_its_own_measurements():
    program = """
from mpi4py import MPI
from solvemeter import Session
from solvemeter.harness.recording import session
with Session("run.h5"):
    if MPI.COMM_WORLD.rank == 1:
        session.gather_missing_records = lambda *_, **__: open("absent")
"""
    done = python_on_ranks(2, "-c", program, timeout=30)
    assert done.returncode == 1 and "FileNotFoundError" in done.stderr


def test_reading_results_starts_no_mpi():
    program = f"import sys, solvemeter; solvemeter.load('{FIXTURES}/run-v1.h5')"
    program += "; sys.exit('mpi4py.MPI' in sys.modules)"
    assert execute(sys.executable, "-c", program).returncode == 0
