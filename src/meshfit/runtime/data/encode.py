"""Turns rows and text files into documents: tokens, and a label for each."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.files import open_text
from meshfit.runtime.data.chat import Span, check_messages, render_chat
from meshfit.runtime.data.corpus import IGNORED, Document
from meshfit.runtime.data.sources import Row, TextFile
from meshfit.runtime.data.tokenizer import load_tokenizer

_KEYS = ("input_ids", "messages", "prompt", "completion", "text")
# A text file is tokenised a window at a time. Each window also sees a margin of its neighbours,
# so that its tokens are those that the whole file would give.
WINDOW_CHARS, MARGIN_CHARS = 2**18, 2**12

Ids = NDArray[np.int64]


class Encoder:
    def __init__(self, tokenizer: Path | None, vocab: int, seq_len: int, add_eos: bool) -> None:
        self._folder, self._vocab, self._seq_len, self._add_eos = tokenizer, vocab, seq_len, add_eos
        self.cut_rows = 0

    def documents(self, item: Row | TextFile) -> Iterator[Document]:
        """A row gives one document, or none if it is empty. A text file gives its pieces."""
        if isinstance(item, TextFile):
            yield from self._pieces(item.path)
            return
        try:
            ids, labels = self._row(item.fields)
            self._check_vocabulary(ids, "input_ids" if "input_ids" in item.fields else "the text")
            self._check_vocabulary(labels[labels != IGNORED], "labels")
        except MeshfitError as error:
            raise MeshfitError(f"{item.where}: {error}") from error
        self.cut_rows += len(ids) > self._seq_len
        if len(ids):
            yield Document(ids[: self._seq_len], labels[: self._seq_len])

    @cached_property
    def _tokenizer(self) -> Any:
        if self._folder is None:
            raise MeshfitError(
                "text needs a tokenizer, and the model has none. Name one with --tokenizer, or "
                "give rows of input_ids."
            )
        return load_tokenizer(self._folder)

    def _row(self, fields: Any) -> tuple[Ids, Ids]:
        if not isinstance(fields, dict):
            raise MeshfitError(
                f'a row must be an object, such as {{"text": ...}}, not {fields!r:.40}.'
            )
        # Parquet gives every row the keys of all the others, as nulls.
        row = {key: value for key, value in fields.items() if value is not None}
        if "input_ids" in row:
            return _given_ids(row)
        if "messages" in row:
            return self._chat(check_messages(row["messages"], "messages"), row.get("tools"))
        if "prompt" in row and "completion" in row:
            return self._completion(row)
        if "text" in row:
            text = _text(row, "text")
            ids = self._tokenize(text, special=True)[0] if text else np.zeros(0, np.int64)
            ids = self._ending_in_eos(ids) if self._add_eos and text else ids
            return ids, ids
        similar = [near for key in row for near in nearest(key, set(_KEYS) - row.keys(), 0.7)[:1]]
        raise MeshfitError(
            "a row needs text, messages, prompt and completion, or input_ids; this one has "
            f"{', '.join(row) or 'no values'}.{did_you_mean(similar)}"
        )

    def _chat(self, messages: list[Any], tools: object, first_labelled: int = 0) -> tuple[Ids, Ids]:
        if not messages:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        text, spans = render_chat(self._tokenizer, messages, tools, first_labelled)
        ids, offsets = self._tokenize(text, special=False)  # The template writes those itself.
        return ids, np.where(_overlaps(offsets, spans), ids, IGNORED)

    def _completion(self, row: dict[str, Any]) -> tuple[Ids, Ids]:
        if isinstance(row["prompt"], list):
            prompt, answer = (check_messages(row[key], key) for key in ("prompt", "completion"))
            return self._chat(prompt + answer, row.get("tools"), first_labelled=len(prompt))
        question = _text(row, "prompt")
        ids, offsets = self._tokenize(question + _text(row, "completion"), special=True)
        answered = np.flatnonzero(offsets[:, 1] > len(question))
        first = answered[0] if len(answered) else len(ids)
        ids = self._ending_in_eos(ids)  # Or the model would never learn to stop.
        return ids, np.where(np.arange(len(ids)) >= first, ids, IGNORED)

    def _pieces(self, path: Path) -> Iterator[Document]:
        pending = np.zeros(0, np.int64)
        for ids in self._file_tokens(path):
            pending = np.concatenate([pending, ids])
            whole = len(pending) - len(pending) % self._seq_len
            yield from (Document(p, p) for p in pending[:whole].reshape(-1, self._seq_len))
            pending = pending[whole:]
        if len(pending):
            yield Document(pending, pending)

    def _file_tokens(self, path: Path) -> Iterator[Ids]:
        with open_text(path) as file:
            behind, window = "", file.read(WINDOW_CHARS)
            while window:
                ahead = file.read(WINDOW_CHARS)
                try:
                    yield self._window_tokens(behind, window, ahead[:MARGIN_CHARS])
                except MeshfitError as error:
                    raise MeshfitError(f"{path}: {error}") from error
                behind, window = window[-MARGIN_CHARS:], ahead

    def _window_tokens(self, behind: str, window: str, ahead: str) -> Ids:
        """The tokens that start in `window`."""
        if "\0" in window:
            raise MeshfitError("it holds NUL bytes, so it is not text. Save it as UTF-8.")
        ids, offsets = self._tokenize(behind + window + ahead, special=True)
        # The tokens that a tokenizer adds at the two ends have the offset 0.
        starts = np.maximum.accumulate(offsets[:, 0])
        first, stop = np.searchsorted(starts, [len(behind), len(behind) + len(window)])
        ids = ids[first : stop if ahead else None]
        ids = self._ending_in_eos(ids) if self._add_eos and not ahead else ids
        self._check_vocabulary(ids, "the text")
        return ids

    def _tokenize(self, text: str, special: bool) -> tuple[Ids, Ids]:
        """The ids, and each one's range of characters."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MeshfitError(
                f"the text holds half of a surrogate pair, {text[error.start]!r}. Remove it."
            ) from error
        found = self._tokenizer(text, add_special_tokens=special, return_offsets_mapping=True)
        offsets = np.array(found["offset_mapping"], np.int64).reshape(-1, 2)
        return np.array(found["input_ids"], np.int64), offsets

    def _ending_in_eos(self, ids: Ids) -> Ids:
        eos = self._tokenizer.eos_token_id
        return ids if eos is None or (len(ids) and ids[-1] == eos) else np.append(ids, eos)

    def _check_vocabulary(self, ids: Ids, field: str) -> None:
        if len(outside := ids[(ids < 0) | (ids >= self._vocab)]):
            raise MeshfitError(
                f"{field} has the token {outside[0]}, outside the model's vocabulary (0 to "
                f"{self._vocab - 1}). Use this model's own tokenizer."
            )


def _text(row: dict[str, Any], key: str) -> str:
    text = row[key]
    if not isinstance(text, str):
        raise MeshfitError(f"{key} must be text, not {text!r:.40}.")
    return text


def _integers(row: dict[str, Any], key: str, length: int | None = None) -> Ids:
    values = row[key]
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


def _given_ids(row: dict[str, Any]) -> tuple[Ids, Ids]:
    ids = _integers(row, "input_ids")
    # Passed over, a misspelt `labels` would silently train on every token.
    lists = [key for key, value in row.items() if isinstance(value, list)]
    if "labels" not in row and (misspelt := nearest("labels", lists, 0.8)):
        raise MeshfitError(f"unknown key {misspelt[0]}. Did you mean labels?")
    labels = _integers(row, "labels", len(ids)) if "labels" in row else ids
    if "attention_mask" not in row:
        return ids, labels
    unpadded = _integers(row, "attention_mask", len(ids)) != 0
    return ids[unpadded], labels[unpadded]


def _overlaps(offsets: Ids, spans: Sequence[Span]) -> NDArray[np.bool_]:
    inside = np.zeros(len(offsets), np.bool_)
    for start, stop in spans:
        inside |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
    return inside
