"""The damped Jacobi iteration, in which each rank keeps a copy of the next rank's rows."""

import numpy as np

from solvemeter import ProtectedSolver

STEPS = 400


class BuddyJacobi(ProtectedSolver):
    title = "Jacobi with buddies"

    @classmethod
    def spare_ranks(cls, grid, tolerance):
        return 0

    def load(self, system, comm):
        rows, a = system.own_rows(comm), system.sparse_rows(comm)
        self.own = a, system.rhs(rows)[:, 0], 0.9 / a[np.arange(len(rows)), rows]
        self.x = np.zeros(system.size)

    def encode(self, comm):
        self.copy = comm.sendrecv(self.own, (comm.rank - 1) % comm.size)

    def advance(self, comm, observer):
        a, b, weights = self.own
        while self.step < STEPS:
            observer.reach_step(self.step, STEPS)
            self.x = self.x + np.concatenate(comm.allgather(weights * (b - a @ self.x)))
            self.step = self.iterations = self.step + 1
        return self.x

    def rebuild(self, comm, lost):
        for rank in lost:
            buddy = (rank - 1) % comm.size
            saved = (self.copy, self.x, self.step) if comm.rank == buddy else None
            own, self.x, self.step = comm.bcast(saved, buddy)
            if comm.rank == rank:
                self.own = own
        self.encode(comm)
