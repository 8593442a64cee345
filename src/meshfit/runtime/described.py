"""A model without its weights, as the planner and as transformers see it."""

import json
import tempfile
from pathlib import Path
from typing import Any

from meshfit.model.architecture import Architecture
from meshfit.model.source import catalogue, config_path, read_config_file
from meshfit.runtime import find_reader
from meshfit.runtime.inputs import check_trainable
from meshfit.runtime.model import read_config


def described(model: str) -> tuple[Architecture, Any]:
    """As in planning, a model of the catalogue needs no network."""
    known = {name.lower(): keys for name, keys in catalogue().items()}.get(model.lower())
    if known is None or Path(model).exists():
        return _read(config_path(model), model)
    return from_keys({key: value for key, value in known.items() if key != "also"}, model)


def from_keys(keys: dict[str, Any], name: str) -> tuple[Architecture, Any]:
    with tempfile.TemporaryDirectory(prefix="meshfit-") as scratch:
        path = Path(scratch) / "config.json"
        path.write_text(json.dumps(keys), encoding="utf-8")
        return _read(path, name)


def _read(path: Path, name: str) -> tuple[Architecture, Any]:
    architecture = read_config_file(path, name, find_reader())
    check_trainable(path, name)
    return architecture, read_config(path)
