"""Builds a model in the best way that it does not lack."""

from collections.abc import Collection
from typing import Any

import torch

from meshfit.model.architecture import Architecture, Lack
from meshfit.runtime.models.document_model import DocumentModel
from meshfit.runtime.models.opaque_model import OpaqueModel
from meshfit.runtime.models.unit_model import UnitModel


def build_model(config: Any, device: torch.device, model: Architecture) -> UnitModel:
    if "units" in model.lacks:
        return OpaqueModel(config, device, model.layers)
    return in_units(config, device, model.lacks)


def in_units(config: Any, device: torch.device, lacks: Collection[Lack]) -> UnitModel:
    if "packing" in lacks:
        return DocumentModel(config, device, "eager" if "fused_attention" in lacks else "sdpa")
    return UnitModel(config, device)
