"""transformers' own model, built without weights, with its units callable one at a time."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from meshfit.errors import MeshfitError
from meshfit.files import clean_copies
from meshfit.runtime.attention.rule import Rule
from meshfit.runtime.batch import Batch
from meshfit.values import Precision

_ATTENTION = "meshfit_packed"
_FINAL_NORMS = ("norm", "ln_f")
DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}

# An attention module's queries, keys and values to its output, all [tokens, heads, width].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Rule], Tensor]


class BlockCall(NamedTuple):
    """What the model would pass to a block, apart from the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Recorded(Exception):
    """Leaves the model's forward once the last block's call is known."""


class _StandIn(nn.Module):
    def __init__(self, record: Callable[[Tensor, BlockCall], None]) -> None:
        super().__init__()
        self.record = record

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.record(hidden, BlockCall(args, kwargs))
        return hidden


def read_config(path: Path) -> Any:
    """The language model's config. Code that comes with a model is never run."""
    transformers.logging.set_verbosity_error()
    try:
        with clean_copies({"config.json": path}) as folder:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its checks raise many kinds.
        raise MeshfitError(f"{path}: transformers refuses this config: {error}") from error
    return config.get_text_config()


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """For transformers' `AttentionInterface`: takes [1, H, T, D], and gives [1, T, H, D]."""
    rule = Rule(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap)
    q, k, v = (whole.squeeze(0).transpose(0, 1) for whole in (query, key, value))
    return attend(module, q, k, v, rule).unsqueeze(0), None


class UnitModel:
    """The parameters stay on the meta device until the state store gives them memory.

    The modules are in evaluation mode, which is what turns dropout and router noise off.
    """

    def __init__(self, config: Any, device: torch.device) -> None:
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        with torch.device("meta"):
            self.module: Any = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation=_ATTENTION, dtype=torch.float32, trust_remote_code=False
            ).eval()
        self.config, self._base = self.module.config, self.module.base_model
        children = dict(self._base.named_children())
        self._list_name = next(k for k, v in children.items() if isinstance(v, nn.ModuleList))
        self.blocks: nn.ModuleList = children.pop(self._list_name)
        self._final_norm = children.pop(next(name for name in _FINAL_NORMS if name in children))
        self.output = self.module.get_output_embeddings()
        self.tied_head = self.output.weight is self.module.get_input_embeddings().weight
        self.logit_cap: float | None = getattr(config, "final_logit_softcapping", None)
        self.units: list[list[nn.Module]] = [
            list(children.values()),
            *([block] for block in self.blocks),
            [self._final_norm, self.output],
        ]
        self._logit_scale = 1 / getattr(config, "logits_scaling", 1)
        self._name_parameters()
        self._batch: Batch  # That is being embedded.
        self._recorded: list[tuple[Tensor, BlockCall]] = []
        self._stand_ins = nn.ModuleList(_StandIn(self._record) for _ in self.blocks)
        self._restore_buffers(device)
        self._tune()

    def _name_parameters(self) -> None:
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        table = self.module.get_input_embeddings().weight
        self.vocab: int = len(table)
        self.tied_name = names[id(table)] if self.tied_head else None
        self.vocabulary_names = {names[id(p)] for p in (table, *self.output.parameters())}
        self.shapes = {name: tuple(p.shape) for name, p in self.module.named_parameters()}
        # Each unit's. A tied head's weight belongs to the embedding.
        self.names = [
            [names.pop(id(p)) for module in unit for p in module.parameters() if id(p) in names]
            for unit in self.units
        ]

    def constants(self, units: Sequence[int]) -> dict[str, Tensor]:
        """Those units' buffers that belong in the model's file."""
        own = {id(b) for unit in units for module in self.units[unit] for b in module.buffers()}
        saved = self.module.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in saved.items() if id(tensor) in own}

    def bind(self, parameters: dict[str, nn.Parameter]) -> None:
        """Replaces the parameters of those names, keeping a tied head tied."""
        for name, parameter in parameters.items():
            self._set(name, parameter)
        if self.tied_head:
            self.output.weight = self.module.get_input_embeddings().weight

    def embed_nothing(self, dtype: torch.dtype) -> None:
        """For a stage without the embedding's weights, which needs only the blocks' calls."""

        def zeros(width: int, ids: Tensor) -> Tensor:
            return ids.new_zeros((), dtype=dtype).expand(*ids.shape, width)

        for module in (inner for outer in self.units[0] for inner in outer.modules()):
            if isinstance(module, nn.Embedding):
                module.forward = partial(zeros, module.embedding_dim)  # type: ignore[method-assign]

    def embed(self, batch: Batch, attend: Attend) -> tuple[Tensor, list[BlockCall]]:
        """Runs the model's own forward up to its blocks, and notes what it would pass to each.

        So nothing here depends on a family's rotary tables, or on the blocks' signature.
        """
        setattr(self._base, self._list_name, self._stand_ins)
        self._batch = batch
        try:
            with contextlib.suppress(_Recorded):
                self._base(
                    input_ids=batch.ids,
                    position_ids=batch.positions,
                    use_cache=False,
                    attend=attend,
                )
            return self._recorded[0][0], [call for _, call in self._recorded]
        finally:
            self._recorded = []
            setattr(self._base, self._list_name, self.blocks)

    def run_block(self, layer: int, hidden: Tensor, call: BlockCall) -> Tensor:
        output: Tensor = self.blocks[layer](hidden, *call.args, **call.kwargs)
        return output

    def before_head(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self._final_norm(hidden)
        return normed if self._logit_scale == 1 else normed * self._logit_scale

    def _set(self, name: str, tensor: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.module.get_submodule(owner), attribute, tensor)

    def _record(self, hidden: Tensor, call: BlockCall) -> None:
        self._recorded.append((hidden, call))
        if len(self._recorded) == len(self.blocks):
            raise _Recorded

    def _restore_buffers(self, device: torch.device) -> None:
        """Rotary tables and scales are in no file: `initialize_weights` computes them."""
        for name, buffer in list(self.module.named_buffers()):
            self._set(name, torch.empty_like(buffer, device=device))
        self.module.initialize_weights()

    def _tune(self) -> None:
        for module in self.module.modules():
            if isinstance(module, nn.Embedding):
                module.sparse = True  # A dense gradient would be the whole table, mostly zeros.
        rotary = getattr(self._base, "rotary_emb", None)
        if rotary is not None and any(k in str(rotary.rope_type) for k in ("dynamic", "longrope")):
            rotary.forward = partial(self._by_document, rotary.forward)

    def _by_document(
        self,
        rotary: Callable[..., Sequence[Tensor]],
        hidden: Tensor,
        position_ids: Tensor,
        *args: Any,
    ) -> tuple[Tensor, ...]:
        """These tables depend on the longest position given, which must be the document's own."""
        tables = []
        for length in self._batch.documents or (1,):
            positions = torch.arange(length, device=hidden.device)[None]
            rotary(hidden, positions[:, :1], *args)  # Makes it forget an earlier, longer one.
            tables.append(rotary(hidden, positions, *args))
        wholes = (torch.cat(parts, dim=1) for parts in zip(*tables, strict=True))
        return tuple(whole.index_select(1, self._batch.places) for whole in wholes)
