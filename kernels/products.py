"""The large products of an elimination: by our own kernel where it is faster, or else by BLAS.

Where a long product is cut: to reuse the cache, and to pause and keep messages moving.

The cuts must not depend on timing, since GEMM rounds differently at an edge.
"""

from collections.abc import Callable
from itertools import product

from numpy.typing import DTypeLike
from threadpoolctl import threadpool_info

from solvemeter.kernels import _dense
from solvemeter.kernels.arrays import Reals, allocate_bytes

PAUSES = 4
_BLAS_STRIP_ROWS, _STREAMED_STRIP_ROWS = 1536, 3072
_ALIGNMENT_ROWS = 12  # Whole tiles of GEMM.
_PACKED_SIDE = 256  # Of the part of b that our kernel packs at a time.


def cuts_for_blas(rows: int, least: int) -> list[slice]:
    """Strips of rows.

    >>> [strip.stop for strip in cuts_for_blas(500, 4)], len(cuts_for_blas(15360, 4))
    ([132, 264, 396, 500], 10)
    """
    return _cut(rows, max(least, round(rows / _BLAS_STRIP_ROWS)), _ALIGNMENT_ROWS)


def cuts_for_streaming(rows: int, depth: int, width: int, least: int) -> list[tuple[slice, ...]]:
    """Rows, terms and columns. Each strip of rows packs b again, so b's longer side is cut first.

    >>> [(rows.stop, columns.stop) for rows, _, columns in cuts_for_streaming(960, 64, 500, 4)]
    [(480, 256), (480, 500), (960, 256), (960, 500)]
    """
    if not depth or not width:
        return []
    terms = _cut(depth, least if depth > width else 1, _PACKED_SIDE)
    columns = _cut(width, 1 if depth > width else least, _PACKED_SIDE)
    strips = max(least // (len(terms) * len(columns)), round(rows / _STREAMED_STRIP_ROWS))
    return list(product(_cut(rows, strips, _ALIGNMENT_ROWS), terms, columns))


def _cut(length: int, count: int, alignment: int) -> list[slice]:
    step = max(1, -(-length // (count * alignment))) * alignment
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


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
