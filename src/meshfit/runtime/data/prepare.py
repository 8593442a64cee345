"""Tokenises the user's data once, into a corpus in the cache."""

import hashlib
import itertools
import time
from collections.abc import Callable, Iterator
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from meshfit.errors import MeshfitError
from meshfit.runtime.data.cache import cached_folder
from meshfit.runtime.data.corpus import (
    Document,
    is_whole,
    write_corpus,
    write_order,
    write_summary,
)
from meshfit.runtime.data.encode import EncodedRow, Encoder, Encoding
from meshfit.runtime.data.mixing import pack, weighted_counts, weighted_order
from meshfit.runtime.data.readers import TextFile
from meshfit.runtime.data.reading import ReadingReport
from meshfit.runtime.data.sources import Source
from meshfit.runtime.data.splits import held_out_rows
from meshfit.runtime.data.tokenizer import TOKENIZER_FILES

# Part of the cache's key. Raise it when the same input would give other tokens or labels.
_ENCODING = 2
_FINGERPRINTS = "fingerprints.bin"
_PROGRESS_EVERY_S = 0.5
_CHUNK_ROWS = 2**20

# Receives a data set's name, and the rows and tokens of the corpus so far.
Progress = Callable[[str, int, int], None]


class RowSelection(NamedTuple):
    """The rows of one corpus."""

    sources: tuple[Source, ...]
    for_training: bool = True
    weights: tuple[float, ...] | None = None
    # With this share, training takes the rows that are not held out, and evaluation the others.
    held_out_share: float | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(file for source in self.sources for file in source.files)

    @property
    def name(self) -> str:
        names = " and ".join(source.name for source in self.sources)
        is_held_out_part = self.held_out_share and not self.for_training
        return f"{names} (held out)" if is_held_out_part else names


def prepare_corpus(
    selection: RowSelection, encoding: Encoding, progress: Progress = lambda *_: None
) -> Path:
    """Returns the corpus's folder, after writing it unless the cache has it."""
    return cached_folder(
        _cache_key(selection, encoding),
        is_whole,
        lambda folder: _CorpusBuilder(selection, encoding, progress).write(folder),
    )


def count_shared_rows(training: Path, evaluation: Path) -> tuple[int, int]:
    """Returns how many evaluation rows also occur in the training data, and how many there are."""
    held_out = np.fromfile(evaluation / _FINGERPRINTS, np.uint64)
    shared = np.zeros(len(held_out), np.bool_)
    with (training / _FINGERPRINTS).open("rb") as file:
        while len(chunk := np.fromfile(file, np.uint64, _CHUNK_ROWS)):
            shared |= np.isin(held_out, chunk)
    return int(shared.sum()), len(held_out)


class _CorpusBuilder:
    """Streams the selected rows through the encoder into a corpus."""

    def __init__(self, selection: RowSelection, encoding: Encoding, progress: Progress) -> None:
        self._selection, self._encoding, self._progress = selection, encoding, progress
        self._encoder = Encoder(encoding, selection.for_training)
        self._sizes: list[int] = []  # Each source's samples.
        self._rows = self._tokens = 0
        self._reported_at = time.monotonic()

    def write(self, folder: Path) -> None:
        with (folder / _FINGERPRINTS).open("wb") as fingerprints:
            summary = write_corpus(folder, self._samples(fingerprints))
        encoder, weights, counts = self._encoder, self._selection.weights, self._sizes
        if not summary.labelled:
            raise self._has_no_label(self._selection.name, encoder.reading)
        if self._selection.for_training:
            encoder.parser.check_mapped_columns_occurred()
        if weights and (counts := weighted_counts(self._sizes, weights)) != self._sizes:
            summary = write_order(folder, summary, weighted_order(self._sizes, counts))
        write_summary(
            folder,
            summary.replace(
                source_samples=tuple(zip(self._sizes, counts, strict=True)),
                stop_tokens=encoder.stop_tokens,
                template_tokens=encoder.template_tokens,
                reading=encoder.reading,
            ),
        )

    def _samples(self, fingerprints: BinaryIO) -> Iterator[list[Document]]:
        encoding = self._encoding
        for source in self._selection.sources:
            documents, size = self._documents(source, fingerprints), 0
            alone = ([document] for document in documents)
            for sample in pack(documents, encoding.seq_len) if encoding.pack else alone:
                size += 1
                yield sample
            if not size:
                name = self._selection._replace(sources=(source,)).name
                raise self._has_no_label(name, self._encoder.reading)
            self._sizes.append(size)

    def _documents(self, source: Source, fingerprints: BinaryIO) -> Iterator[Document]:
        for fingerprint, documents in self._encoded_rows(source):
            fingerprints.write(fingerprint)
            self._rows += 1
            self._tokens += sum(len(document.ids) for document in documents)
            if time.monotonic() - self._reported_at > _PROGRESS_EVERY_S:
                self._progress(source.name, self._rows, self._tokens)
                self._reported_at = time.monotonic()
            yield from documents

    def _encoded_rows(self, source: Source) -> Iterator[EncodedRow]:
        """A text file is divided by its pieces, and any other file before it is tokenised."""
        share, for_training = self._selection.held_out_share, self._selection.for_training
        is_taken: Iterator[bool] = itertools.repeat(True)
        if share:
            is_taken = (is_held_out != for_training for is_held_out in held_out_rows(share))
        for item in source:
            if isinstance(item, TextFile):
                yield from itertools.compress(self._encoder.encode(item), is_taken)
            elif next(is_taken):
                yield from self._encoder.encode(item)

    def _has_no_label(self, name: str, reading: ReadingReport) -> MeshfitError:
        if reading.lost_answers:
            cause = (
                f"Its answers begin after the cut at {self._encoding.seq_len:,} tokens: raise "
                f"--seq-len to {reading.needed_seq_len}."
            )
        elif self._selection.held_out_share:
            cause = "It has too few rows with an answer for this --eval-split."
        elif reading.dropped_rows or reading.rows > len(self._sizes):
            cause = "A row needs an answer, or a label other than -100 after its first token."
        else:
            cause = "It is empty. Add rows."
        return MeshfitError(f"{name} has no labelled token to learn from. {cause}")


def _cache_key(selection: RowSelection, encoding: Encoding) -> str:
    digest = hashlib.sha256(repr((_ENCODING, version("transformers"), selection[1:])).encode())
    for source in selection.sources:
        stats = [(str(path.resolve()), path.stat()) for path in source.files]
        files = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
        rows = source.name if source.dataset is not None else ""  # A split may be part of a file.
        digest.update(repr((rows, files)).encode())
    writes_date = False
    for name in TOKENIZER_FILES:
        if encoding.tokenizer and (path := encoding.tokenizer / name).is_file():
            content = path.read_bytes()
            writes_date |= b"strftime_now" in content
            digest.update(name.encode() + content)
    today = encoding.template_date if writes_date else date.min
    digest.update(repr(encoding._replace(tokenizer=None, template_date=today)).encode())
    return digest.hexdigest()[:24]
