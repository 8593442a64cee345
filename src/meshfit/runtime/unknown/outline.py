"""Enough of a model to train it, where its sublayers cannot be recognised."""

from typing import Any

import torch
import transformers
from torch import nn

from meshfit.model.architecture import (
    NO_CONTEXT_LIMIT,
    Architecture,
    Block,
    Experts,
    FeedForward,
    Sublayer,
)
from meshfit.runtime.parallel.expert import holds_experts
from meshfit.runtime.unknown.model import context_limit
from meshfit.runtime.unknown.sublayers import size


def outline(config: Any, name: str) -> Architecture:
    """Layers stand as feed-forwards and experts of their size, so the state's bytes agree."""
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", trust_remote_code=False
        )
    table, hidden = model.get_input_embeddings(), config.hidden_size
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    context = context_limit(config)
    tables = [name for name, m in model.named_modules() if isinstance(m, nn.Embedding)]
    described = Architecture.of_blocks(
        [_block(layer, config) for layer in layers],
        name=name,
        hidden=hidden,
        vocab=len(table.weight),
        context=context,
        tied_head=model.get_output_embeddings().weight is table.weight,
        rotary=False,
        learned_positions=context < NO_CONTEXT_LIMIT and any("pos" in each for each in tables),
    )
    # What lies outside the layers, such as a table for each of them, needs memory too.
    rest = max(0, size(model) - described.parameters) // len(layers)
    kinds = [kind.sublayers for kind in described.kinds]
    return described.replace(
        kinds=[Block(sublayers=(first.replace(extra=rest), *others)) for first, *others in kinds]
    )


def _block(layer: nn.Module, config: Any) -> Block:
    routed: list[Any] = list(filter(holds_experts, layer.modules()))
    dense, pair = size(layer) - sum(map(size, routed)), 2 * config.hidden_size
    sublayers: list[Sublayer] = [FeedForward(width=max(1, dense // pair), gated=False, norms=0)]
    for experts in routed:
        count = len(experts.down_proj)
        active = getattr(config, "num_experts_per_tok", None) or 1
        width = max(1, size(experts) // (count * pair))
        sublayers.append(Experts(count=count, active=active, width=width, gated=False, norms=0))
    return Block(sublayers=tuple(sublayers))
