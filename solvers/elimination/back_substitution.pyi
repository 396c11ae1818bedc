from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix

def solve_u(matrix: LocalMatrix, grid: Grid, y: Reals) -> Reals: ...
