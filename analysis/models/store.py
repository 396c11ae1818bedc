"""Models on disk, as JSON. The format is in docs/formats.md."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from solvemeter.analysis.models.migration import Fields as Fields
from solvemeter.analysis.models.migration import from_version_1, from_version_2
from solvemeter.errors import InputError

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
