"""Chooses the tokens whose embeddings LoRA trains as well."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from meshfit.errors import MeshfitError
from meshfit.model.adapter import ADAPTER_CONFIG
from meshfit.runtime.checkpoints.manifest import (
    DamagedError,
    checked_manifest,
    checkpoint_path,
    saved_steps,
)
from meshfit.runtime.data.corpus import Corpus, read_summary
from meshfit.runtime.data.tokenizer import has_tokenizer, load_tokenizer
from meshfit.runtime.folder.run_folder import RunFolder
from meshfit.runtime.huggingface.first_adapter import check_can_stack
from meshfit.runtime.huggingface.first_weights import FirstWeights
from meshfit.runtime.huggingface.generation_config import eos_tokens, generation_settings
from meshfit.runtime.huggingface.peft_reader import read_settings
from meshfit.runtime.huggingface.saved_adapter import Weights
from meshfit.runtime.huggingface.unlearnt_tokens import NEAR, NEAR_IF_TUNED, row_likeness
from meshfit.runtime.models.adapters import Adapters, trainable_tables
from meshfit.runtime.models.unit_model import UnitModel, read_config
from meshfit.runtime.run import Emit, Inputs, Note, Request
from meshfit.training.job import Method
from meshfit.units import some


def trained_tokens(request: Request, method: Method, inputs: Inputs, emit: Emit) -> tuple[int, ...]:
    """Returns a resumed run's own, or else the first adapter's and those that are unlearnt."""
    candidates = read_summary(inputs.corpus).template_tokens * request.recipe.train_new_tokens
    tokens = _saved_tokens(RunFolder(request.out).checkpoints)
    if inputs.adapter or (candidates and tokens is None):
        model = UnitModel(read_config(inputs.config), torch.device("cpu"), "eager")
        first = FirstWeights(inputs, model)
        own = _of_first_adapter(first, model, request.model, method, emit)
        if tokens is None:
            new = _unlearnt(first.merged, model, method, inputs, candidates) if candidates else ()
            tokens = tuple(sorted({*own, *new}))
    if tokens:
        emit(
            Note(
                f"LoRA also trains the embeddings of {_spelt(inputs, tokens)}, which are new to "
                "the base model. peft loads such an adapter; for vLLM, merge it."
            )
        )
    return tokens or ()


def _of_first_adapter(
    first: FirstWeights, model: UnitModel, name: str, method: Method, emit: Emit
) -> set[int]:
    """Says what becomes of any first adapter, and returns its tokens if the run goes on with it."""
    if first.adapter is None:
        return set()
    tokens = {token for each in first.adapter.tokens.values() for token in each}
    adapters = Adapters(model, method, None, sorted(tokens))
    check_can_stack(first.adapter, adapters, name)
    if first.continued(adapters):
        emit(Note(f"The run goes on training the adapter {name}."))
        return tokens
    emit(
        Note(
            f"The adapter {name} has another rank or other targets, and so is merged into its "
            "base first. The result holds both adapters, and is loaded on that same base."
        )
    )
    return set()


def _saved_tokens(checkpoints: Path) -> tuple[int, ...] | None:
    """Returns those of the newest checkpoint that is whole, or None without one."""
    for step in reversed(saved_steps(checkpoints)):
        with contextlib.suppress(DamagedError):
            has_adapters = (
                ADAPTER_CONFIG in checked_manifest(checkpoint_path(checkpoints, step)).files
            )
            return (
                read_settings(checkpoint_path(checkpoints, step)).all_tokens if has_adapters else ()
            )
    return None


def _unlearnt(
    weights: Weights, model: UnitModel, method: Method, inputs: Inputs, tokens: Sequence[int]
) -> tuple[int, ...]:
    """Judges a token by the rows that the data uses.

    Even an instruct model has not learnt to write a token that it only reads, nor the reverse.
    """
    is_read, is_written = _uses(Corpus(inputs.corpus), tokens)
    is_tuned, likeness = _is_tuned_on_the_template(inputs), {}
    for table in dict.fromkeys((model.embedding_name, model.head_name)):
        read = partial(weights.read, table, model.shapes[table], dtype=torch.float32)
        likeness[table] = row_likeness(read, model.shapes[table], tokens)
    near = NEAR_IF_TUNED if is_tuned else NEAR
    embedding, head = likeness[model.embedding_name], likeness[model.head_name]
    # Trained rows of an embedding can look random too. In a head, only added rows do.
    is_added = head.is_random & (is_written if is_tuned else True)
    unlearnt = {model.embedding_name: is_read & (embedding.distance < near)}
    in_head = is_added | (is_written & (head.distance < near))
    unlearnt[model.head_name] = unlearnt.get(model.head_name, in_head) | in_head
    found = {table: torch.tensor(tokens)[mask].tolist() for table, mask in unlearnt.items()}
    for table in found.keys() - set(trainable_tables(model, method)):
        if found[table]:
            raise MeshfitError(
                f"The base model never learnt {_spelt(inputs, found[table])}, and --freeze-layers "
                "freezes their embeddings, so the result could not use them. Drop --freeze-layers, "
                "start from an instruct model, or add --no-train-new-tokens."
            )
    return tuple(token for each in found.values() for token in each)


def _uses(corpus: Corpus, tokens: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns for each token whether its document goes on after it, and whether it is a label."""
    is_read, is_written = np.zeros((2, len(tokens)), dtype=bool)
    column = np.array(tokens)[:, None]
    for sample in range(len(corpus)):
        ends = np.cumsum(corpus.shape(sample).documents) - 1
        is_read |= (np.delete(corpus.ids(sample), ends) == column).any(axis=1)
        is_written |= (corpus.targets(sample) == column).any(axis=1)
    return torch.from_numpy(is_read), torch.from_numpy(is_written)


def _is_tuned_on_the_template(inputs: Inputs) -> bool:
    """Returns whether the base has a chat template of its own, and stops where the data does."""
    folder, stop_tokens = inputs.config.parent, read_summary(inputs.corpus).stop_tokens
    stops = set(stop_tokens[:1]) <= set(eos_tokens(generation_settings(inputs.config)))
    return stops and has_tokenizer(folder) and bool(load_tokenizer(folder).chat_template)


def _spelt(inputs: Inputs, tokens: Sequence[int]) -> str:
    ids = sorted(set(tokens))
    return some(
        load_tokenizer(inputs.tokenizer).convert_ids_to_tokens(ids) if inputs.tokenizer else ids
    )
