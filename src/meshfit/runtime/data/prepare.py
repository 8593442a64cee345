"""Tokenises the user's data once, into a corpus in the cache."""

import bisect
import hashlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from meshfit.errors import MeshfitError
from meshfit.files import cache_dir, partial_folder, publish_folder, start_folder
from meshfit.runtime.data.corpus import Document, is_whole, write_corpus
from meshfit.runtime.data.encode import Encoder
from meshfit.runtime.data.sources import Source
from meshfit.runtime.data.tokenizer import TOKENIZER_FILES

# Part of the cache's key. Raise it when the same input would give other tokens or labels.
_ENCODING = 1
_PACK_WINDOW = 4096
_REPORT_EVERY = 2000


class Encoding(NamedTuple):
    tokenizer: Path | None
    vocab: int
    seq_len: int
    pack: bool = False
    add_eos: bool = False


def prepare_corpus(
    source: Source, encoding: Encoding, progress: Callable[[int], None] = lambda _: None
) -> Path:
    """The corpus's folder. Of several ranks on one machine, one writes it and the rest wait."""
    folder = cache_dir() / "data" / _cache_key(source, encoding)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not is_whole(folder):
                _write(folder, source, encoding, progress)
    except OSError as error:
        raise MeshfitError(
            f"Cannot keep the tokenised data in {folder.parent}: {error.strerror}. Set "
            "MESHFIT_CACHE to a folder with room for 8 bytes a token."
        ) from error
    return folder


def _write(
    folder: Path, source: Source, encoding: Encoding, progress: Callable[[int], None]
) -> None:
    encoder = Encoder(encoding.tokenizer, encoding.vocab, encoding.seq_len, encoding.add_eos)

    def documents() -> Iterator[Document]:
        found = (document for item in source for document in encoder.documents(item))
        for count, document in enumerate(found, start=1):
            if count % _REPORT_EVERY == 0:
                progress(count)
            yield document

    samples = pack(documents(), encoding.seq_len) if encoding.pack else ([d] for d in documents())
    try:
        summary = write_corpus(start_folder(folder), samples, lambda: encoder.cut_rows)
        if not summary.samples:
            raise MeshfitError(f"{source.name} is empty, so it has no labelled token. Add rows.")
        if not summary.labelled:
            fix = (
                f"{summary.cut_rows:,} rows were cut at {encoding.seq_len} tokens: raise --seq-len."
                if summary.cut_rows
                else "A row needs a label other than -100 after its first token, or an answer."
            )
            raise MeshfitError(f"{source.name} has no labelled token to learn from. {fix}")
        publish_folder(folder)
    finally:
        shutil.rmtree(partial_folder(folder), ignore_errors=True)


def pack(documents: Iterable[Document], seq_len: int) -> Iterator[list[Document]]:
    """Joins documents into samples, longest first and each into the tightest gap. None is cut."""
    remaining = iter(documents)
    while window := list(itertools.islice(remaining, _PACK_WINDOW)):
        samples: list[list[Document]] = []
        gaps: list[tuple[int, int]] = []  # (free tokens, sample), in order.
        for document in sorted(window, key=lambda found: -len(found.ids)):
            position = bisect.bisect_left(gaps, (len(document.ids), 0))
            free, index = gaps.pop(position) if position < len(gaps) else (seq_len, len(samples))
            if index == len(samples):
                samples.append([])
            samples[index].append(document)
            bisect.insort(gaps, (free - len(document.ids), index))
        yield from samples


def _cache_key(source: Source, encoding: Encoding) -> str:
    stats = [(str(path.resolve()), path.stat()) for path in source.files]
    files = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    rows = source.name if source.dataset is not None else ""  # A split may be part of a file.
    digest = hashlib.sha256(repr((_ENCODING, rows, files, encoding[1:])).encode())
    for name in TOKENIZER_FILES:
        if encoding.tokenizer and (path := encoding.tokenizer / name).is_file():
            digest.update(name.encode() + path.read_bytes())
    return digest.hexdigest()[:24]
