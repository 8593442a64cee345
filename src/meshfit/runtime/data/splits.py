"""Tells training, validation and test files apart by their names, as `datasets` does."""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def split_named(name: str) -> str | None:
    """Returns the split that a word of the name stands for. A held-out one wins over `train`."""
    found = {_SPLITS.get(word) for word in re.split(r"[-._ /0-9]", name.lower())}
    return next((split for split in ("test", "validation", "train") if split in found), None)


def files_by_split(root: Path, files: Sequence[Path]) -> dict[str | None, list[Path]]:
    """Groups a folder's files by the split in their own names, or else in their folders'."""
    groups: dict[str | None, list[Path]] = {}
    for file in files:
        folders = file.parent.relative_to(root).as_posix()
        own, outer = split_named(file.name), split_named(folders)
        groups.setdefault(own if outer in (None, "train") and own else outer, []).append(file)
    return groups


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
