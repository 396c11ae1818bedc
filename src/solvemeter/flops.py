"""The nominal count of a solve's floating-point operations, which defines every rate in Gflop/s."""

from typing import Any

#: The result keys whose values are computed from `nominal_flops`.
RATES = ("gflops", "gflops_per_watt")


def nominal_flops(size: Any, nrhs: Any = 1) -> Any:
    """Count the operations of an LU factorisation and two triangular solves per right-hand side.

    For one right-hand side this is HPL's count. Every solver is given the same count, so that their
    rates can be compared. The arguments may be numbers or data frame columns.
    """
    return 2 * size**3 / 3 - size**2 / 2 + 2 * size**2 * nrhs


def rate_correction(gflops: Any, seconds: Any, size: Any, nrhs: Any) -> Any:
    """Return the factor that makes a stored Gflop/s rate count all of a solve's right-hand sides.

    The factor is 1 unless `gflops` and `seconds` show that the stored rate counts only the first
    right-hand side. The arguments may be numbers or data frame columns.
    """
    counted_one = abs(gflops * seconds * 1e9 / nominal_flops(size) - 1) < 1e-9
    return 1 + counted_one * (nominal_flops(size, nrhs) / nominal_flops(size) - 1)
