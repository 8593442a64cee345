"""For a model that cannot be taken apart: its own forward, a document at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from meshfit.runtime.data.batch import Batch
from meshfit.runtime.data.corpus import IGNORED
from meshfit.runtime.models.unit_model import UnitModel, fresh_tables


class OpaqueModel(UnitModel):
    """The first unit has every parameter, and the plan's other units are empty."""

    def __init__(self, config: Any, device: torch.device, layers: int) -> None:
        self._layers = layers
        super().__init__(config, device, "eager")

    def _take_apart(self) -> list[list[nn.Module]]:
        return [[self.module], *([] for _ in range(self._layers + 1))]

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        """Each document's, summed over its labelled tokens."""
        targets = torch.full_like(batch.places, IGNORED).index_put_(
            (batch.labelled,), batch.targets
        )
        documents = batch.ids.split(batch.documents, dim=1)
        for ids, own in zip(documents, targets.split(batch.documents), strict=True):
            logits = self.module(input_ids=ids, use_cache=False).logits[0].float()
            yield functional.cross_entropy(logits, own, ignore_index=IGNORED, reduction="sum")

    def _rotary_tables(self, rotary: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return fresh_tables(rotary, *args, **kwargs)
