"""The count of a solve's floating-point operations, which defines every rate in Gflop/s."""

from typing import Any

#: The figures that rest on `nominal_flops`.
RATES = ("gflops", "gflops_per_watt")


def nominal_flops(size: Any, nrhs: Any = 1) -> Any:
    """Count the operations of LU and of two triangular solves for each right-hand side.

    For one right-hand side this is HPL's count. Every solver is given the same count, so that their
    rates compare. The arguments may be columns of a table.
    """
    return 2 * size**3 / 3 - size**2 / 2 + 2 * size**2 * nrhs


def rate_correction(gflops: Any, seconds: Any, size: Any, nrhs: Any) -> Any:
    """Return the factor that makes a stored rate count all of its solve's right-hand sides.

    The factor is 1 unless the rate counted only the first. The arguments may be columns of a table.
    """
    counted_one = abs(gflops * seconds * 1e9 / nominal_flops(size) - 1) < 1e-9
    return 1 + counted_one * (nominal_flops(size, nrhs) / nominal_flops(size) - 1)
