"""Tells training, validation and test files apart by their names, as `datasets` does."""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from meshfit.errors import MeshfitError

_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def split_named(name: str) -> str | None:
    """Returns the split that a word of the name stands for. A held-out one wins over `train`."""
    found = _splits_in(name)
    return next((split for split in ("test", "validation", "train") if split in found), None)


def _splits_in(name: str) -> set[str]:
    return {_SPLITS[word] for word in re.split(r"[-._ 0-9]", name.lower()) if word in _SPLITS}


def files_by_split(root: Path, files: Sequence[Path]) -> dict[str | None, list[Path]]:
    """Groups a folder's files by the split in their own names and in their folders' names."""
    groups: dict[str | None, list[Path]] = {}
    for file in files:
        # A folder such as `train_test_split` says nothing about the files in it.
        folders = [
            name for name in file.parent.relative_to(root).parts if len(_splits_in(name)) == 1
        ]
        groups.setdefault(split_named(" ".join([*folders, file.name])), []).append(file)
    return groups


def one_named_split(files: list[Path], folder: str) -> list[Path]:
    """Returns the files of one split, where shards name several, as `train_sft` and `train_gen`."""
    names = {file: shard[1] for file in files if (shard := _SHARD.match(file.name))}
    splits = sorted({name for name in names.values() if split_named(name)})
    if len(splits) < 2:
        return files
    if plain := [file for file, name in names.items() if name in _SPLITS]:
        return plain
    raise MeshfitError(
        f"{folder} has the splits {' and '.join(splits)}. Name the files of one, each with a flag "
        "of its own, or move them to a folder."
    )


def held_out_rows(share: float) -> Iterator[bool]:
    """Says of each row in turn whether `--eval-split` holds it out.

    One row is drawn from each stretch of `1 / share` rows. The held-out rows therefore cover the
    whole file, their count is within one of the share, and the run's seed does not change them.
    """
    draws = random.Random(0)  # Python keeps the stream of `random()` the same in every version.
    for stretch in count():
        rows = round((stretch + 1) / share) - round(stretch / share)
        # The first row stands for the first stretch, so that a short file has a held-out row.
        chosen = int(draws.random() * rows) if stretch else 0
        yield from (row == chosen for row in range(rows))
