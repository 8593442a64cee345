"""Reads a LoRA adapter that peft saved, and refuses by name whatever meshfit cannot honour."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ConfigDict
from torch import Tensor, nn

from meshfit.errors import MeshfitError
from meshfit.files import read_json
from meshfit.model.adapter import ADAPTER_CONFIG
from meshfit.runtime.huggingface.disk_names import spellings
from meshfit.runtime.huggingface.saved_adapter import LowRank, SavedAdapter
from meshfit.runtime.huggingface.stored_tensors import stored_tensors
from meshfit.runtime.models.matmuls import SIDES, output_dim
from meshfit.runtime.models.token_rows import ROWS
from meshfit.runtime.models.unit_model import UnitModel
from meshfit.runtime.parallel.expert import holds_experts
from meshfit.values import Count, Index, Positive, Value

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX, WRAPPED, TOKEN_ROWS = (
    "base_model.model.",
    ".base_layer",
    "token_adapter.trainable_tokens_delta",
)

_MERGE_IN_PEFT = "Merge it with peft's merge_and_unload(), and give meshfit the saved model."
_MATRIX = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# These settings change nothing once the adapter is trained, or the tensors' names say the same.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "lora_dropout", "eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size", "unsloth_fixed"),
}


class LoraSettings(Value):
    """The keys of `adapter_config.json` that decide what the adapter computes."""

    model_config = ConfigDict(extra="ignore")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    r: Count = 8
    lora_alpha: Positive = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Count] | None = None
    alpha_pattern: dict[str, Positive] | None = None
    # The other initialisations change the base's weights, or the forward pass.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    target_parameters: list[str] | None = None
    trainable_token_indices: list[Index] | dict[str, list[Index]] | None = None
    ensure_weight_tying: bool = False

    @property
    def all_tokens(self) -> tuple[int, ...]:
        tokens = self.trainable_token_indices or []
        lists = tokens.values() if isinstance(tokens, dict) else [tokens]
        return tuple(sorted({token for each in lists for token in each}))

    def tokens_of(self, module: str) -> list[int]:
        tokens = self.trainable_token_indices or []
        if isinstance(tokens, list):
            return tokens
        return next((tokens[end] for end in tokens if module.endswith(end)), [])

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _by_pattern(self.rank_pattern, module) or self.r
        alpha = _by_pattern(self.alpha_pattern, module) or self.lora_alpha
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _by_pattern(patterns: Mapping[str, Any] | None, module: str) -> Any:
    matching = (v for key, v in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module))
    return next(matching, None)


def read_settings(folder: Path) -> LoraSettings:
    keys = read_json(path := folder / ADAPTER_CONFIG)
    try:
        settings = LoraSettings.parse(keys, str(path))
    except MeshfitError as error:
        raise MeshfitError(f"{str(error).rstrip('.')}. {_MERGE_IN_PEFT}") from error
    for key in sorted(keys.keys() - LoraSettings.model_fields.keys() - _WITHOUT_EFFECT):
        if keys[key]:
            raise MeshfitError(f"{path}, {key}: meshfit does not support this. {_MERGE_IN_PEFT}")
    return settings


def read_peft_adapter(folder: Path, model: UnitModel) -> SavedAdapter:
    """Checks every tensor's name and shape against the model. Values are read when asked for."""
    return _Reader(folder, model).adapter()


