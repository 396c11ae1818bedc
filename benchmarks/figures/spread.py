"""How a figure quotes repeated measurements."""

from collections.abc import Collection
from statistics import median


def with_range(values: Collection[float]) -> str:
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
