"""Finds the data, and reads its rows one at a time, each with the place that it came from."""

import contextlib
import importlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.files import open_text
from meshfit.model.source import looks_like_path

_TEXT = ("", ".txt", ".text", ".md", ".rst")
_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet",)
# What comes with a data set, without being data.
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_BATCH_ROWS = 256


class Row(NamedTuple):
    where: str
    fields: Any


class TextFile(NamedTuple):
    """One document, which may be larger than memory."""

    path: Path


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]
    dataset: Any = None  # From the Hub; `files` are then its cached copies.

    def __iter__(self) -> Iterator[Row | TextFile]:
        if self.dataset is not None:
            for number, fields in enumerate(self.dataset, start=1):
                yield Row(f"{self.name}, row {number}", fields)
            return
        for path in self.files:
            if _suffix(path) in _PARQUET:
                yield from _parquet_rows(path)
            elif _suffix(path) in _JSON:
                yield from _json_rows(path)
            else:
                yield TextFile(path)


def find_source(name: str, split: str) -> Source:
    """A file, a folder of files, or `owner/name[:config][:split]` on the Hugging Face Hub."""
    path = Path(name).expanduser()
    known = (*_TEXT[1:], *_JSON, *_PARQUET)
    kinds = f"meshfit reads {', '.join(known)}"
    if name.strip() and path.is_dir():
        files = tuple(file for file in sorted(path.rglob("*")) if _is_data(file, path, known))
        if not files:
            raise MeshfitError(f"{name} holds no data files. {kinds}.")
        return Source(name, files)
    if path.is_file():
        if _suffix(path) not in ("", *known):
            raise MeshfitError(f"{name}: unknown kind of file. {kinds}; convert or rename it.")
        return Source(name, (path,))
    if "/" not in name or looks_like_path(name) or _suffix(path) in known or path.parent.is_dir():
        beside = [str(file) for file in path.parent.glob("*")]
        raise MeshfitError(
            f"Cannot find the data {name!r}.{did_you_mean(nearest(str(path), beside, 0.8)[:1])} "
            "Give a file, a folder, or a Hub data set as owner/name."
        )
    return _hub_source(name, split)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_data(file: Path, root: Path, suffixes: tuple[str, ...]) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(root).parts)
    described = file.stem.lower() in _NOT_DATA
    return file.is_file() and _suffix(file) in suffixes and not hidden and not described


def _optional(module: str, data: object) -> Any:
    """Imported only for the data that needs it, since it is large."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MeshfitError(f"Reading {data} needs {module}. Run: pip install {module}") from error


def _hub_source(name: str, split: str) -> Source:
    datasets = _optional("datasets", name)
    repository, config, chosen = [*name.split(":", 2), "", ""][:3]
    try:
        dataset = datasets.load_dataset(repository, config or None, split=chosen or split)
    except Exception as error:  # Its readers and the Hub's client raise many kinds.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise MeshfitError(
            f"Cannot load the data {name!r}: it is not a path, and the Hub says: {cause}. Name a "
            "data set as owner/name:config:split; for a gated one, run `hf auth login`."
        ) from error
    return Source(name, tuple(Path(file["filename"]) for file in dataset.cache_files), dataset)


def _json_rows(path: Path) -> Iterator[Row]:
    """JSON Lines, or one array of rows, which unlike those must fit in memory."""
    with open_text(path) as file:
        first = True
        for number, line in enumerate(file, start=1):
            # Files that were joined keep their byte-order marks at the start of lines.
            if not (line := line.strip().removeprefix("\ufeff")):
                continue
            if first and line.startswith("[") and _suffix(path) == ".json":
                rows = _parse(f"{line}\n{file.read()}", path, number)
                yield from (Row(f"{path}, row {i}", row) for i, row in enumerate(rows, start=1))
                return
            first = False
            yield Row(f"{path}, line {number}", _parse(line, path, number))


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise MeshfitError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column "
            f"{error.colno}). Mend or remove that row; in JSONL, each is one object on one line."
        ) from error


def _parquet_rows(path: Path) -> Iterator[Row]:
    pyarrow, parquet = _optional("pyarrow", path), _optional("pyarrow.parquet", path)
    try:
        with contextlib.closing(parquet.ParquetFile(path)) as file:
            rows = (row for batch in file.iter_batches(_BATCH_ROWS) for row in batch.to_pylist())
            yield from (Row(f"{path}, row {i}", row) for i, row in enumerate(rows, start=1))
    except (pyarrow.ArrowException, OSError) as error:
        raise MeshfitError(
            f"{path} is not a whole Parquet file ({error}). Copy it again."
        ) from error