class _Reader:
    def __init__(self, folder: Path, model: UnitModel) -> None:
        self._settings, self._model = read_settings(folder), model
        self._path = folder / ADAPTER_WEIGHTS
        if not self._path.is_file():
            raise MeshfitError(
                f"{folder} has no {ADAPTER_WEIGHTS}. Save the adapter as safetensors. If this is "
                "a checkpoint of meshfit, write it with `meshfit export --to hf` first."
            )
        self._stored = stored_tensors([self._path])
        # The base's own parameters, by each name that peft may have for them.
        names = [*model.base_shapes, *[f"{model.head_module}.weight"] * model.tied_head]
        self._names = {spelt: name for name in names for spelt in spellings(name)}
        self._keys: dict[str, str] = {}  # From meshfit's names to those in the file.
        self._targets: dict[str, LowRank] = {}
        self._tokens: dict[str, list[int]] = {}

    def adapter(self) -> SavedAdapter:
        matrices: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self._stored:
            name = key.removeprefix(PREFIX)
            if match := _MATRIX.fullmatch(name):
                matrices[match[1]][match[2] or match[3]] = key
            elif name.endswith(TOKEN_ROWS):
                self._add_rows(name.removesuffix(f".{TOKEN_ROWS}"), key)
            else:
                # peft may save a table that it has wrapped beside the parts that it has trained.
                own = self._own_name(name.replace(WRAPPED, "").replace(".token_adapter", ""), key)
                self._add(own, key, self._shape_of(own))
        for module, keys in matrices.items():
            self._add_matrices(module, keys)
        if not self._keys:
            raise MeshfitError(f"{self._path} holds no tensors. Save the adapter again.")
        self._check_tied_head()
        replaced = frozenset(self._keys.keys() & self._model.base_shapes.keys())
        return SavedAdapter(self._targets, self._tokens, self._read, replaced)

    def _add_rows(self, module: str, key: str) -> None:
        table, tokens = self._own_name(f"{module}.weight", key), self._settings.tokens_of(module)
        vocab, width = self._shape_of(table)
        if max(tokens, default=0) >= vocab:
            raise self._refusal(key, f"it trains token {max(tokens)}, but the base has {vocab:,}")
        self._tokens[table] = tokens
        self._add(table + ROWS, key, (len(tokens), width))

    def _add_matrices(self, module: str, keys: Mapping[str, str]) -> None:
        key, owner = min(keys.values()), module.replace(WRAPPED, "")
        if len(keys) < len(SIDES):
            raise self._refusal(key, "the other of its two matrices is missing")
        # peft wraps a module once for each of its targeted parameters, the last one outermost.
        ends = tuple(f".{end}" for end in self._settings.target_parameters or ())
        wrapped = [
            n for n in self._names if n.rpartition(".")[0] == owner and f".{n}".endswith(ends)
        ]
        depth = module.count(WRAPPED)
        spelt = wrapped[-1 - depth] if depth < len(wrapped) else f"{module}.weight"
        name = self._own_name(spelt, key)
        if len(shape := self._shape_of(name)) not in (2, 3):
            raise self._refusal(key, "it adapts no matrix")
        layer: Any = self._model.module.get_submodule(name.rpartition(".")[0])
        if len(shape) == 3 and not holds_experts(layer):
            raise self._refusal(key, "it adapts neither a linear layer nor experts")
        transposed = isinstance(layer, nn.Embedding) or output_dim(layer) == 1
        transposed = layer.is_transposed if len(shape) == 3 else transposed
        outputs, inputs = shape[:-3:-1] if transposed else shape[-2:]
        rank, scale = self._settings.rank_and_scale(spelt if wrapped else module)
        self._targets[name] = LowRank(rank, scale, transposed)
        self._add(name + SIDES[0], keys["A"], (math.prod(shape[:-2]) * rank, inputs))
        self._add(name + SIDES[1], keys["B"], (outputs, math.prod(shape[:-2]) * rank))

    def _check_tied_head(self) -> None:
        """Refuses an adapter under which a tied head and the embedding would differ."""
        if not self._model.tied_head:
            return
        table, head = self._model.embedding_name, f"{self._model.head_module}.weight"
        own = [
            name for name in self._keys if name.startswith((table, head)) and name != table + ROWS
        ]
        is_tied = own == [table] and self._settings.ensure_weight_tying
        is_equal = set(own) == {table, head} and torch.equal(self._read(table), self._read(head))
        if own and not (is_tied or is_equal):
            raise self._refusal(
                self._keys[own[0]],
                "through modules_to_save or target_modules, it makes the tied embedding and head "
                "differ",
            )

    def _own_name(self, spelt: str, key: str) -> str:
        if spelt not in self._names:
            raise self._refusal(key, "the base's language model has no such parameter")
        return self._names[spelt]

    def _shape_of(self, name: str) -> tuple[int, ...]:
        """Only a tied head's name is not among the model's own."""
        return self._model.shapes.get(name, self._model.shapes[self._model.head_name])

    def _add(self, name: str, key: str, shape: tuple[int, ...]) -> None:
        if (found := self._stored[key].shape) != shape:
            raise self._refusal(key, f"its shape is {list(found)}, but should be {list(shape)}")
        self._keys[name] = key

    def _refusal(self, key: str, reason: str) -> MeshfitError:
        return MeshfitError(
            f"{self._path}, {key}: {reason}. Check that {ADAPTER_CONFIG} names the right base. If "
            f"it does, meshfit cannot read this adapter. {_MERGE_IN_PEFT}"
        )

    def _read(self, name: str) -> Tensor:
        values = self._stored[self._keys[name]].read()
        if not name.endswith((*SIDES, ROWS)):
            return values  # It may be a whole table, and so keeps its precision.
        weight = name[: -len(SIDES[0])]
        if weight in self._targets and len(shape := self._model.shapes[weight]) == 3:
            if name.endswith(SIDES[0]):
                values = values.unflatten(0, (shape[0], -1))
            else:
                values = values.unflatten(1, (-1, shape[0])).permute(2, 0, 1)
        return values.float()
