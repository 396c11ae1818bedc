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
        depth, width = b.shape
        left_to_blas = width if self.gemm == "blas" else 0
        # In double precision with AVX2, ours wins only on a narrow b and on a triangle.
        if self.gemm == "avx2" and b.itemsize == 8 and width > depth:
            left_to_blas = width - depth if ends_in_triangle else width
        theirs, ours = slice(left_to_blas), slice(left_to_blas, None)
        _dense.subtract_product(c[:, theirs], a, b[:, theirs])
        _dense.subtract_streamed(
            c[:, ours], a, b[:, ours], ends_in_triangle, self.scratch, self.gemm == "avx512"
        )
