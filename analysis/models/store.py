"""Models on disk, as JSON. The format is in docs/formats.md."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import xgboost

from solvemeter.analysis.models.migration import Fields as Fields
from solvemeter.analysis.models.migration import from_version_1
from solvemeter.errors import InputError
from solvemeter.harness.storage.atomic import replacing

FORMAT, FORMAT_VERSION = "solvemeter-model", 2
_LARGEST_BYTES = 2**28

Model = TypeVar("Model")


def save_model(path: Path, kind: str, fields: Fields) -> None:
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, "kind": kind, "model": fields}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(document, allow_nan=False))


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
        return build(from_version_1(kind, fields) if document["format_version"] == 1 else fields)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged, or not a model from solvemeter train") from None


def trees_as_fields(booster: xgboost.Booster) -> Fields:
    return json.loads(booster.save_raw("json"))


def trees_from_fields(fields: Fields) -> xgboost.Booster:
    return xgboost.Booster(model_file=bytearray(json.dumps(fields).encode()))
