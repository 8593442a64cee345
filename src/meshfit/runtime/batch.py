"""One rank's micro-batches: documents laid end to end, with no padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshfit.runtime.data.corpus import IGNORED, Corpus
from meshfit.training.assignment import MicroBatch


class Batch(NamedTuple):
    ids: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens], from 0 in each document.
    documents: tuple[int, ...]
    labelled: Tensor  # The positions whose next token has a label.
    targets: Tensor  # Those labels.


def build_batch(
    corpus: Corpus, samples: Sequence[int], pieces: MicroBatch, replica: int, device: torch.device
) -> Batch | None:
    """None if the replica has nothing in this micro-batch. `samples` are the step's."""
    own = [(samples[p.sample], slice(p.start, p.stop)) for p in pieces if p.replica == replica]
    if not own:
        return None
    ids = np.concatenate([corpus.ids(sample)[span] for sample, span in own])
    targets = np.concatenate([corpus.targets(sample)[span] for sample, span in own])
    documents = tuple(length for sample, _ in own for length in corpus.shape(sample).documents)
    positions = np.concatenate([np.arange(length) for length in documents])
    (labelled,) = np.nonzero(targets != IGNORED)
    ids_t, positions_t, labelled_t, targets_t = (
        torch.from_numpy(array.astype(np.int64)).to(device)
        for array in (ids, positions, labelled, targets[labelled])
    )
    return Batch(ids_t[None], positions_t[None], documents, labelled_t, targets_t)
