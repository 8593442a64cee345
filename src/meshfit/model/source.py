"""Finds a model's files: on disk, in the catalogue, or on the Hugging Face Hub."""

import contextlib
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from meshfit.errors import MeshfitError, did_you_mean, nearest
from meshfit.files import exists, read_json, read_packaged
from meshfit.model.architecture import Architecture
from meshfit.model.config import Config
from meshfit.model.families import Reader, read_architecture


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    """Config keys by hub id. Ids that share dimensions are listed under `also`."""
    entries = read_packaged("meshfit.model", "catalogue.toml")
    return {
        alias: {key: None if value is False else value for key, value in keys.items()}
        for name, keys in entries.items()
        for alias in (name, *keys.get("also", ()))
    }


def catalogue_id(model: str) -> str | None:
    """As the catalogue spells it. A path of that name comes first."""
    if exists(Path(model)):
        return None
    return next((name for name in catalogue() if name.lower() == model.lower()), None)


def at_revision(model: str, revision: str | None) -> str:
    """Returns `owner/name@revision`, the form in which this module's functions take a revision."""
    return f"{model}@{revision}" if revision else model


def adapter_folder(model: str) -> Path | None:
    """Returns the folder of the PEFT adapter that `model` names, or None for a whole model."""
    path = Path(model).expanduser()
    is_adapter = exists(path / "adapter_config.json") and not exists(path / "config.json")
    return path if is_adapter else None


def load_model(model: str | Path, read_unknown: Reader | None = None) -> Architecture:
    """Reads a hub id, a folder or a `config.json`. Catalogue models need no network.

    `read_unknown` reads the families that meshfit does not know. Without it they are refused.
    """
    model = str(model)
    if name := catalogue_id(model):
        return read_architecture(Config(catalogue()[name], name), name)
    return read_config_file(config_path(model), model, read_unknown)


def read_config_file(path: Path, name: str, read_unknown: Reader | None = None) -> Architecture:
    return read_architecture(Config(read_json(path), str(path)), name, read_unknown)


def config_path(model: str) -> Path:
    """The model's own `config.json`, downloaded if `model` is a hub id."""
    path = Path(model).expanduser()
    if not model.strip():
        raise MeshfitError("The model is empty. Give a hub id, a folder or a config.json.")
    if exists(path) and path.is_dir():
        if not (path / "config.json").is_file():
            raise MeshfitError(f"{path} has no config.json. Give the folder that holds the model.")
        return path / "config.json"
    if exists(path):
        return path
    if looks_like_path(model):
        raise MeshfitError(f"{model} does not exist. Give a hub id, a folder or a config.json.")

    from huggingface_hub import hf_hub_download

    with _hub_errors(model):
        return Path(hf_hub_download(model, "config.json"))


def model_folder(model: str, patterns: list[str], quiet: bool = True) -> Path:
    """The model's folder. Of a hub model, the files that match `patterns` are downloaded."""
    path = Path(model).expanduser()
    if exists(path) or looks_like_path(model):
        return path if path.is_dir() else config_path(model).parent

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            hidden = quiet or not sys.stderr.isatty()
            super().__init__(*args, **kwargs | {"disable": hidden, "leave": False})  # type: ignore[no-untyped-call]

    with _hub_errors(model):
        return Path(
            snapshot_download(
                model, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=Bar
            )
        )


def looks_like_path(name: str) -> bool:
    """True for what cannot be a hub id, so that a missing file is not looked for online."""
    return (
        name.startswith((".", "/", "~"))
        or name.endswith(("/", ".json"))
        or name.count("/") > 1
        or "\\" in name
    )


def _similar(model: str) -> list[str]:
    by_short_name = {name.split("/")[1]: name for name in catalogue()}
    return [by_short_name[name] for name in nearest(model.split("/")[-1], by_short_name)]


@contextlib.contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise MeshfitError(
            f"{model} is gated. Accept its terms at https://huggingface.co/{model}, then run "
            "`hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise MeshfitError(
            f"Unknown model {model!r}: the Hugging Face Hub has no config.json under that name."
            f"{did_you_mean(_similar(model))}"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise MeshfitError(
            f"Unknown model {model!r}: it is not a path, and the Hugging Face Hub does not show "
            f"it.{did_you_mean(_similar(model))} For a private model, run `hf auth login`."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        hint = "" if model in catalogue() else did_you_mean(_similar(model))
        raise MeshfitError(
            f"Cannot fetch model {model!r}: it is not a path, and the Hugging Face Hub is out of "
            f"reach or refuses it.{hint} Check the name, the network and `hf auth login`, or "
            "give a local folder."
        ) from error
