"""Lose rank 0 in the middle of a protected solve."""

from mpi4py import MPI

from solvemeter import GeneratedSystem, Observer, SimulatedLoss, solve


class LoseRankOnce(Observer):
    has_fired = False

    def reach_step(self, step, steps):
        if step == steps // 2 and not self.has_fired:
            self.has_fired = True
            raise SimulatedLoss([0])


comm, system = MPI.COMM_WORLD, GeneratedSystem(2000, seed=1)
solution = solve(system, comm, solver="ime", tolerance=1, observer=LoseRankOnce())
if comm.rank == 0:
    print("recovered:", solution.was_recovered, "passed:", solution.verification.passed)
