"""Puts an adapter into the form in which peft saves it: a config, and named tensors."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from meshfit.files import read_json
from meshfit.model.source import split_revision
from meshfit.runtime.huggingface.disk_names import spellings
from meshfit.runtime.huggingface.peft_reader import PREFIX, TOKEN_ROWS, WRAPPED
from meshfit.runtime.huggingface.saved_adapter import SavedAdapter
from meshfit.runtime.models.adapters import Adapters
from meshfit.runtime.models.lora_targets import short_names
from meshfit.runtime.models.matmuls import SIDES
from meshfit.runtime.models.token_rows import ROWS
from meshfit.runtime.models.unit_model import read_whole_config


class PeftFormat:
    """Names a model's adapters as peft does, on the model that users load from the same config.

    Of a multimodal base, meshfit has only the language model, whose names differ from the whole's.
    """

    def __init__(self, adapters: Adapters, config: Path) -> None:
        self._adapters, own = adapters, adapters.model.base_shapes
        self._all = _parameters_of_multimodal(config) or set(own)
        self._names = {n: next((s for s in spellings(n) if s in self._all), n) for n in own}

    def config(self, base: str) -> bytes:
        """Returns the `adapter_config.json` of a run's adapters. `base` may have a revision."""
        adapters, (name, revision) = self._adapters, split_revision(base)
        tokens = dict.fromkeys(adapters.tables, adapters.tokens)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": name,
            "revision": revision,
            "r": adapters.rank,
            "lora_alpha": adapters.alpha,
            **self._what_is_adapted(adapters.targets, tokens),
            "inference_mode": True,
        }
        return _encoded(config)

    def stacked_config(self, config: Mapping[str, Any], stack: SavedAdapter) -> bytes:
        """Returns the config of a run's adapters, changed to that of their stack with the first."""
        rank, scale, _ = next(iter(stack.targets.values()))
        adapted = self._what_is_adapted(stack.targets, stack.tokens)
        return _encoded({**config, "r": rank, "lora_alpha": scale * rank, **adapted})

    def tensors(self, adapter: SavedAdapter) -> Iterator[tuple[str, Tensor]]:
        """peft wraps a module of experts once for each matrix, and flattens their adapters."""
        targets = [name for name in self._adapters.matrices if name in adapter.targets]
        for name in targets:
            owner = self._module_of(name)
            siblings = [other for other in targets if self._module_of(other) == owner]
            wrappers = WRAPPED * (len(siblings) - 1 - siblings.index(name))
            down, up = (adapter.read(name + side) for side in SIDES)
            if down.ndim == 3:
                down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
            for side, values in (("A", down), ("B", up)):
                yield f"{PREFIX}{owner}{wrappers}.lora_{side}.weight", values.contiguous()
        for table in adapter.tokens:
            yield f"{PREFIX}{self._module_of(table)}.{TOKEN_ROWS}", adapter.read(table + ROWS)

    def _module_of(self, parameter: str) -> str:
        return self._names[parameter].rpartition(".")[0]

    def _what_is_adapted(
        self, targets: Collection[str], tokens: Mapping[str, Sequence[int]]
    ) -> dict[str, Any]:
        ends, model = (
            short_names({self._names[t] for t in targets}, self._all),
            self._adapters.model,
        )
        dense = [self._adapters.matrices[name] for name in targets if name.endswith(".weight")]
        config: dict[str, Any] = {
            "target_modules": [e.removesuffix(".weight") for e in ends if e.endswith(".weight")],
            "target_parameters": [end for end in ends if not end.endswith(".weight")] or None,
            "fan_in_fan_out": any(target.transposed for target in dense),
        }
        if tokens and model.tied_head:  # peft ties the head's rows to the embedding's.
            config["trainable_token_indices"] = tokens[model.embedding_name]
        elif tokens:
            config["trainable_token_indices"] = {self._module_of(t): tokens[t] for t in tokens}
        return config


def _encoded(config: Mapping[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def _parameters_of_multimodal(path: Path) -> set[str]:
    """Returns their names in the model that the config builds, or none for a language model."""
    if "text_config" not in read_json(path):
        return set()
    config = read_whole_config(path)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not (is_causal or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        return set()
    auto: Any = (
        transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    )
    with torch.device("meta"):
        return set(dict(auto.from_config(config, trust_remote_code=False).named_parameters()))
