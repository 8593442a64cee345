"""Builds a decoder on the meta device, and describes it only if every parameter is explained."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import nn
from transformers import cache_utils
from transformers.models.auto import modeling_auto

from meshfit.model.architecture import MAX_LAYERS, NO_CONTEXT_LIMIT, Architecture, Block, Sublayer
from meshfit.model.config import Config
from meshfit.model.families import family_of, suggest_family
from meshfit.runtime.unknown.sublayers import Site, UnclearError, is_norm, read_sublayers, size

# Keys that name code or kernels to fetch, or that would replace the modules.
_DROPPED_KEYS = ("auto_map", "_implementation", "quantization_config")
# Settings that change the work or the cache, and leave no trace in the modules' shapes.
_UNSEEN_SETTINGS = (
    "is_encoder_decoder",
    "kv_sharing_modes",
    "num_kv_shared_layers",
    "use_bidirectional_attention",
)
_MIXERS_FIRST = ("recurrent", "attention", "latent_attention", "experts", "feed_forward")


def read_model(config: Config) -> Architecture:
    try:
        with offline_and_quiet():
            return _describe(*_build(config), config.source)
    except UnclearError as error:
        problem = f"meshfit cannot read {family_of(config)!r} models: {error}"
        raise config.error("model_type", problem) from error


@contextlib.contextmanager
def offline_and_quiet() -> Iterator[None]:
    """Some modules look for kernels on the Hub as they are built."""
    offline = huggingface_hub.constants.HF_HUB_OFFLINE
    verbosity = transformers.logging.get_verbosity()
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        huggingface_hub.constants.HF_HUB_OFFLINE = offline
        transformers.logging.set_verbosity(verbosity)


def language_config(config: Config) -> Any:
    """transformers' config of the language model, less whatever names code to fetch."""
    return _whole_config(config).get_text_config(decoder=True)


def context_limit(config: Any) -> int:
    """Families that have none say so with a negative number, with zero or not at all."""
    return max(0, getattr(config, "max_position_embeddings", None) or 0) or NO_CONTEXT_LIMIT


def _whole_config(config: Config) -> Any:
    return transformers.AutoConfig.for_model(**_without_code(dict(config.values)))


def _build(config: Config) -> tuple[Any, list[Any]]:
    """The language model, and the layers of the cache that transformers would give it."""
    family = family_of(config)
    if family not in transformers.CONFIG_MAPPING:
        raise UnclearError(
            f"transformers {transformers.__version__} does not have them, and a model's own code "
            f"is never run.{suggest_family(family)}"
        )
    decoders = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if family not in decoders | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise UnclearError("they are not causal decoders.")
    with _failing_as_unclear():
        whole = _whole_config(config)
        text = whole.get_text_config(decoder=True)
        unseen = [key for key in _UNSEEN_SETTINGS for c in (whole, text) if getattr(c, key, None)]
    if unseen:
        raise UnclearError(f"it plans plain causal decoders, and this sets {unseen[0]}.")
    if text is whole:  # transformers would fill them in, and describe some other model.
        for key in ("hidden_size", "num_hidden_layers"):
            if key in text.to_dict() or key in text.attribute_map:
                config.with_spellings(**text.attribute_map).size(key)
    with _failing_as_unclear(), torch.device("meta"):
        if text.num_hidden_layers > MAX_LAYERS:
            raise UnclearError(f"it plans up to {MAX_LAYERS} layers.")
        model = transformers.AutoModelForCausalLM.from_config(
            text, attn_implementation="eager", trust_remote_code=False
        )
        return model, transformers.DynamicCache(config=text).layers


@contextlib.contextmanager
def _failing_as_unclear() -> Iterator[None]:
    try:
        yield
    except UnclearError:
        raise
    except Exception as error:  # Each family has its own ways to reject a config.
        reason = " ".join(str(error).split())[:200]
        raise UnclearError(f"transformers cannot build this one ({reason}).") from error


def _without_code(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_code(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # How transformers writes an infinity.
        return float(value["__float__"])
    return {k: _without_code(item) for k, item in value.items() if not k.endswith(_DROPPED_KEYS)}


def _describe(model: Any, caches: list[Any], source: str) -> Architecture:
    config, embedding, head = model.config, *_ends(model)
    vocab, hidden = embedding.weight.shape
    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList)]
    if not stacks or len(stacks[0]) != len(caches):
        raise UnclearError("they are not one stack of layers, each run once.")
    blocks = [
        _block(layer, Site(config, hidden, _window(cache)))
        for layer, cache in zip(stacks[0], caches, strict=True)
    ]
    inside = set(stacks[0].modules())
    outer_norms = [m for m in model.modules() if is_norm(m) and m not in inside]
    if not outer_norms:
        raise UnclearError("they have no norm before the head.")
    norm = outer_norms[-1]
    biased = getattr(norm, "bias", None) is not None
    described = Architecture.of_blocks(
        blocks,
        name=source,
        hidden=hidden,
        vocab=vocab,
        context=context_limit(config),
        tied_head=head.weight is embedding.weight,
        head_bias=head.bias is not None,
        rotary=any("Rotary" in type(module).__name__ for module in model.modules()),
        capped_logits=getattr(config, "final_logit_softcapping", None) is not None,
        norm="layer" if biased or "LayerNorm" in type(norm).__name__ else "rms",
        norm_scale=size(norm) > 0,
        norm_bias=biased,
        outer_norms=len(outer_norms),
    )
    if described.parameters != size(model):
        raise UnclearError(
            f"the layers that it recognises have {described.parameters:,} parameters, and the "
            f"model has {size(model):,}."
        )
    return described


def _ends(model: Any) -> tuple[nn.Embedding, nn.Linear]:
    with _failing_as_unclear():
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear):
        raise UnclearError("they do not have one embedding and one head.")
    return embedding, head


def _window(cache: Any) -> int | None:
    return (
        cache.sliding_window if isinstance(cache, cache_utils.DynamicSlidingWindowLayer) else None
    )


def _block(layer: nn.Module, site: Site) -> Block:
    """Shapes do not tell which norm is whose, so they are shared out in order."""
    parts = [part for part in layer.children() if size(part) and not is_norm(part)]
    groups = sorted(
        (read_sublayers(part, site) for part in parts),
        key=lambda group: _MIXERS_FIRST.index(group[0].kind),
    )
    if not groups:
        raise UnclearError(f"it finds no sublayer in {type(layer).__name__}.")
    each, spare = divmod(sum(map(is_norm, layer.children())), len(groups))
    norms = [each + (i < spare) for i in range(len(groups))]
    if not each and spare == 2 and groups[1][0].kind == "attention":  # Beside a recurrent mixer.
        norms[1:3] = 0, 1
    sublayers: list[Sublayer] = []
    for (first, *shared), count in zip(groups, norms, strict=True):
        sublayers += [first.replace(norms=count), *shared]
    return Block(sublayers=tuple(sublayers))
