from support.commands import python_on_ranks

PROGRAM = """
from mpi4py import MPI
import solvemeter
from solvemeter.solvers.distribution import collective_errors

collective_errors._AGREEMENT_SECONDS = 2

class Failing(solvemeter.Observer):
    def reach_step(self, step, steps):
        if step == 2 and MPI.COMM_WORLD.rank in {ranks}:
            raise KeyError("my own mistake")

try:
    solvemeter.solve(solvemeter.GeneratedSystem(60), MPI.COMM_WORLD, observer=Failing())
except KeyError:
    print("caught")
"""


def test_an_error_on_one_rank_ends_the_job_with_its_cause():
    done = python_on_ranks(2, "-c", PROGRAM.format(ranks=[1]), timeout=60)
    assert (done.returncode, done.stdout, "my own mistake" in done.stderr) == (1, "", True)


def test_an_error_on_every_rank_is_the_callers_to_catch():
    done = python_on_ranks(2, "-c", PROGRAM.format(ranks=[0, 1]), timeout=60)
    assert (done.returncode, done.stdout.count("caught")) == (0, 2)
