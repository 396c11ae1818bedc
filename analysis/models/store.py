"""Models on disk, as JSON. The format is in docs/formats.md.

Stored models of older formats, each put into the fields of the next format.
"""

import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from solvemeter.analysis.models.origin import OWN_PROGRAM, SOLVEMETER, STUDY, STUDY_MACHINE
from solvemeter.errors import InputError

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


FORMAT, FORMAT_VERSION = "solvemeter-model", 3
_LARGEST_BYTES = 2**28
_SIGNS_OF_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    msgspec.ValidationError,
)

Model = TypeVar("Model")


def save_model(path: Path, kind: str, fields: Fields) -> None:
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, "kind": kind}
    fields = json.loads(json.dumps(fields, allow_nan=False))
    path.write_text(json.dumps(document | {"crc32": _checksum(fields), "model": fields}))


def load_model(path: Path, kind: str, build: Callable[[Fields], Model]) -> Model:
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(_LARGEST_BYTES))
        if document["format"] != FORMAT:
            raise ValueError
        if document["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} is from a newer solvemeter; upgrade to use it")
        if document["kind"] != kind:
            raise InputError(f"{path} is a model for: solvemeter predict {document['kind']}")
        fields = document["model"]
        if "crc32" in document and document["crc32"] != _checksum(fields):
            raise InputError(f"{path} is damaged: its checksum does not match; restore a copy")
        if document["format_version"] <= 1:
            fields = from_version_1(kind, fields)
        if document["format_version"] <= 2:
            fields = from_version_2(kind, fields)
        return build(fields)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError:
        raise
    except _SIGNS_OF_DAMAGE:
        raise InputError(f"{path} is damaged, or not a model from solvemeter train") from None


def _checksum(fields: Fields) -> int:
    """Of the values, so that it holds however the text is laid out."""
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
