"""Reads rows that are already tokenised, with their labels and masks."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshfit.errors import MeshfitError, nearest
from meshfit.runtime.data.corpus import IGNORED, Document
from meshfit.runtime.data.fields import has_value, parse_json

LABEL_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask"),
    *("loss_mask", "label_mask", "response_mask"),
)


class Tokens(NamedTuple):
    """A row that is already tokenised. It has several documents if it was packed."""

    documents: list[Document]


def read_token_row(row: dict[str, Any]) -> Tokens:
    """Takes `input_ids` and the columns that belong to it out of the row."""
    ids = _integers(row, "input_ids")
    # If it were passed over, a misspelt `labels` would silently train on every token.
    lists = [key for key, value in row.items() if isinstance(value, list) and "mask" not in key]
    if "labels" not in row and (misspelt := nearest("labels", lists, 0.8)):
        raise MeshfitError(f"unknown key {misspelt[0]}. Did you mean labels?")
    labels = _integers(row, "labels", len(ids)) if has_value(row, "labels") else ids
    for key in LABEL_MASKS:
        if has_value(row, key):
            labels = np.where(_integers(row, key, len(ids)), labels, IGNORED)
    starts = _document_starts(row, len(ids))
    if has_value(row, "attention_mask"):
        unpadded = _integers(row, "attention_mask", len(ids)) != 0
        ids, labels, starts = ids[unpadded], labels[unpadded], starts[unpadded]
    if not (cuts := np.flatnonzero(starts[1:]) + 1).size:
        return Tokens([Document(ids, labels)])
    return Tokens(list(map(Document, np.split(ids, cuts), np.split(labels, cuts))))


def _integers(row: dict[str, Any], key: str, length: int | None = None) -> NDArray[np.int64]:
    """Takes a column of whole numbers out of the row."""
    values = parse_json(row.pop(key), key)
    if "mask" in key and isinstance(values, list):
        if not all(value in (0, 1) for value in values):
            raise MeshfitError(f"{key} must hold only 0 and 1, since tokens have equal weights.")
        values = list(map(int, values))
    if not isinstance(values, list) or not set(map(type, values)) <= {int}:
        raise MeshfitError(f"{key} must be a list of whole numbers, not {values!r:.40}.")
    if length not in (None, len(values)):
        raise MeshfitError(
            f"{key} has {len(values)} entries and input_ids has {length}. Make them equally long."
        )
    try:
        return np.array(values, np.int64)
    except OverflowError as error:
        raise MeshfitError(f"{key} has a number too large to be a token. Check the row.") from error


def _document_starts(row: dict[str, Any], length: int) -> NDArray[np.bool_]:
    """Marks where each document of a packed row starts, by the columns that TRL writes."""
    starts = np.zeros(length, np.bool_)
    if has_value(row, "position_ids"):
        starts |= _integers(row, "position_ids", length) == 0
    if has_value(row, "seq_lengths"):
        lengths = _integers(row, "seq_lengths")
        if lengths.sum() != length or lengths.min() < 1:
            raise MeshfitError(f"seq_lengths must be positive and add up to {length} tokens.")
        starts[lengths.cumsum() - lengths] = True
    return starts
