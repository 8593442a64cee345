"""One rank's micro-batches: documents laid end to end, and its share of their tokens."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshfit.runtime.data.corpus import IGNORED, Corpus
from meshfit.runtime.parallel.mesh import Mesh
from meshfit.training.assignment import MicroBatch, zigzag
from meshfit.units import ceil_div

Array = NDArray[np.integer]


class Batch(NamedTuple):
    """A few tokens of padding at the end give each tensor rank equally many, and at least one.

    They have no label and no other token sees them, so they change nothing.
    """

    ids: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens], from 0 in each document.
    places: Tensor  # [tokens]: where each one is among those of all the documents.
    # The whole replica's. Where attention gets the padding too, that is the last one.
    documents: tuple[int, ...]
    real: int  # The tokens before the padding.
    labelled: Tensor  # The tokens whose next one has a label.
    targets: Tensor  # Those labels.


def build_batch(
    corpus: Corpus, samples: Sequence[int], pieces: MicroBatch, mesh: Mesh
) -> Batch | None:
    """`samples` are the step's. None if the replica has nothing to do in this micro-batch."""
    own = [(samples[p.sample], slice(p.start, p.stop)) for p in pieces if p.replica == mesh.replica]
    nothing = np.zeros(0, np.int32)
    ids = np.concatenate([nothing, *(corpus.ids(sample)[span] for sample, span in own)])
    targets = np.concatenate([nothing, *(corpus.targets(sample)[span] for sample, span in own)])
    documents = tuple(length for sample, _ in own for length in corpus.shape(sample).documents)
    return share_of(ids, targets, documents, mesh)


def share_of(ids: Array, targets: Array, documents: tuple[int, ...], mesh: Mesh) -> Batch | None:
    """This rank's part of a replica's tokens. With none, others' may still need its experts."""
    if not documents and mesh.stage.ep * mesh.stage.expert_tp == 1:
        return None
    cp, tp, rank = mesh.stage.cp, mesh.stage.tp, mesh.context.index
    positions = np.concatenate([np.arange(length) for length in (0, *documents)])
    if cp > 1 and mesh.stage.cp_kind == "ring":
        starts = itertools.accumulate(documents, initial=0)
        runs = [
            np.arange(start + run.start, start + run.stop)
            for start, length in zip(starts, documents, strict=False)
            for run in zigzag(length, cp, rank)
        ]
        places = np.concatenate([np.arange(0), *runs])
        tokens = ceil_div(max(1, len(places)), tp) * tp
    else:
        tokens = ceil_div(max(1, len(ids)), cp * tp) * tp
        places = np.arange(len(ids))[rank * tokens : (rank + 1) * tokens]
        documents += (padding,) if (padding := cp * tokens - len(ids)) else ()
    (labelled,) = np.nonzero(targets[places] != IGNORED)

    def on_device(array: Array, length: int | None = None) -> Tensor:
        padded = np.pad(array, (0, (length or len(array)) - len(array)))
        return torch.from_numpy(padded.astype(np.int64)).to(mesh.device)

    return Batch(
        on_device(ids[places], tokens)[None],
        on_device(positions[places], tokens)[None],
        on_device(places, tokens),
        documents,
        len(places),
        on_device(labelled),
        on_device(targets[places][labelled]),
    )
