import pytest

from solvemeter import InputError
from solvemeter.harness.launch.launchers import LAUNCHERS, plan_launch
from solvemeter.harness.launch.placement import Placement


@pytest.mark.parametrize(
    ("launcher", "job", "words"),
    [
        ("openmpi", Placement(4, None, 1, 4), "-n 4 --oversubscribe --bind-to core:if-supported"),
        ("openmpi", Placement(2, None, 1, 4, threads=2), "-n 2 --oversubscribe --bind-to none"),
        ("openmpi", Placement(5, "fill", 1, 4), "--bind-to none --mca mpi_yield_when_idle 1"),
        ("openmpi", Placement(3, "agents", 3, 4), "-n 3 --map-by ppr:1:node --bind-to none"),
        ("mpich", Placement(2, None, 1, 4, threads=2), "-n 2 -bind-to core:2"),
        ("mpich", Placement(3, "agents", 3, 4), "-n 3 -ppn 1"),
        ("srun", Placement(3, "agents", 3, 4), "--ntasks-per-node=1 --unbuffered --mpi=none"),
    ],
)
def test_options(launcher, job, words):
    assert " ".join(plan_launch(job, launcher).command).endswith(words)


def test_srun_in_place_of_mpiexec_gets_its_own_options(monkeypatch):
    monkeypatch.setenv("SOLVEMETER_MPIEXEC", "/usr/bin/srun --mpi=pmix")
    job = Placement(8, None, 2, 4)
    assert plan_launch(job).command == ["/usr/bin/srun", "--mpi=pmix", *LAUNCHERS["srun"](job)]


def test_a_launcher_that_is_missing_gets_the_remedy(monkeypatch):
    monkeypatch.setenv("SOLVEMETER_MPIEXEC", "no-such-mpiexec")
    with pytest.raises(InputError, match="MPI module"):
        plan_launch(Placement(1)).require_program()
