"""transformers' own model, built without weights, with its units callable one at a time."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from meshfit.errors import MeshfitError
from meshfit.files import clean_copies
from meshfit.runtime.attention import packed_attention

_ATTENTION = "meshfit_packed"
_FINAL_NORMS = ("norm", "ln_f")
# A grouped matmul needs each row to start at a multiple of 16 bytes.
_GROUPED_ALIGNMENT = 8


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


class UnitModel:
    """The parameters stay on the meta device until the state store gives them memory.

    The modules are in evaluation mode, which is what turns dropout and router noise off.
    """

    def __init__(self, config: Any, device: torch.device) -> None:
        transformers.AttentionInterface.register(_ATTENTION, packed_attention)
        with torch.device("meta"):
            self.module: Any = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation=_ATTENTION, dtype=torch.float32, trust_remote_code=False
            ).eval()
        self.config, self._base = self.module.config, self.module.base_model
        children = dict(self._base.named_children())
        self._list_name = next(k for k, v in children.items() if isinstance(v, nn.ModuleList))
        self.blocks: nn.ModuleList = children.pop(self._list_name)
        self.final_norm = children.pop(next(name for name in _FINAL_NORMS if name in children))
        self.output = self.module.get_output_embeddings()
        self.tied_head = self.output.weight is self.module.get_input_embeddings().weight
        self.logit_cap: float | None = getattr(config, "final_logit_softcapping", None)
        self.units: list[list[nn.Module]] = [
            list(children.values()),
            *([block] for block in self.blocks),
            [self.final_norm, self.output],
        ]
        self._recorded: list[tuple[Tensor, BlockCall]] = []
        self._stand_ins = nn.ModuleList(_StandIn(self._record) for _ in self.blocks)
        self._restore_buffers(device)
        self._tune()

    def named_parameters(self) -> list[dict[str, nn.Parameter]]:
        """Each unit's parameters. A tied head's weight belongs to the embedding."""
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        return [
            {names.pop(id(p)): p for module in unit for p in module.parameters() if id(p) in names}
            for unit in self.units
        ]

    def bind(self, parameters: dict[str, nn.Parameter]) -> None:
        """Replaces the parameters of those names, keeping a tied head tied."""
        for name, parameter in parameters.items():
            self._set(name, parameter)
        if self.tied_head:
            self.output.weight = self.module.get_input_embeddings().weight

    def embed(
        self, ids: Tensor, positions: Tensor, documents: Sequence[int]
    ) -> tuple[Tensor, list[BlockCall]]:
        """Runs the model's own forward up to its blocks, and notes what it would pass to each.

        So nothing here depends on a family's rotary tables, or on the blocks' signature.
        """
        setattr(self._base, self._list_name, self._stand_ins)
        try:
            with contextlib.suppress(_Recorded):
                self._base(
                    input_ids=ids, position_ids=positions, use_cache=False, documents=documents
                )
            return self._recorded[0][0], [call for _, call in self._recorded]
        finally:
            self._recorded = []
            setattr(self._base, self._list_name, self.blocks)

    def run_block(self, layer: int, hidden: Tensor, call: BlockCall) -> Tensor:
        output: Tensor = self.blocks[layer](hidden, *call.args, **call.kwargs)
        return output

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
        experts = [p for p in self.module.parameters() if p.ndim == 3]
        if any(size % _GROUPED_ALIGNMENT for p in experts for size in p.shape[1:]):
            self.module.set_experts_implementation("eager")
        rotary = getattr(self._base, "rotary_emb", None)
        if rotary is not None and any(k in str(rotary.rope_type) for k in ("dynamic", "longrope")):
            rotary.forward = _by_document(rotary.forward)


def _by_document(
    rotary: Callable[..., tuple[Tensor, Tensor]],
) -> Callable[..., tuple[Tensor, Tensor]]:
    """These tables depend on the longest position given, which must not be a neighbour's."""

    def forward(hidden: Tensor, position_ids: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
        starts = (position_ids[0] == 0).nonzero()[1:, 0].tolist()
        tables = [rotary(hidden, part, *args) for part in position_ids.tensor_split(starts, dim=1)]
        cosines, sines = zip(*tables, strict=True)
        return torch.cat(cosines, dim=1), torch.cat(sines, dim=1)

    return forward
