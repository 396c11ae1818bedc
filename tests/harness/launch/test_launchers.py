import sys
from collections import Counter
from itertools import cycle, islice, pairwise
from pathlib import Path

import pytest

from solvemeter import InputError
from solvemeter.harness.launch import openmpi
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import PAPI_VARIABLES

from support.commands import execute, refusal, result_of, write_program

HOSTS = {"a": 4, "b": 4, "c": 4}
EVEN, UNEVEN, CROWDED = (Placement(ranks, "span", HOSTS) for ranks in (6, 4, 15))
FILLED, AGENTS = Placement(9, "fill", HOSTS), Placement(3, "agents", {})


@pytest.fixture(autouse=True)
def without_papi(monkeypatch):
    """Keep this machine's PAPI out of the options, which would pass it on to the ranks."""
    for name in PAPI_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(openmpi, "hint_for_other_hosts", dict)


def words_of(vendor, job, *given):
    return " ".join(Launcher(vendor, ("mpiexec", *given)).plan(job).command[1:])


@pytest.mark.parametrize(
    ("vendor", "job", "words"),
    [
        ("openmpi", UNEVEN, "--host a:2,b:1,c:1 --map-by socket --bind-to core"),
        ("openmpi", FILLED, "--host a:4,b:4,c:1 --map-by slot --bind-to core"),
        ("openmpi", CROWDED, "mpi_yield_when_idle 1 --map-by slot:oversubscribe --bind-to none"),
        ("openmpi", Placement(3, "fill", HOSTS, threads=2), "--map-by slot:PE=2 --bind-to core"),
        ("openmpi", AGENTS, "-n 3 --map-by ppr:1:node --bind-to none"),
        ("mpich", UNEVEN, "-hosts a:2,b:1,c:1 -map-by socket -bind-to core:1"),
        ("mpich", AGENTS, "-n 3 -ppn 1"),
        ("intel", EVEN, "-hosts a,b,c -ppn 2 -genv I_MPI_PIN on"),
        ("intel", UNEVEN, "-hosts a,a,b,c -ppn 1"),
        ("intel", CROWDED, "-genv I_MPI_PIN off"),
        ("pals", EVEN, "-n 6 --hosts a,b,c --ppn 2 --cpu-bind depth --depth 2"),
        ("pals", UNEVEN, "-n 4 --hosts a,b,c --cpu-bind depth"),
        ("pals", FILLED, "--ppn 4 --cpu-bind depth --depth 1"),
        ("pals", AGENTS, "-n 3 --ppn 1 --cpu-bind none"),
        ("srun", EVEN, "--distribution=block:cyclic --nodelist=a,b,c --ntasks-per-node=2"),
        ("srun", FILLED, "--distribution=arbitrary --nodelist=a,a,a,a,b,b,b,b,c"),
        ("srun", AGENTS, "--nodes=3 --distribution=block:block --ntasks-per-node=1 --mpi=none"),
    ],
)
def test_options(vendor, job, words):
    assert words in words_of(vendor, job)


def ranks_placed_by(words):
    """Place ranks as Intel's and Cray's manuals say: so many on each host in turn, or else one."""
    values = dict(pairwise(word.lstrip("-") for word in words.split()))
    hosts, each = cycle(values["hosts"].split(",")), int(values.get("ppn", 1))
    return Counter(islice((host for host in hosts for _ in range(each)), int(values["n"])))


@pytest.mark.parametrize("vendor", ["intel", "pals"])
@pytest.mark.parametrize("job", [EVEN, UNEVEN, CROWDED, FILLED])
def test_launchers_without_counts_for_each_host_still_give_each_its_share(vendor, job):
    assert ranks_placed_by(words_of(vendor, job)) == job.ranks_by_host


def test_the_users_option_takes_the_place_of_ours():
    words = words_of("openmpi", EVEN, "--bind-to=numa", "--mca", "pml", "ucx")
    assert words == "--bind-to=numa --mca pml ucx -n 6 --host a:2,b:2,c:2 --map-by socket"


