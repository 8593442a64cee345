"""Keeps tokenised data in meshfit's cache."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from meshfit.errors import MeshfitError
from meshfit.files import cache_dir, partial_folder, publish_folder, start_folder


def cached_folder(
    key: str, is_whole: Callable[[Path], bool], write: Callable[[Path], None]
) -> Path:
    """Returns a key's folder. Of a machine's ranks, one writes it and the others wait."""
    folder = cache_dir() / "data" / key
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not is_whole(folder):
                try:
                    write(start_folder(folder))
                    publish_folder(folder)
                finally:
                    shutil.rmtree(partial_folder(folder), ignore_errors=True)
    except OSError as error:
        raise MeshfitError(
            f"Cannot keep the tokenised data in {folder.parent}: {error.strerror}. Set "
            "MESHFIT_CACHE to a folder with room for 8 bytes a token."
        ) from error
    return folder
