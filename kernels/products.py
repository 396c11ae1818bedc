"""The large products of an elimination: by our own kernel where it applies, or else by BLAS."""

from numpy.typing import DTypeLike
from threadpoolctl import threadpool_info

from solvemeter.kernels import _dense
from solvemeter.kernels.arrays import Reals, allocate_bytes

_AVX512_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")


def own_kernel_applies(blas_kernel: str | None, blas_threads: int | None) -> bool:
    """Ours has one thread and AVX-512, so it serves only where BLAS is set to the same."""
    return blas_kernel in _AVX512_KERNELS and blas_threads == 1


class Multiplier:
    def __init__(self, dtype: DTypeLike) -> None:
        libraries = [found for found in threadpool_info() if found["user_api"] == "blas"]
        self.is_own = bool(libraries) and all(
            own_kernel_applies(found.get("architecture"), found["num_threads"])
            for found in libraries
        )
        self.scratch = allocate_bytes(_dense.PACKED_BYTES if self.is_own else 0).view(dtype)

    def subtract(self, c: Reals, a: Reals, b: Reals, ends_in_triangle: bool = False) -> None:
        """c -= a @ b, for b and c stored by rows. The last columns of b may be lower triangular."""
        if self.is_own:
            _dense.subtract_streamed(c, a, b, ends_in_triangle, self.scratch)
        else:
            _dense.subtract_product(c, a, b)
