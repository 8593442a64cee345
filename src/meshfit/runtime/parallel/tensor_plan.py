"""Reads how a model's blocks split among tensor ranks, from the plan in its own config."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from meshfit.runtime.models.matmuls import output_dim

# For the modules that a family's plan leaves out. A trial shows whether that splits them rightly.
_USUAL_STYLES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "c_attn", "q_b_proj", "kv_b_proj"), "colwise"),
    **dict.fromkeys(("gate_proj", "up_proj", "c_fc", "fc_in"), "colwise"),
    **dict.fromkeys(("o_proj", "out_proj", "c_proj", "down_proj", "fc_out"), "rowwise"),
}
# What lies side by side in a projection's outputs: query heads, key heads, or the width of a
# feed-forward. Any other projection has one run of query heads, or of the width.
_SECTIONS = {"k_proj": "k", "v_proj": "k", "qkv_proj": "qkk", "c_attn": "qkk", "gate_up_proj": "qq"}
# These stay whole, and like all else that is whole they have their gradients summed.
_WHOLE_STYLES = ("replicated_with_grad_allreduce", "mla_kv_a_proj")


class Sublayer(NamedTuple):
    """A module whose first projections split by output, and whose last one splits by input."""

    name: str
    module: nn.Module
    columns: dict[str, str]  # Each first projection's name, and its sections.
    row: str
    parts: int  # What is shared out: query heads, or the width.
    key_parts: int
    attends: bool


class UnsplittableError(ValueError):
    pass


def split_sublayers(model: Any, base: nn.Module) -> list[Sublayer]:
    """`base` is the part of `model` that has the blocks."""
    config = model.config
    plan: Mapping[str, str] = config.base_model_tp_plan or {}
    planned = {name.rpartition(".")[0] for name in plan}
    prefix = next(name for name, module in model.named_modules() if module is base)
    styles: dict[str, dict[str, str]] = defaultdict(dict)
    for name, module in base.named_modules():
        pattern = re.sub(r"\.\d+\.", ".*.", name)
        owner, _, child = pattern.rpartition(".")
        style = plan.get(pattern) if owner in planned else _USUAL_STYLES.get(child)
        # Routed experts and the vocabulary are split elsewhere.
        if style and style not in _WHOLE_STYLES and output_dim(module) is not None:
            styles[f"{prefix}.{name}".rpartition(".")[0]][child] = style
    found = [_sublayer(name, model.get_submodule(name), config, styles[name]) for name in styles]
    if not any(sublayer.attends for sublayer in found):
        raise UnsplittableError("its plan does not split attention")
    return found


def _sublayer(name: str, module: nn.Module, config: Any, styles: Mapping[str, str]) -> Sublayer:
    columns = {child: _SECTIONS.get(child, "q") for child in styles if "colwise" in styles[child]}
    rows = [child for child in styles if styles[child].startswith("rowwise")]
    # A plan gathers a fused projection's output only because it cannot cut that by section.
    gathers = any(styles[child] != "colwise" and len(columns[child]) == 1 for child in columns)
    if gathers or not columns or len(rows) != 1 or len(columns) + 1 != len(styles):
        raise UnsplittableError(f"its plan for {name} is not columns and then a row")
    if "Attention" in type(module).__name__:
        heads = config.num_attention_heads
        grouped = any("k" in sections for sections in columns.values())
        key_heads = grouped and getattr(config, "num_key_value_heads", None)
        return Sublayer(name, module, columns, rows[0], heads, key_heads or heads, attends=True)
    row: Any = module.get_submodule(rows[0])
    input_dim = 0 if output_dim(row) else 1
    width = row.weight.shape[input_dim]
    return Sublayer(name, module, columns, rows[0], width, width, attends=False)
