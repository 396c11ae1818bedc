"""Where a long product pauses to keep messages moving."""

_STRIP_ROWS = 1536
_LEAST_STRIPS = 4
_ALIGNMENT_ROWS = 16  # Whole cache lines of a panel, and whole tiles of GEMM.


def update_strips(rows: int, has_messages: bool) -> list[slice]:
    """The cuts must not depend on timing, since GEMM rounds differently at an edge.

    >>> [strip.stop for strip in update_strips(100, True)], len(update_strips(15360, True))
    ([32, 64, 96, 100], 10)
    """
    count = max(_LEAST_STRIPS if has_messages else 1, round(rows / _STRIP_ROWS))
    height = max(1, -(-rows // (count * _ALIGNMENT_ROWS))) * _ALIGNMENT_ROWS
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]
