"""The large products of an elimination: by our own kernel where it is faster, or else by BLAS."""

from collections.abc import Callable

from numpy.typing import DTypeLike
from threadpoolctl import threadpool_info

from solvemeter.kernels import _dense
from solvemeter.kernels.arrays import Reals, allocate_bytes
from solvemeter.kernels.cuts import PAUSES, cuts_for_blas, cuts_for_streaming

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

    def subtract(
        self,
        c: Reals,
        a: Reals,
        b: Reals,
        ends_in_triangle: bool = False,
        pause: Callable[[], None] | None = None,
    ) -> None:
        """c -= a @ b, all stored by rows. The last columns of b may be lower triangular.

        `pause` is called several times on the way.
        """
        (depth, width), least_cuts = b.shape, PAUSES if pause else 1
        by_blas = width if self.gemm == "blas" else 0
        # In double precision with AVX2, ours wins only on a narrow b and on a triangle.
        if self.gemm == "avx2" and b.itemsize == 8 and width > depth:
            by_blas = width - depth if ends_in_triangle else width

        for rows in cuts_for_blas(len(c), least_cuts) if by_blas else ():
            _dense.subtract_product(c[rows, :by_blas], a[rows], b[:, :by_blas])
            if pause:
                pause()

        c, b, width = c[:, by_blas:], b[:, by_blas:], width - by_blas
        for rows, terms, columns in cuts_for_streaming(len(c), depth, width, least_cuts):
            is_triangle = ends_in_triangle and columns.stop == width
            operands = c[rows, columns], a[rows, terms], b[terms, columns]
            _dense.subtract_streamed(*operands, is_triangle, self.scratch, self.gemm == "avx512")
            if pause:
                pause()
