"""A model without its weights, as the planner and as transformers see it."""

import json
import tempfile
from pathlib import Path
from typing import Any

from meshfit.model.architecture import Architecture, Lack
from meshfit.model.source import base_model, catalogue, catalogue_id, config_path
from meshfit.runtime.models.admission import admit, read_any
from meshfit.runtime.models.unit_model import read_config


def described(model: str) -> tuple[Architecture, Any]:
    """As in planning, a model of the catalogue needs no network."""
    if (known := catalogue_id(base_model(model))) is None:
        path = config_path(model)
        return admit(path, model), read_config(path)
    keys = {key: value for key, value in catalogue()[known].items() if key != "also"}
    return from_keys(keys, model)


def from_keys(
    keys: dict[str, Any], name: str, lacks: tuple[Lack, ...] | None = None
) -> tuple[Architecture, Any]:
    """A copy of another model is told what that `lacks`, and needs no trial of its own."""
    with tempfile.TemporaryDirectory(prefix="meshfit-") as scratch:
        path = Path(scratch) / "config.json"
        path.write_text(json.dumps(keys), encoding="utf-8")
        model = admit(path, name) if lacks is None else read_any(path, name).replace(lacks=lacks)
        return model, read_config(path)
