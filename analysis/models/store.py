"""Saving and loading models as JSON, and upgrading files of format versions 1 and 2.

docs/reference/formats.md describes the format.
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

#: A model, or a part of one, as a JSON object.
Fields = dict[str, Any]

#: The statuses in the notes of a format 2 model that show that some of its jobs failed.
_FAILED_STATUSES = {"failed", "singular", "unrecoverable", "unrecovered", "timeout", "vanished"}

_FORMAT, _FORMAT_VERSION = "solvemeter-model", 3
_MAX_BYTES = 2**28
#: The exceptions that parsing a damaged file, or building a model from it, can raise.
_DAMAGE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    msgspec.ValidationError,
)

_Model = TypeVar("_Model")


def save_model(path: Path, kind: str, fields: Fields) -> None:
    """Write a model's fields to a JSON file, with the model's kind and a checksum."""
    document = {"format": _FORMAT, "format_version": _FORMAT_VERSION, "kind": kind}
    fields = json.loads(json.dumps(fields, allow_nan=False))
    path.write_text(json.dumps(document | {"crc32": _checksum(fields), "model": fields}))


def load_model(path: Path, kind: str, build: Callable[[Fields], _Model]) -> _Model:
    """Read a model file of the given kind, and return the model that `build` makes of its fields.

    Fields of an earlier format version are upgraded first. Raise `InputError` if the file is
    unreadable, damaged, of another kind or of a later version.
    """
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(_MAX_BYTES))
        if document["format"] != _FORMAT:
            raise ValueError
        if document["format_version"] > _FORMAT_VERSION:
            raise InputError(f"{path} is from a newer solvemeter; upgrade to use it")
        if document["kind"] != kind:
            command = f"solvemeter predict {document['kind']}"
            raise InputError(f"{path} is another kind of model; use it with {command}")
        fields = document["model"]
        if "crc32" in document and document["crc32"] != _checksum(fields):
            raise InputError(f"{path} is damaged: its checksum does not match; restore a copy")
        if document["format_version"] <= 1:
            fields = _from_version_1(kind, fields)
        if document["format_version"] <= 2:
            fields = _from_version_2(kind, fields)
        return build(fields)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError:
        raise
    except _DAMAGE_ERRORS:
        raise InputError(f"{path} is damaged, or not a model from solvemeter train") from None


def _checksum(fields: Fields) -> int:
    """Return a CRC-32 of the fields that does not depend on the layout of the JSON text."""
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _from_version_1(kind: str, fields: Fields) -> Fields:
    return _jobs_from_version_1(fields) if kind == "jobs" else _ipc_from_version_1(fields)


def _from_version_2(kind: str, fields: Fields) -> Fields:
    return _jobs_from_version_2(fields) if kind == "jobs" else _ipc_from_version_2(fields)


def _jobs_from_version_1(fields: Fields) -> Fields:
    """Upgrade the fields of a job model from format 1 to format 2.

    The formulas of format 1 have a term in p in place of log p, and its intervals do not widen
    outside the training range.
    """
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
    """Upgrade the fields of an IPC model from format 1 to format 2.

    Format 1 has only trees: no CPI stack, no intervals and no record of the training data.
    """
    trees_only = {"tree_share": 1, "factor": None}
    absent: Fields = {"stack": None, "ranges": {}, "applications": []}
    return fields | absent | {"known": trees_only, "unseen": trees_only}


def _jobs_from_version_2(fields: Fields) -> Fields:
    """Upgrade the fields of a job model from format 2 to format 3.

    Format 2 records neither the origin nor the failed configurations, so both are inferred from the
    statuses in its notes. The C6EnPLS study's solves end as `completed` or `unrecovered`, and
    solvemeter's never do. The study's only failed configurations are those of ScaLAPACK with
    faults.
    """
    seen, notes = fields["features"], fields["notes"]
    solvers = [solver for solver in seen["solver"] if solver]
    used, left_out = (
        _statuses_in_note(notes, "jobs used: "),
        _statuses_in_note(notes, "jobs left out: "),
    )
    origin: Fields
    outcomes: Fields | None
    if solvers and used & {"completed", "unrecovered"}:
        origin = {"implementation": STUDY, "machine": STUDY_MACHINE}
        outcomes = {"scalapack": {"settings": {"faults": [0, 1]}, "solved": [True, False]}}
    else:
        origin = {"implementation": SOLVEMETER if solvers else OWN_PROGRAM, "machine": None}
        outcomes = None if (used | left_out) & _FAILED_STATUSES else {}
    # There is a formula for each program and precision that training saw together.
    groups = {group for model in fields["models"].values() for group in model["formulas"]}
    scopes = {}
    for program in solvers or seen["command"]:
        precisions = [each for each in seen["precision"] if f"{program} {each}" in groups]
        own = seen | {"precision": precisions or seen["precision"]}
        scopes[program] = {"seen": own, "shapes": []}
    return fields | {"origin": origin, "scopes": scopes, "outcomes": outcomes}


def _statuses_in_note(notes: list[str], prefix: str) -> set[str]:
    """Return the job statuses that are counted in the notes that start with `prefix`.

    >>> sorted(_statuses_in_note(["jobs used: 5,600 completed, 2 failed"], "jobs used: "))
    ['completed', 'failed']
    """
    own = (note for note in notes if note.startswith(prefix))
    return {status for note in own for status in re.findall(r"\d (\w+)", note)}


def _ipc_from_version_2(fields: Fields) -> Fields:
    """Upgrade the fields of an IPC model from format 2 to format 3.

    Format 2 names no CPU, and has a single concurrency range for all of its applications.
    """
    concurrency = fields["ranges"].get("node_concurrency")
    ranges = dict.fromkeys(fields["applications"], concurrency) if concurrency else {}
    return fields | {"plain_trees": None, "reach": {"ranges": ranges}, "cpu": None}
