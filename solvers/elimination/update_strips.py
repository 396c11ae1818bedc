"""Where a long product pauses to keep messages moving."""

_STRIP_ROWS = 1536
_LEAST_STRIPS = 4


def update_strips(rows: int, has_messages: bool) -> list[slice]:
    """The cuts must not depend on timing, since GEMM rounds differently at an edge.

    >>> [strip.stop for strip in update_strips(100, True)], len(update_strips(15360, True))
    ([25, 50, 75, 100], 10)
    """
    count = min(rows, max(_LEAST_STRIPS, round(rows / _STRIP_ROWS))) if has_messages else 1
    return [slice(rows * strip // count, rows * (strip + 1) // count) for strip in range(count)]
