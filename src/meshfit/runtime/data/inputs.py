"""Fetches and checks what a run reads: the model's files and the tokenised data."""

from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.model.architecture import Architecture
from meshfit.runtime.data.corpus import read_summary
from meshfit.runtime.data.options import DataOptions
from meshfit.runtime.data.prepare import Encoding, prepare_corpus
from meshfit.runtime.data.sources import find_source
from meshfit.runtime.huggingface.model_files import tokenizer_folder
from meshfit.runtime.run import Emit, Inputs, Note, Request, Status
from meshfit.training.job import Lengths


def tokenise(
    request: Request, config: Path, model: Architecture, seq_len: int, emit: Emit
) -> Inputs:
    """Everything but the weights, which are worth fetching only for a job that fits."""
    tokenizer = tokenizer_folder(request.model_source, request.tokenizer)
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

    train = corpus(request.data[0], "train")
    held_out = corpus(request.eval_data[0], "validation") if request.eval_data else None
    return Inputs(config, (), tokenizer, train, held_out)


def lengths_of(model: str, request: DataOptions, vocab: int, seq_len: int) -> Lengths:
    """For the planner. Rows of `input_ids` need none of the model's files."""
    source, unfetched = find_source(request.data[0], "train"), None
    try:
        tokenizer = tokenizer_folder(model, request.tokenizer)
    except MeshfitError as error:
        tokenizer, unfetched = None, error
    encoding = Encoding(tokenizer, vocab, seq_len, request.pack, request.add_eos)
    try:
        return read_summary(prepare_corpus(source, encoding, lambda _: None)).lengths
    except MeshfitError as error:
        raise MeshfitError(f"{error} {unfetched or ''}".strip()) from error
