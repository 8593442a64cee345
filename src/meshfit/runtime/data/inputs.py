"""Fetches and checks what a run reads: the model's files and the tokenised data."""

import importlib.util
from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.files import read_json
from meshfit.model.architecture import Architecture
from meshfit.model.source import model_folder
from meshfit.runtime.data.corpus import read_summary
from meshfit.runtime.data.prepare import Encoding, prepare_corpus
from meshfit.runtime.data.sources import find_source
from meshfit.runtime.data.tokenizer import TOKENIZER_FILES, has_tokenizer
from meshfit.runtime.huggingface.weight_files import weight_files
from meshfit.runtime.run import Emit, Inputs, Note, Request, Status
from meshfit.training.job import Lengths, Method

_SETTINGS_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def check_request(request: Request, config: Path) -> None:
    """The mistakes that can be found before any data is read."""
    if request.eval_every and not request.eval_data:
        raise MeshfitError("--eval-every needs --eval-data. Add it, or drop --eval-every.")
    if request.scratch and not request.scratch.is_dir():
        raise MeshfitError(f"--scratch {request.scratch} is not a folder. Check the path.")
    if request.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise MeshfitError("--tensorboard needs that package. Run: pip install tensorboard")
    if read_json(config).get("quantization_config") and not request.from_scratch:
        raise MeshfitError(
            f"{request.model} is quantised (quantization_config), and meshfit trains full weights. "
            "Use the unquantised model."
        )


def check_method(request: Request, method: Method) -> None:
    """`method` is that of the flags, or else of the plan."""
    for flag, given in (("--merge", request.merge), ("--lora-alpha", request.recipe.lora_alpha)):
        if given and not method.lora:
            raise MeshfitError(f"{flag} is for adapters. Add --lora, or drop it.")
    if method.lora and request.from_scratch:
        raise MeshfitError("--lora adapts trained weights. Drop it, or drop --from-scratch.")
    if method.forward_only and request.recipe.aux_loss:
        raise MeshfitError("--aux-loss needs gradients, and zeroth-order has none. Drop it.")


def tokenise(
    request: Request, config: Path, model: Architecture, seq_len: int, emit: Emit
) -> Inputs:
    """Everything but the weights, which are worth fetching only for a job that fits."""
    tokenizer = _tokenizer(request)
    encoding = Encoding(tokenizer, model.vocab, seq_len, request.pack, request.add_eos)

    def corpus(name: str, split: str) -> Path:
        emit(Status(f"Reading {name}"))
        found = prepare_corpus(
            find_source(name, split),
            encoding,
            lambda count: emit(Status(f"Reading {name}: {count:,} rows")),
        )
        summary = read_summary(found)
        cut = f"; {summary.cut_rows:,} rows were cut at {seq_len:,}" if summary.cut_rows else ""
        emit(
            Note(
                f"{name}: {summary.samples:,} samples, {summary.tokens:,} tokens, "
                f"{summary.labelled:,} labelled{cut}."
            )
        )
        # Rotary models merely extrapolate; learned positions have no further rows.
        if model.learned_positions and summary.longest_document > model.context:
            raise MeshfitError(
                f"{name} has rows longer than the {model.context} positions of {model.name}. Use "
                f"--seq-len {model.context}."
            )
        return found

    train = corpus(request.data, "train")
    held_out = corpus(request.eval_data, "validation") if request.eval_data else None
    return Inputs(config, (), tokenizer, train, held_out)


def lengths_of(request: Request, vocab: int, seq_len: int) -> Lengths:
    """For the planner. Rows of `input_ids` need none of the model's files."""
    source, unfetched = find_source(request.data, "train"), None
    try:
        tokenizer = _tokenizer(request)
    except MeshfitError as error:
        tokenizer, unfetched = None, error
    encoding = Encoding(tokenizer, vocab, seq_len, request.pack, request.add_eos)
    try:
        return read_summary(prepare_corpus(source, encoding, lambda _: None)).lengths
    except MeshfitError as error:
        raise MeshfitError(f"{error} {unfetched or ''}".strip()) from error


def _tokenizer(request: Request) -> Path | None:
    folder = model_folder(request.tokenizer or request.model, _SETTINGS_FILES)
    if request.tokenizer and not has_tokenizer(folder):
        raise MeshfitError(f"--tokenizer {request.tokenizer} has no tokenizer files. Name another.")
    return folder if has_tokenizer(folder) else None


def with_weights(request: Request, inputs: Inputs, emit: Emit) -> Inputs:
    if request.from_scratch:
        return inputs
    emit(Status(None))  # The download draws its own progress.
    folder = model_folder(request.model, [*_SETTINGS_FILES, *_WEIGHT_FILES], quiet=False)
    return inputs._replace(weights=tuple(weight_files(folder)))
