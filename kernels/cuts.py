"""Where a long product is cut: to reuse the cache, and to pause and keep messages moving.

The cuts must not depend on timing, since GEMM rounds differently at an edge.
"""

from itertools import product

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
