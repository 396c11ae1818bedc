"""Applying a campaign's `[[exclude]]` rules in one pass over its combinations."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from solvemeter.benchmarks.campaign.job import Point, faults_of
from solvemeter.benchmarks.campaign.settings import Axes


def without_excluded(points: Sequence[Point], rules: Sequence[Axes]) -> list[Point]:
    """Return the points that match no rule. A rule matches if each of its keys lists their value.

    A set of rules is an integer with one bit for each, so a point meets all rules at once.
    """
    all_rules = (1 << len(rules)) - 1
    rules_with_key: dict[str, int] = defaultdict(int)
    rules_with_value: dict[tuple[str, Any], int] = defaultdict(int)
    for number, rule in enumerate(rules):
        for key, values in rule.items():
            rules_with_key[key] |= 1 << number
            for value in values:
                rules_with_value[key, value] |= 1 << number
    rules_without_key = {key: all_rules ^ having for key, having in rules_with_key.items()}

    def is_excluded(point: Point) -> bool:
        matching = all_rules
        for key, accepting in rules_without_key.items():
            for value in values_to_match(point, key):
                accepting |= rules_with_value.get((key, value), 0)
            matching &= accepting
        return matching != 0

    return [point for point in points if not is_excluded(point)]


def values_to_match(point: Point, key: str) -> tuple[Any, ...]:
    """Return the values by which a rule can name a point's setting.

    A point with `faults = "tolerance"` matches both that word and its number of faults.
    """
    if key == "faults":
        return point[key], faults_of(point)
    return (point[key],) if key in point else ()
