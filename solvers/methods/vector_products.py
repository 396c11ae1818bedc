"""Products of a block of factors with vectors, in the vectors' precision."""

from solvemeter.kernels import _dense
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.table import strips


def subtract_product(c: Reals, factors: Reals, b: Reals) -> None:
    """c -= factors·b. Narrower factors are widened a strip at a time, as they lie in memory."""
    if factors.dtype == c.dtype:
        _dense.subtract_product(c, factors, b)
    elif factors.strides[1] == factors.itemsize:
        for rows in strips(*factors.shape):
            _dense.subtract_product(c[rows], factors[rows].astype(c.dtype), b)
    else:
        for columns in strips(*factors.T.shape):
            _dense.subtract_product(c, factors[:, columns].astype(c.dtype), b[columns])
