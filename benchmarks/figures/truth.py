"""Comparing the figures of `show --json` with the truth that programs/waits.c prints."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any


def errors_in_points(
    shown: Mapping[str, Any], truths: Sequence[Mapping[str, float]]
) -> dict[str, float]:
    """Return the error of each wait and efficiency in percentage points.

    `truths` has what each rank printed. A wait is taken as a fraction of all ranks' time.
    """
    useful, seconds, ideal = (
        [rank[key] for rank in truths] for key in ("useful", "seconds", "ideal")
    )
    efficiencies = {
        "parallel_efficiency": fmean(useful) / max(seconds),
        "load_balance": fmean(useful) / max(useful),
        "serialisation_efficiency": max(useful) / max(ideal),
        "transfer_efficiency": max(ideal) / max(seconds),
    }
    errors = {name: 100 * (shown[name] - true) for name, true in efficiencies.items()}
    for kind, found in shown["waits"].items():
        true = sum(rank.get(kind, 0) for rank in truths)
        errors[kind] = 100 * (found - true) / (len(truths) * max(seconds))
    return errors
