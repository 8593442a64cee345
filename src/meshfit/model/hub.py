"""Downloads files from the Hugging Face Hub, and explains each way in which that fails."""

import sys
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from meshfit.errors import MeshfitError


def download(
    repository: str,
    revision: str | None,
    patterns: Sequence[str],
    quiet: bool = True,
    hint: str = "",
) -> Path:
    """Returns the cache's folder of that revision, with the files that match `patterns`.

    A file in a subfolder is fetched only if every pattern is a plain name.
    `hint` is a sentence for the failures that a misspelt name could have caused.
    """
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            hidden = quiet or not sys.stderr.isatty()
            super().__init__(*args, **kwargs | {"disable": hidden, "leave": False})  # type: ignore[no-untyped-call]

    try:
        folder = snapshot_download(
            repository,
            revision=revision,
            allow_patterns=list(patterns),
            # A wildcard would also match the files of subfolders, which a plain name cannot.
            ignore_patterns=["*/*"] if any("*" in pattern for pattern in patterns) else None,
            tqdm_class=Bar,
        )
    except errors.LocalEntryNotFoundError as error:
        # The library has fallen back on its cache, and the cause says why.
        raise MeshfitError(_advice(error.__cause__ or error, repository, revision, hint)) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise MeshfitError(_advice(error, repository, revision, hint)) from error
    return Path(folder)


def _advice(error: BaseException, repository: str, revision: str | None, hint: str) -> str:
    from huggingface_hub import errors

    page = f"https://huggingface.co/{repository}"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated. Accept its terms at {page}, then run `hf auth login` or set "
            "HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{repository} has no revision {revision or 'main'!r}. Give --revision one of the "
            f"branches, tags or commits at {page}."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"Unknown model {repository!r}: it is not a path, and the Hugging Face Hub does not "
            f"show it.{hint} For a private model, run `hf auth login`."
        )
    wanted = f"revision {revision!r} of {repository}" if revision else repository
    start = f"Cannot fetch {wanted}: the files are not in the Hugging Face cache, and"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{start} offline mode is on. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or give a "
            f"local folder.{hint}"
        )
    if not isinstance(error, errors.HfHubHTTPError):
        return (
            f"{start} the Hub is out of reach. Check the network, any proxy and HF_ENDPOINT, or "
            f"give a local folder.{hint}"
        )
    status = error.response.status_code
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            f"{start} the Hub is limiting the rate of your requests (HTTP 429). Wait a few "
            "minutes and try again. `hf auth login` or HF_TOKEN raises the limit."
        )
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            f"{start} the Hub refuses access (HTTP {status}). Run `hf auth login` or set "
            "HF_TOKEN, with a token that may read it."
        )
    if status == HTTPStatus.NOT_FOUND:  # A mirror may not say which of the two it lacks.
        return (
            f"{start} the Hub does not have it (HTTP 404). Check the name and any revision.{hint}"
        )
    return f"{start} the Hub answers with HTTP {status}. Try again later, or give a local folder."
