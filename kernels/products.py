"""The large products of an elimination: by our own kernel where it is faster, or else by BLAS."""

from numpy.typing import DTypeLike
from threadpoolctl import threadpool_info

from solvemeter.kernels import _dense
from solvemeter.kernels.arrays import Reals, allocate_bytes

_INSTRUCTIONS_BY_BLAS_KERNEL = {
    **dict.fromkeys(("SkylakeX", "Cooperlake", "SapphireRapids"), "avx512"),
    **dict.fromkeys(("Haswell", "Zen"), "avx2"),
}


def choose_gemm() -> str:
    """Ours has one thread, and follows OpenBLAS's choice of instructions. Or else "blas"."""
    choices = {
        _INSTRUCTIONS_BY_BLAS_KERNEL.get(found.get("architecture"), "blas")
        if found["num_threads"] == 1
        else "blas"
        for found in threadpool_info()
        if found["user_api"] == "blas"
    }
    return choices.pop() if len(choices) == 1 else "blas"


class Multiplier:
    def __init__(self, dtype: DTypeLike) -> None:
        self.gemm = choose_gemm()
        self.scratch = allocate_bytes(_dense.PACKED_BYTES).view(dtype)

    def subtract(self, c: Reals, a: Reals, b: Reals, ends_in_triangle: bool = False) -> None:
        """c -= a @ b, all stored by rows. The last columns of b may be lower triangular."""
        # With AVX2, ours wins only where b is narrow, as in a catch-up.
        if self.gemm == "avx512" or (self.gemm == "avx2" and b.shape[1] <= len(b)):
            _dense.subtract_streamed(c, a, b, ends_in_triangle, self.scratch, self.gemm == "avx512")
        else:
            _dense.subtract_product(c, a, b)
