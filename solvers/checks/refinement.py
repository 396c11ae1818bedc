"""One step of iterative refinement, for when a recovery has amplified the rounding errors."""

from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.checks.verification import products
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.methods.base import Method
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.derived import DerivedSystem


def refine(method: Method, precision: str, system: System, x: Reals, comm: Comm) -> Reals:
    """x + d, where A·d = b - A·x. No factors are kept, so this is a second solve. Collective."""
    ax, b, _ = products(system, x, comm)
    return x + method.solve_plainly(DerivedSystem(system, b - ax), comm, precision)
