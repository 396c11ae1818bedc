"""Where the quickest protection changes with the MTBF and the size, as far as the jobs show."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from scipy.interpolate import make_interp_spline

from solvemeter.analysis.models.advice.expected_cost import Pricing
from solvemeter.analysis.models.advice.question import MOST_SIZE
from solvemeter.analysis.models.advice.recommendation import Advice, Option, may_beat
from solvemeter.analysis.models.advice.validity import out_of_reach

_SIZES, _MTBFS = 25, 241
#: The uncertainty changes slowly, so it is worked out at fewer MTBFs, and with wider steps.
_MTBF_STRIDE, _COARSE_STEPS = 12, 16


@dataclass(frozen=True)
class Stretch:
    """A range of MTBFs with one quickest protection, which is None if no solve would end.

    The uncertainty rules out all others from `clear_from_mtbf_seconds` to `clear_to_mtbf_seconds`.
    Both are None if it does so nowhere in the range.
    """

    from_mtbf_seconds: float
    best: str | None
    clear_from_mtbf_seconds: float | None
    clear_to_mtbf_seconds: float | None


@dataclass(frozen=True)
class Map:
    """The expected time of a solve under each protection, over a grid of sizes and MTBFs.

    `seconds` is indexed by protection, matrix size and MTBF, in that order. `is_clear` goes by
    size and MTBF, and is true where only one protection can be the quickest. `asked_draws` has the
    uncertain seconds at the question's size, with a row for each draw.
    """

    protections: list[str]
    sizes: list[int]
    measured_sizes: tuple[int, int]
    mtbfs_seconds: np.ndarray
    seconds: np.ndarray
    is_clear: np.ndarray
    asked_draws: np.ndarray

    def stretches(self, size: int) -> list[Stretch]:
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
            stretches.append(Stretch(start, best, clear[0], clear[-1]))
        return stretches


def map_crossings(advice: Advice) -> Map:
    """Map the offered protections over the sizes at which the jobs support all of them."""
    asked, options = advice.question, advice.offered
    chosen = [option.pricings[0] for option in options.values()]
    known = np.concatenate([each.measured.work.points[:, 0] for each in chosen]).astype(int)
    least, most = int(known.min()), int(known.max())
    ends = min(least, asked.size), max(4 * most, min(2 * asked.size, MOST_SIZE))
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
    planes = np.stack(seconds, axis=1), np.array(is_clear)
    return Map(list(options), sizes, (least, most), mtbfs, *planes, asked_draws)


def _is_supported(pricing: Pricing, size: int) -> bool:
    measured, ranks = pricing.measured, pricing.layout.compute_ranks
    return not (out_of_reach(measured.work, size, ranks) or measured.trials.objection(size, ranks))


def _option_draws(option: Option, size: int, mtbfs: np.ndarray) -> np.ndarray:
    """Return the uncertain seconds of a protection, whose quickest solver may change."""
    supported = (each for each in option.pricings if _is_supported(each, size))
    return _quickest(np.array([_draws(each, size, mtbfs) for each in supported]))


def _quickest(drawn: np.ndarray) -> np.ndarray:
    """Take, at each MTBF, the draws of the plane whose best estimate is the least."""
    return np.take_along_axis(drawn, drawn[:, :1].argmin(axis=0)[None], axis=0)[0]


def _draws(pricing: Pricing, size: int, mtbfs: np.ndarray) -> np.ndarray:
    """Return the uncertain seconds, with a row for each draw and a column for each MTBF."""
    costs = pricing.costs(size)
    best, _ = pricing.expected(size, costs.each(lambda seconds: seconds[:1]), mtbfs)
    columns = costs.each(lambda seconds: seconds[:, None])
    places = np.arange(0, len(mtbfs), _MTBF_STRIDE)
    coarse, _ = pricing.expected(size, columns, mtbfs[places], _COARSE_STEPS)
    with np.errstate(all="ignore"):
        spread = np.log(coarse / coarse[0])
    spread = np.where(np.isfinite(coarse[0]), spread.clip(max=100), 0)
    return best * np.exp(make_interp_spline(places, spread, k=1, axis=1)(np.arange(len(mtbfs))))
