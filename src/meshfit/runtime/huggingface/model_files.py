"""Fetches the files of the model that a run starts from."""

from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.model.source import model_folder
from meshfit.runtime.data.tokenizer import TOKENIZER_FILES, has_tokenizer
from meshfit.runtime.huggingface.weight_files import weight_files
from meshfit.runtime.run import Emit, Inputs, Request, Status
from meshfit.training.job import Method

_SETTINGS_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def tokenizer_folder(model: str, tokenizer: str | None) -> Path | None:
    """Returns the folder of `--tokenizer`, or else of the model's own tokenizer if it has one."""
    folder = model_folder(tokenizer or model, _SETTINGS_FILES)
    if tokenizer and not has_tokenizer(folder):
        raise MeshfitError(f"--tokenizer {tokenizer} has no tokenizer files. Name another.")
    return folder if has_tokenizer(folder) else None


def with_weights(request: Request, method: Method, inputs: Inputs, emit: Emit) -> Inputs:
    """Adds the first weights, which are worth fetching only for a job that fits."""
    if request.from_scratch:
        return inputs
    emit(Status(None))  # The download draws its own progress.
    folder = model_folder(request.model_source, [*_SETTINGS_FILES, *_WEIGHT_FILES], quiet=False)
    return inputs._replace(weights=tuple(weight_files(folder)))
