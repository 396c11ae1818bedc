"""How far from the measured sizes and rank counts an answer can be given, and what to run next."""

from dataclasses import replace

import numpy as np

from solvemeter.benchmarks.advice.laws import LEAST_EXPONENT_ERRORS, Law

#: The factor by which any measurement may be carried in size.
_LEAST_SIZE_FACTOR = 1.25
_MOST_SIZE_FACTOR_UP, _MOST_SIZE_FACTOR_DOWN = 10, 2
_MOST_RANK_FACTOR = 4
#: With more, the 95% interval would reach past a factor of four on each side.
_MOST_DRIFT = 0.7


def out_of_reach(work: Law, size: int, ranks: int) -> str | None:
    """Say why the measured work supports no interval there, and which runs would.

    The wider the measured range, the better it shows how the work grows, and the further past its
    ends an answer is given.
    """
    sizes, rank_counts = work.points.astype(int).T
    size_span, rank_span = sizes.max() / sizes.min(), rank_counts.max() / rank_counts.min()
    up = np.clip(size_span**3, _LEAST_SIZE_FACTOR, _MOST_SIZE_FACTOR_UP)
    down = np.clip(size_span, _LEAST_SIZE_FACTOR, _MOST_SIZE_FACTOR_DOWN)
    rank_factor = min(rank_span, _MOST_RANK_FACTOR)

    causes = []
    if not sizes.min() / down <= size <= sizes.max() * up:
        causes.append(f"n = {size:,} is too far from the measured n = {_span(sizes)}")
    if not rank_counts.min() / rank_factor <= ranks <= rank_counts.max() * rank_factor:
        measured = _span(rank_counts)
        causes.append(f"a rank count of {ranks:,} is too far from the measured {measured}")
    if not causes and work.drift(size, ranks) > _MOST_DRIFT:
        causes.append(_cause_of_drift(work, size, ranks))
    return f"{', and '.join(causes)}; {runs_to_make(work, size, ranks)}" if causes else None


def _cause_of_drift(work: Law, size: int, ranks: int) -> str:
    """Say whether the distance alone is too great, or the measured times are too irregular."""
    solve = f"n = {size:,} with a rank count of {ranks:,}"
    if replace(work, exponent_errors=LEAST_EXPONENT_ERRORS).drift(size, ranks) > _MOST_DRIFT:
        return f"no job is near enough to {solve}"
    factor = np.exp(np.ptp(work.residuals))
    return (
        f"its measured times stray by a factor of {factor:.1f} from the way a solve's time grows, "
        f"so they cannot be carried to {solve}"
    )


def runs_to_make(work: Law, size: int, ranks: int) -> str:
    """Name runs that would support an answer, as a campaign file does. They may be smaller."""
    most_size, most_ranks = work.points.max(axis=0)
    sizes = [-(-size // 4), -(-size // 2)] if size > 4 * most_size else [size]
    rank_counts = [-(-ranks // 4), -(-ranks // 2)] if ranks > 4 * most_ranks else [ranks]
    return f"measure size = {sizes} with compute_ranks = {rank_counts}"


def _span(values: np.ndarray) -> str:
    return " to ".join(f"{end:,}" for end in sorted({values.min(), values.max()}))
