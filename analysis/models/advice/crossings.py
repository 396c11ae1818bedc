"""The map of which protection is quickest, over a range of matrix sizes and MTBFs."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from scipy.interpolate import make_interp_spline

from solvemeter.analysis.models.advice.expected_cost import CostEstimator
from solvemeter.analysis.models.advice.question import MAX_SIZE
from solvemeter.analysis.models.advice.recommendation import Advice, Option, may_beat
from solvemeter.analysis.models.advice.validity import why_out_of_range

#: The number of grid points on each axis of the map.
_SIZES, _MTBFS = 25, 241
#: The uncertainty changes slowly, so it is computed at fewer MTBFs and with fewer solver steps.
_MTBF_STRIDE, _COARSE_STEPS = 12, 16


@dataclass(frozen=True)
class MtbfRange:
    """A range of MTBFs in which one protection is the quickest.

    The range ends where the next one starts. `best` is that protection, or None if no solve would
    end. From `clear_from_mtbf_seconds` to `clear_to_mtbf_seconds` it is the quickest even allowing
    for the uncertainty. Both are None if that holds nowhere in the range.
    """

    from_mtbf_seconds: float
    best: str | None
    clear_from_mtbf_seconds: float | None
    clear_to_mtbf_seconds: float | None


@dataclass(frozen=True)
class ProtectionMap:
    """The expected time of a solve under each protection, over a grid of sizes and MTBFs.

    `seconds` is indexed by protection, matrix size and MTBF, in that order. `is_clear` is indexed
    by size and MTBF, and is true where only one protection can be the quickest. `asked_draws` has
    the uncertain seconds at the question's size, indexed by protection, draw and MTBF.
    """

    protections: list[str]
    sizes: list[int]
    measured_sizes: tuple[int, int]
    mtbfs_seconds: np.ndarray
    seconds: np.ndarray
    is_clear: np.ndarray
    asked_draws: np.ndarray

    def mtbf_ranges(self, size: int) -> list[MtbfRange]:
        """Divide the MTBF axis into ascending ranges by the quickest protection at one matrix size.

        `size` must be one of `sizes`.
        """
        row, stretches = self.sizes.index(size), []
        seconds = self.seconds[:, row]
        quickest = np.where(np.isfinite(seconds.min(axis=0)), seconds.argmin(axis=0), -1)
        for index, group in groupby(range(len(quickest)), quickest.__getitem__):
            columns = list(group)
            runs = groupby(columns, self.is_clear[row].__getitem__)
            longest = max((list(run) for is_clear, run in runs if is_clear), key=len, default=[])
            clear = self.mtbfs_seconds[longest].tolist() or [None]
            start = float(self.mtbfs_seconds[columns[0]])
            best = self.protections[index] if index >= 0 else None
            stretches.append(MtbfRange(start, best, clear[0], clear[-1]))
        return stretches


def map_crossings(advice: Advice) -> ProtectionMap:
    """Compute the expected time of each offered protection over a grid of sizes and MTBFs.

    The grid has only the sizes at which the measured jobs support all of those protections.
    """
    asked, options = advice.question, advice.offered
    chosen = [option.estimators[0] for option in options.values()]
    known = np.concatenate([each.measured.work.points[:, 0] for each in chosen]).astype(int)
    low, high = int(known.min()), int(known.max())
    ends = min(low, asked.size), max(4 * high, min(2 * asked.size, MAX_SIZE))
    sizes = sorted({asked.size, *np.geomspace(*ends, _SIZES).round().astype(int).tolist()})
    sizes = [size for size in sizes if all(_is_supported(each, size) for each in chosen)]

    smallest, largest = chosen[0].costs(sizes[0]), chosen[0].costs(sizes[-1])
    mtbfs = np.geomspace(
        min((smallest.work[0] + smallest.restart[0]) / 10, asked.mtbf_seconds / 2),
        max(100 * (largest.work[0] + largest.restart[0]), 2 * asked.mtbf_seconds),
        _MTBFS,
    )
    seconds, is_clear = [], []
    for size in sizes:
        drawn = np.array([_option_draws(option, size, mtbfs) for option in options.values()])
        best = _quickest(drawn)
        seconds.append(drawn[:, 0])
        has_rival = np.any([may_beat(each, best) for each in drawn], axis=0)
        is_clear.append(np.isfinite(best[0]) & ~has_rival)
        if size == asked.size:
            asked_draws = drawn
    grids = np.stack(seconds, axis=1), np.array(is_clear)
    return ProtectionMap(list(options), sizes, (low, high), mtbfs, *grids, asked_draws)


def _is_supported(estimator: CostEstimator, size: int) -> bool:
    measured, ranks = estimator.measured, estimator.layout.compute_ranks
    return not (
        why_out_of_range(measured.work, size, ranks) or measured.outcomes.why_ruled_out(size, ranks)
    )


def _option_draws(option: Option, size: int, mtbfs: np.ndarray) -> np.ndarray:
    """Return a protection's expected seconds by draw and MTBF, with the quickest solver at each.

    The solver is chosen for each MTBF by its best estimate, and supplies all draws at that MTBF.
    """
    supported = (each for each in option.estimators if _is_supported(each, size))
    return _quickest(np.array([_draws(each, size, mtbfs) for each in supported]))


def _quickest(drawn: np.ndarray) -> np.ndarray:
    """Return, at each MTBF, the draws of the candidate with the lowest best estimate.

    `drawn` is indexed by candidate, draw and MTBF, and the result by draw and MTBF. Draw 0 is the
    best estimate.
    """
    return np.take_along_axis(drawn, drawn[:, :1].argmin(axis=0)[None], axis=0)[0]


def _draws(estimator: CostEstimator, size: int, mtbfs: np.ndarray) -> np.ndarray:
    """Return a strategy's expected seconds, with a row for each draw and a column for each MTBF.

    Row 0 is the best estimate. The other rows are samples of its uncertainty, and are interpolated
    from a coarser grid of MTBFs.
    """
    costs = estimator.costs(size)
    best, _ = estimator.expected(size, costs.each(lambda seconds: seconds[:1]), mtbfs)
    columns = costs.each(lambda seconds: seconds[:, None])
    places = np.arange(0, len(mtbfs), _MTBF_STRIDE)
    coarse, _ = estimator.expected(size, columns, mtbfs[places], _COARSE_STEPS)
    with np.errstate(all="ignore"):
        spread = np.log(coarse / coarse[0])
    spread = np.where(np.isfinite(coarse[0]), spread.clip(max=100), 0)
    return best * np.exp(make_interp_spline(places, spread, k=1, axis=1)(np.arange(len(mtbfs))))
