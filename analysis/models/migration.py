"""Stored models of older formats, each put into the fields of the next format."""

import re
from typing import Any

from solvemeter.analysis.models.origin import OWN_PROGRAM, SOLVEMETER, STUDY, STUDY_MACHINE

Fields = dict[str, Any]

_FAILURES = {"failed", "singular", "unrecoverable", "unrecovered", "timeout", "vanished"}


def from_version_1(kind: str, fields: Fields) -> Fields:
    return _jobs_from_version_1(fields) if kind == "jobs" else _ipc_from_version_1(fields)


def from_version_2(kind: str, fields: Fields) -> Fields:
    return _jobs_from_version_2(fields) if kind == "jobs" else _ipc_from_version_2(fields)


def _jobs_from_version_1(fields: Fields) -> Fields:
    """Format 1 has p in its formulas where log p is, and intervals of one width."""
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


def _ipc_from_version_1(fields: Fields) -> Fields:
    """Format 1 is trees alone, with no intervals and no record of what it was trained on."""
    whole_say = {"tree_share": 1, "factor": None}
    absent: Fields = {"stack": None, "ranges": {}, "applications": []}
    return fields | absent | {"known": whole_say, "unseen": whole_say}


def _jobs_from_version_2(fields: Fields) -> Fields:
    """Format 2 records no origin and no failures, so they are inferred from its notes.

    The solves of the study end as `completed` or `unrecovered`, and solvemeter's own never do. The
    study's only configurations that failed are those of ScaLAPACK with faults.
    """
    seen, notes = fields["features"], fields["notes"]
    solvers = [solver for solver in seen["solver"] if solver]
    used, left_out = _statuses(notes, "jobs used: "), _statuses(notes, "jobs left out: ")
    origin: Fields
    outcomes: Fields | None
    if solvers and used & {"completed", "unrecovered"}:
        origin = {"implementation": STUDY, "machine": STUDY_MACHINE}
        outcomes = {"scalapack": {"settings": {"faults": [0, 1]}, "solved": [True, False]}}
    else:
        origin = {"implementation": SOLVEMETER if solvers else OWN_PROGRAM, "machine": None}
        outcomes = None if (used | left_out) & _FAILURES else {}
    # There is a formula for each program and precision that training saw together.
    groups = {group for model in fields["models"].values() for group in model["formulas"]}
    scopes = {}
    for program in solvers or seen["command"]:
        precisions = [each for each in seen["precision"] if f"{program} {each}" in groups]
        own = seen | {"precision": precisions or seen["precision"]}
        scopes[program] = {"seen": own, "shapes": []}
    return fields | {"origin": origin, "scopes": scopes, "outcomes": outcomes}


def _statuses(notes: list[str], beginning: str) -> set[str]:
    """Return the statuses that the note with this beginning counts.

    >>> sorted(_statuses(["jobs used: 5,600 completed, 2 failed"], "jobs used: "))
    ['completed', 'failed']
    """
    own = (note for note in notes if note.startswith(beginning))
    return {status for note in own for status in re.findall(r"\d (\w+)", note)}


def _ipc_from_version_2(fields: Fields) -> Fields:
    """Format 2 names no CPU, and has one range of concurrency for all of its applications."""
    concurrency = fields["ranges"].get("node_concurrency")
    ranges = dict.fromkeys(fields["applications"], concurrency) if concurrency else {}
    return fields | {"plain_trees": None, "reach": {"ranges": ranges}, "cpu": None}
