"""Reads the weights of quantised checkpoints."""

from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import read_json


def check_quantisation(config: Path, model: str) -> None:
    """Refuses a checkpoint whose weights meshfit cannot read, before they are downloaded."""
    if read_json(config).get("quantization_config"):
        raise MeshfitError(
            f"{model} is quantised (quantization_config), and meshfit trains full weights. "
            "Use the unquantised model."
        )
