"""Tokenised samples on disk, memory-mapped so that a corpus may exceed memory.

ids.bin        int32, every token
targets.bin    int32, the label that each token predicts, or -100
documents.bin  int64 pairs: the tokens, and the labelled ones, before each document
samples.bin    int64: the documents before each sample
order.bin      int64: the stored sample that each of an epoch's is, if some are repeated
"""

import contextlib
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshfit.files import read_json
from meshfit.runtime.data.reading import ReadingReport
from meshfit.training.job import Lengths, Sample
from meshfit.values import Index, Value

IGNORED = -100
_FILES = ("ids", "targets", "documents", "samples")
_ORDER = "order.bin"
_SUMMARY = "summary.json"
_QUANTILES = 256


class Document(NamedTuple):
    ids: NDArray[np.int64]
    labels: NDArray[np.int64]  # Unshifted: a token's own label.


class Summary(Value):
    """A corpus's totals over one epoch, in which a repeated sample counts each time."""

    samples: Index
    documents: Index
    tokens: Index
    labelled: Index
    longest: Index
    longest_document: Index
    quantiles: tuple[Index, ...]
    # Of the tokens, labels and boundaries, so it does not depend on the files' names or form.
    digest: str
    stop_tokens: tuple[Index, ...] = ()  # Those that end an assistant's turn, commonest first.
    template_tokens: tuple[Index, ...] = ()  # The tokenizer's added tokens that occur in chats.
    # For each data set, its stored samples and its samples in an epoch.
    source_samples: tuple[tuple[Index, Index], ...] = ()
    reading: ReadingReport = ReadingReport()
    file_bytes: tuple[tuple[str, Index], ...] = ()

    @property
    def lengths(self) -> Lengths:
        return Lengths(
            longest=self.longest,
            mean=self.tokens / self.samples,
            mean_document=self.tokens / self.documents,
            labelled_share=self.labelled / self.tokens,
            quantiles=self.quantiles,
        )


def write_corpus(folder: Path, samples: Iterable[Sequence[Document]]) -> Summary:
    """Writes the samples' files, and returns their summary."""
    digest = hashlib.sha256()
    documents = tokens = labelled = longest_document = 0
    lengths: Counter[int] = Counter()
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in _FILES}

        def write(name: str, values: object, dtype: str) -> None:
            content = np.asarray(values, dtype).tobytes()
            digest.update(content)
            files[name].write(content)

        write("documents", (0, 0), "<i8")
        write("samples", 0, "<i8")
        for sample in samples:
            before = tokens
            for ids, labels in sample:
                targets = np.append(labels[1:], IGNORED)
                tokens, longest_document = tokens + len(ids), max(longest_document, len(ids))
                labelled += int(np.count_nonzero(targets != IGNORED))
                write("ids", ids, "<i4")
                write("targets", targets, "<i4")
                write("documents", (tokens, labelled), "<i8")
            documents += len(sample)
            lengths[tokens - before] += 1
            write("samples", documents, "<i8")
    return Summary(
        samples=lengths.total(),
        documents=documents,
        tokens=tokens,
        labelled=labelled,
        longest=max(lengths, default=0),
        longest_document=longest_document,
        quantiles=_quantiles(lengths),
        digest=digest.hexdigest()[:16],
    )


def write_order(folder: Path, stored: Summary, order: Iterable[NDArray[np.int64]]) -> Summary:
    """Makes an epoch consist of these stored samples, and returns its summary."""
    marks, samples = (
        _mapped(folder, "documents", "<i8").reshape(-1, 2),
        _mapped(folder, "samples", "<i8"),
    )
    digest = hashlib.sha256(stored.digest.encode())
    documents = tokens = labelled = 0
    lengths: Counter[int] = Counter()
    with (folder / _ORDER).open("wb") as file:
        for chunk in order:
            content = chunk.astype("<i8").tobytes()
            digest.update(content)
            file.write(content)
            first, stop = samples[chunk], samples[chunk + 1]
            sample_tokens, sample_labels = (marks[stop] - marks[first]).T
            documents += int((stop - first).sum())
            tokens, labelled = (
                tokens + int(sample_tokens.sum()),
                labelled + int(sample_labels.sum()),
            )
            lengths.update(sample_tokens.tolist())
    return stored.replace(
        samples=lengths.total(),
        documents=documents,
        tokens=tokens,
        labelled=labelled,
        quantiles=_quantiles(lengths),
        digest=digest.hexdigest()[:16],
    )


def write_summary(folder: Path, summary: Summary) -> None:
    """Completes a corpus, by recording its summary and the sizes of its files."""
    sizes = [(path.name, path.stat().st_size) for path in folder.glob("*.bin")]
    (folder / _SUMMARY).write_text(summary.replace(file_bytes=sizes).model_dump_json(), "utf-8")


def _quantiles(lengths: Counter[int]) -> tuple[int, ...]:
    rising, total = sorted(lengths), lengths.total()
    up_to, count = np.cumsum([lengths[length] for length in rising]), min(total, _QUANTILES)
    places = [(2 * i + 1) * total // (2 * count) for i in range(count)]
    return tuple(rising[index] for index in np.searchsorted(up_to, places, side="right"))


def read_summary(folder: Path) -> Summary:
    return Summary.parse(read_json(folder / _SUMMARY), str(folder))


def is_whole(folder: Path) -> bool:
    """Whether the folder has every file, at the size that its summary records."""
    try:
        sizes = Summary.model_validate_json((folder / _SUMMARY).read_bytes()).file_bytes
        return all((folder / name).stat().st_size == size for name, size in sizes)
    except (OSError, ValueError):
        return False


def _mapped(folder: Path, name: str, dtype: str) -> NDArray[Any]:
    # Slicing a plain array takes a fraction of the time that slicing a memmap does.
    return np.asarray(np.memmap(folder / f"{name}.bin", dtype, mode="r"))


class Corpus:
    """Reads the samples of an epoch by their number."""

    def __init__(self, folder: Path) -> None:
        self._ids, self._targets = _mapped(folder, "ids", "<i4"), _mapped(folder, "targets", "<i4")
        self._documents = _mapped(folder, "documents", "<i8").reshape(-1, 2)
        self._samples = _mapped(folder, "samples", "<i8")
        self._order = _mapped(folder, "order", "<i8") if (folder / _ORDER).exists() else None

    def __len__(self) -> int:
        return len(self._samples) - 1 if self._order is None else len(self._order)

    def shape(self, sample: int) -> Sample:
        starts, labelled = self._marks(sample).T.tolist()
        lengths = tuple(stop - start for start, stop in itertools.pairwise(starts))
        return Sample(lengths, labelled[-1] - labelled[0])

    def ids(self, sample: int) -> NDArray[np.int32]:
        return self._ids[self._span(sample)]

    def targets(self, sample: int) -> NDArray[np.int32]:
        return self._targets[self._span(sample)]

    def _marks(self, sample: int) -> NDArray[np.int64]:
        stored = sample if self._order is None else int(self._order[sample])
        return self._documents[self._samples[stored] : self._samples[stored + 1] + 1]

    def _span(self, sample: int) -> slice:
        marks = self._marks(sample)
        return slice(marks[0, 0], marks[-1, 0])
