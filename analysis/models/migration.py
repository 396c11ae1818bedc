"""A model of format 1 in the fields of format 2. It predicts what it did."""

from typing import Any

Fields = dict[str, Any]


def from_version_1(kind: str, fields: Fields) -> Fields:
    return _jobs(fields) if kind == "jobs" else _ipc(fields)


def _jobs(fields: Fields) -> Fields:
    """Its formulas have p where log p is, and its intervals have one width at any distance."""
    models = {
        target: {
            "formulas": {
                group: {"costs": c, "exponents": {}} for group, c in m["formulas"].items()
            },
            "terms": ["1", "p", "n", "n²", "n²/p", "n²/√p", "n³/p"],
            "loads": [],
            "trees": m["trees"],
        }
        for target, m in fields["models"].items()
    }
    factors, fields["cores_per_node"] = fields.pop("factors"), fields.pop("ranks_per_node")
    intervals = {target: {"factor": factors[target], "reaches": {}} for target in models}
    return fields | {"models": models, "intervals": intervals}


def _ipc(fields: Fields) -> Fields:
    """It is trees alone, with no intervals and no record of what it was trained on."""
    whole_say = {"tree_share": 1, "factor": None}
    absent: Fields = {"stack": None, "ranges": {}, "applications": []}
    return fields | absent | {"known": whole_say, "unseen": whole_say}
