"""Puts an adapter into the form in which peft saves it: a config, and named tensors."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from meshfit.model.source import split_revision
from meshfit.runtime.huggingface.peft_reader import PREFIX, TOKEN_ROWS, WRAPPED
from meshfit.runtime.huggingface.saved_adapter import SavedAdapter
from meshfit.runtime.models.adapters import Adapters
from meshfit.runtime.models.lora_targets import short_names
from meshfit.runtime.models.matmuls import SIDES
from meshfit.runtime.models.token_rows import ROWS


def adapter_config(adapters: Adapters, base: str) -> bytes:
    """Returns the `adapter_config.json` of a run's adapters. `base` may have a revision."""
    name, revision = split_revision(base)
    tokens = dict.fromkeys(adapters.tables, adapters.tokens)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": adapters.rank,
        "lora_alpha": adapters.alpha,
        **_what_is_adapted(adapters, adapters.targets, tokens),
        "inference_mode": True,
    }
    return _encoded(config)


def stacked_config(config: Mapping[str, Any], adapters: Adapters, stack: SavedAdapter) -> bytes:
    """Returns the config of a run's adapters, changed to that of their stack with the first."""
    rank, scale, _ = next(iter(stack.targets.values()))
    adapted = _what_is_adapted(adapters, stack.targets, stack.tokens)
    return _encoded({**config, "r": rank, "lora_alpha": scale * rank, **adapted})


def _encoded(config: Mapping[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def _what_is_adapted(
    adapters: Adapters, targets: Collection[str], tokens: Mapping[str, Sequence[int]]
) -> dict[str, Any]:
    ends = short_names(targets, adapters.matrices)
    dense = [adapters.matrices[name] for name in targets if name.endswith(".weight")]
    config: dict[str, Any] = {
        "target_modules": [end.removesuffix(".weight") for end in ends if end.endswith(".weight")],
        "target_parameters": [end for end in ends if not end.endswith(".weight")] or None,
        "fan_in_fan_out": any(target.transposed for target in dense),
    }
    if tokens and adapters.model.tied_head:  # peft ties the head's rows to the embedding's.
        config["trainable_token_indices"] = tokens[adapters.model.embedding_name]
    elif tokens:
        config["trainable_token_indices"] = {t.removesuffix(".weight"): tokens[t] for t in tokens}
    return config


def peft_tensors(adapter: SavedAdapter, order: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """peft wraps a module of experts once for each matrix, and flattens the experts' adapters.

    `order` has the model's matrices in the model's order.
    """
    targets = [name for name in order if name in adapter.targets]
    for name in targets:
        owner = name.rpartition(".")[0]
        siblings = [other for other in targets if other.rpartition(".")[0] == owner]
        wrappers = WRAPPED * (len(siblings) - 1 - siblings.index(name))
        down, up = (adapter.read(name + side) for side in SIDES)
        if down.ndim == 3:
            down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
        for side, values in (("A", down), ("B", up)):
            yield f"{PREFIX}{owner}{wrappers}.lora_{side}.weight", values.contiguous()
    for table in adapter.tokens:
        yield f"{PREFIX}{table.removesuffix('weight')}{TOKEN_ROWS}", adapter.read(table + ROWS)