@pytest.mark.parametrize(
    ("path", "version", "vendor"),
    [
        ("bin/mpiexec", "Report bugs to https://www.open-mpi.org/community/help/", "openmpi"),
        ("bin/mpiexec", "Intel(R) MPI Library for Linux* OS, Version 2021.11", "intel"),
        ("bin/mpirun", "HYDRA build details:", "mpich"),
        ("pals/mpiexec", "mpiexec version 1.2.11", "pals"),
        ("bin/srun", "slurm 22.05.8", "srun"),
    ],
)
def test_the_vendor_of_a_launcher_is_found(tmp_path, monkeypatch, path, version, vendor):
    program = write_program(tmp_path / path, f"#!/bin/sh\necho '{version}'\n")
    monkeypatch.setenv("SOLVEMETER_MPIEXEC", f"{program} -v")
    assert Launcher.find() == Launcher(vendor, (str(program), "-v"))


def test_a_launcher_that_is_missing_gets_the_remedy(monkeypatch):
    monkeypatch.setenv("SOLVEMETER_MPIEXEC", "no-such-mpiexec")
    with pytest.raises(InputError, match="MPI module"):
        Launcher.find()


# Like Cray's PALS, this runs a copy of the program unless it is told not to.
PALS = """#!/bin/bash
while [[ $1 = -* ]]; do
    case $1 in --no-transfer) in_place=1 ;; -*) shift ;; esac
    shift
done
[ "$in_place" ] || { cp "$(command -v "$1")" copy; set -- ./copy "${@:2}"; }
exec "$@"
"""


@pytest.mark.slow
def test_ranks_under_pals_keep_their_virtual_environment(tmp_path):
    mpiexec = write_program(tmp_path / "pals/mpiexec", PALS)
    result = result_of("run --size 50 --grid 1x1", env={"SOLVEMETER_MPIEXEC": str(mpiexec)})
    assert result["status"] == "passed"
    if sys.prefix != sys.base_prefix:
        assert execute(mpiexec, sys.executable, "-P", "-c", "import solvemeter").returncode


def test_a_user_may_ask_pals_to_copy_the_program():
    assert words_of("pals", EVEN).startswith("--no-transfer -n")
    assert words_of("pals", EVEN, "--transfer").startswith("--transfer -n")


def test_the_loaders_reason_for_refusing_mpi_is_given(tmp_path):
    Path("empty.c").write_text("")
    build = "cc", "-shared", "empty.c", "-Wl,--no-as-needed", "-L.", "-o"
    assert execute(*build, "libnetwork.so").returncode == 0
    assert execute(*build, "libmpi.so.12", "-lnetwork").returncode == 0
    Path("libnetwork.so").unlink()
    message = refusal("run --size 9", env={"MPI4PY_LIBMPI": str(tmp_path)})
    assert "cannot be loaded: libnetwork.so: cannot open shared object file" in message
    assert "pip install" not in message

    Path("libmpi.so.12").unlink()
    message = refusal("run --size 9", env={"MPI4PY_LIBMPI": str(tmp_path)})
    assert "no MPI library was found" in message

    # mpi4py's compiled module finds none of its symbols in this library.
    Path("empty.c").write_text("void MPI_Get_version(void) {}")
    assert execute(*build, "libmpi.so", "-Wl,-soname,libmpi.so.12").returncode == 0
    message = refusal("run --size 9", env={"MPI4PY_LIBMPI": str(tmp_path)})
    assert "undefined symbol" in message and "--no-binary mpi4py" in message


def test_a_host_is_lost_only_if_it_is_silent_twice(tmp_path):
    script = """#!/bin/sh
case "$*" in
    *"--host b:1"*) mkdir asked && sleep 60 ;;
    *"--host c:1"*) exit 1 ;;
esac
echo is-alive
"""
    launcher = Launcher("openmpi", (str(write_program(tmp_path / "mpiexec", script)),))
    assert launcher.reachable_hosts(HOSTS, timeout_seconds=1) == {"a": 4, "b": 4}
