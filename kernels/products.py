"""The large matrix products of an elimination, by solvemeter's streamed kernel or by BLAS.

A long product is cut into pieces, to reuse the cache and to let the caller advance MPI messages in
between. The cuts must not depend on timing, since GEMM rounds differently at the edge of a piece.
"""

from collections.abc import Callable
from itertools import product

from numpy.typing import DTypeLike
from threadpoolctl import threadpool_info

from solvemeter.kernels import _dense
from solvemeter.kernels.arrays import Reals, allocate_bytes

_PAUSES = 4
_BLAS_STRIP_ROWS, _STREAMED_STRIP_ROWS = 1536, 3072
_ALIGNMENT_ROWS = 12  # Strips of rows are multiples of this, so that they hold whole GEMM tiles.
_PACKED_SIDE = 256  # The side of the part of b that the streamed kernel packs at a time.
_INSTRUCTIONS_BY_BLAS_KERNEL = {
    **dict.fromkeys(("SkylakeX", "Cooperlake", "SapphireRapids"), "avx512"),
    **dict.fromkeys(("Haswell", "Zen"), "avx2"),
}


class Multiplier:
    """A matrix multiplier that uses solvemeter's kernel where it is faster, or else BLAS."""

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
        """Subtract `a @ b` from `c` in place. All three matrices are stored by rows.

        `ends_in_triangle` says that the last square block of `b` is lower triangular, so that its
        zeros can be skipped. `pause` is called after each piece of the product.
        """
        (depth, width), min_cuts = b.shape, _PAUSES if pause else 1
        by_blas = width if self.gemm == "blas" else 0
        # In double precision with AVX2, BLAS is faster except on a narrow b and on a triangle.
        if self.gemm == "avx2" and b.itemsize == 8 and width > depth:
            by_blas = width - depth if ends_in_triangle else width

        for rows in _cuts_for_blas(len(c), min_cuts) if by_blas else ():
            _dense.subtract_product(c[rows, :by_blas], a[rows], b[:, :by_blas])
            if pause:
                pause()

        c, b, width = c[:, by_blas:], b[:, by_blas:], width - by_blas
        for rows, terms, columns in _cuts_for_streaming(len(c), depth, width, min_cuts):
            is_triangle = ends_in_triangle and columns.stop == width
            operands = c[rows, columns], a[rows, terms], b[terms, columns]
            _dense.subtract_streamed(*operands, is_triangle, self.scratch, self.gemm == "avx512")
            if pause:
                pause()


def choose_gemm() -> str:
    """Return which kernel does the large products here: "avx512", "avx2" or "blas".

    solvemeter's kernel is single-threaded, so it is chosen only if OpenBLAS has one thread. It
    follows OpenBLAS's choice of instruction set.
    """
    choices = {
        _INSTRUCTIONS_BY_BLAS_KERNEL.get(found.get("architecture"), "blas")
        if found["num_threads"] == 1
        else "blas"
        for found in threadpool_info()
        if found["user_api"] == "blas"
    }
    return choices.pop() if len(choices) == 1 else "blas"


def _cuts_for_blas(rows: int, min_cuts: int) -> list[slice]:
    """Split the rows of a product into strips for BLAS, about `min_cuts` of them or more.

    >>> [strip.stop for strip in _cuts_for_blas(500, 4)], len(_cuts_for_blas(15360, 4))
    ([132, 264, 396, 500], 10)
    """
    return _cut(rows, max(min_cuts, round(rows / _BLAS_STRIP_ROWS)), _ALIGNMENT_ROWS)


def _cuts_for_streaming(
    rows: int, depth: int, width: int, min_cuts: int
) -> list[tuple[slice, ...]]:
    """Split a product into slices of rows, inner terms and columns for the streamed kernel.

    b has `depth` rows and `width` columns, and the aim is at least `min_cuts` pieces. Each strip of
    rows packs b again, so b's longer side is cut first.

    >>> [(rows.stop, columns.stop) for rows, _, columns in _cuts_for_streaming(960, 64, 500, 4)]
    [(480, 256), (480, 500), (960, 256), (960, 500)]
    """
    if not depth or not width:
        return []
    terms = _cut(depth, min_cuts if depth > width else 1, _PACKED_SIDE)
    columns = _cut(width, 1 if depth > width else min_cuts, _PACKED_SIDE)
    strips = max(min_cuts // (len(terms) * len(columns)), round(rows / _STREAMED_STRIP_ROWS))
    return list(product(_cut(rows, strips, _ALIGNMENT_ROWS), terms, columns))


def _cut(length: int, count: int, alignment: int) -> list[slice]:
    """Split a length into at most `count` slices that start at multiples of `alignment`."""
    step = max(1, -(-length // (count * alignment))) * alignment
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
