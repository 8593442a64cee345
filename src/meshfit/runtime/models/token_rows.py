"""Trains some tokens' rows of a frozen embedding table or head, as peft's trainable tokens do.

The rows are a parameter of their own, which stands in for those rows of the table. Every tensor
rank has all of them, and uses those that lie in its part of the vocabulary.
"""

import bisect
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshfit.runtime.models.loss import TrainedRows

ROWS = "_trained_rows"  # What follows a table's name in that of its trained rows.


class TokenRows:
    def __init__(self, tokens: Sequence[int], vocabulary: range, device: torch.device) -> None:
        """`tokens` are in rising order, and `vocabulary` is this rank's part."""
        first, last = (bisect.bisect_left(tokens, at) for at in (vocabulary.start, vocabulary.stop))
        self._own = slice(first, last)
        self._local_ids = torch.tensor(tokens, device=device) - vocabulary.start

    def install(self, embedding: Any) -> None:
        """Makes the embedding look those tokens up in its trained rows, if it has any."""
        if not hasattr(embedding, "weight" + ROWS):
            return
        look_up = embedding.forward

        def forward(ids: Tensor) -> Tensor:
            # A copy of the module does to the rows whatever it does to its own, such as scaling.
            small = copy.copy(embedding)
            small._parameters = {"weight": getattr(embedding, "weight" + ROWS)}
            is_trained, places = (ids[..., None] == self._local_ids).max(dim=-1)
            rows = type(embedding).forward(small, places)
            return torch.where(is_trained[..., None], rows, look_up(ids))

        embedding.forward = forward

    def write_into(self, head: Any) -> TrainedRows | None:
        """Overwrites those rows of the head's frozen weight, which is never saved."""
        if (rows := getattr(head, "weight" + ROWS, None)) is None:
            return None
        columns = self._local_ids[self._own]
        head.weight.index_copy_(0, columns, rows.detach()[self._own])
        return TrainedRows(rows, self._own, columns)
