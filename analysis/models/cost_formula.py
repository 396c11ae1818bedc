"""A sum of a job's costs, which holds beyond the jobs that it was fitted to."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from solvemeter.analysis.models.fitting import fit_costs

_STEEPEST = 6.0
Logarithms = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Formula:
    """With `exponents`, each term has a second cost, which goes with a product of powers.

    So it can say that a part of the time goes with 1/frequency, or with a parameter's cube.
    """

    costs: list[float]
    exponents: dict[str, float]

    @classmethod
    def fit(cls, terms: np.ndarray, logarithms: Logarithms, values: np.ndarray) -> "Formula":
        varied = {name: column for name, column in logarithms.items() if np.ptp(column)}
        exponents = _fit_exponents(terms, varied, values) if varied else {}
        return cls(fit_costs(_with_powers(terms, varied, exponents), values).tolist(), exponents)

    def apply(self, terms: np.ndarray, logarithms: Logarithms) -> np.ndarray:
        return _with_powers(terms, logarithms, self.exponents) @ self.costs


def _with_powers(
    terms: np.ndarray, logarithms: Logarithms, exponents: Mapping[str, float]
) -> np.ndarray:
    if not exponents:
        return terms
    powers = np.exp(np.sum([power * logarithms[name] for name, power in exponents.items()], axis=0))
    return np.hstack([terms, terms * powers[:, None]])


def _fit_exponents(
    terms: np.ndarray, logarithms: Logarithms, values: np.ndarray
) -> dict[str, float]:
    def errors(exponents: Mapping[str, float]) -> np.ndarray:
        both = _with_powers(terms, logarithms, exponents)
        return np.log(values / (both @ fit_costs(both, values, rounds=1)))

    def named(exponents: np.ndarray) -> dict[str, float]:
        return dict(zip(logarithms, exponents.tolist(), strict=True))

    # The search starts from the powers that the whole of the cost would have.
    centred = np.column_stack([column - column.mean() for column in logarithms.values()])
    start = np.linalg.lstsq(centred, errors({}))[0].clip(-_STEEPEST, _STEEPEST)
    bounds = -_STEEPEST, _STEEPEST
    return named(least_squares(lambda x: errors(named(x)), start, bounds=bounds, max_nfev=20).x)
