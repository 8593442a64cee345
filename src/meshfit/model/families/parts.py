"""The pieces that families share, read from their usual keys."""

from collections.abc import Callable, Collection, Sequence

from meshfit.model.architecture import (
    MAX_LAYERS,
    NO_CONTEXT_LIMIT,
    Architecture,
    Attention,
    Block,
    Experts,
    FeedForward,
    Sublayer,
)
from meshfit.model.config import Config

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_OLD_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}

Layer = tuple[Sublayer, ...]


def layers(config: Config) -> range:
    count = config.size("num_hidden_layers")
    if count > MAX_LAYERS:
        raise config.error("num_hidden_layers", f"meshfit plans up to {MAX_LAYERS} layers.")
    return range(count)


def layer_types(config: Config, key: str, known: Collection[str]) -> list[str] | None:
    """The list under `key`, if there is one, with a known type for every layer."""
    if not (listed := per_layer(config, key)):
        return None
    types = [_OLD_LAYER_TYPES.get(str(kind), str(kind)) for kind in listed]
    if unknown := [kind for kind in types if kind not in known]:
        raise config.error(key, f"this family has {', '.join(known)} layers, not {unknown[0]!r}.")
    return types


def per_layer(config: Config, key: str) -> list[object] | None:
    listed, count = config.items(key), len(layers(config))
    if listed and len(listed) != count:
        raise config.error(key, f"has {len(listed)} entries for {count} layers.")
    return listed


def rotated_layers(config: Config) -> list[bool]:
    """Whether each layer rotates its queries and keys, in a family where some do not."""
    if listed := per_layer(config, "no_rope_layers"):  # Despite its name, 1 is a rotary layer.
        return [bool(entry) for entry in listed]
    every = config.optional_size("no_rope_layer_interval") or 4
    return [(i + 1) % every != 0 for i in layers(config)]


def require_causal(config: Config, key: str) -> None:
    if config.flag(key):
        raise config.error(key, "meshfit plans causal decoders only.")


def attention(config: Config, **traits: object) -> Attention:
    heads = config.size("num_attention_heads")
    kv_heads = config.optional_size("num_key_value_heads") or heads
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"{kv_heads} must divide the {heads} heads.")
    head_dim = config.optional_size("head_dim") or config.size("hidden_size") // heads
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    return Attention.parse(shape | traits, config.source)


def biases(config: Config, key: str = "attention_bias") -> dict[str, bool]:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.flag(key))


def windowed(config: Config, base: Attention, slides: Callable[[int], bool]) -> list[Attention]:
    """Each layer's attention, windowed as `layer_types` says, or else as `slides` does."""
    types = layer_types(config, "layer_types", (FULL, SLIDING))
    sliding = base.replace(window=config.optional_size("sliding_window"))
    chosen = [kind == SLIDING for kind in types] if types else map(slides, layers(config))
    return [sliding if slide else base for slide in chosen]


def feed_forward(config: Config, key: str = "intermediate_size", **traits: object) -> FeedForward:
    return FeedForward.parse({"width": config.size(key)} | traits, config.source)


def experts(config: Config, width_key: str = "intermediate_size", **traits: object) -> Experts:
    count, active = config.size("num_local_experts"), config.size("num_experts_per_tok")
    if active > count:
        raise config.error("num_experts_per_tok", f"must be at most the {count} experts.")
    shape = {"count": count, "active": active, "width": config.size(width_key)}
    return Experts.parse(shape | traits, config.source)


def with_shared(routed: Experts, width: int, bias: bool = False) -> Layer:
    """The routed experts, and beside them those that every token goes through."""
    if not width:
        return (routed,)
    return routed, FeedForward(width=width, gated=routed.gated, bias=bias, norms=0)


def decoder(config: Config, blocks: Sequence[Layer], **traits: object) -> Architecture:
    return Architecture.of_blocks(
        [Block(sublayers=sublayers) for sublayers in blocks],
        name=config.source,
        hidden=config.size("hidden_size"),
        vocab=config.size("vocab_size"),
        context=config.optional_size("max_position_embeddings") or NO_CONTEXT_LIMIT,
        tied_head=config.flag("tie_word_embeddings"),
        **traits,
    )


def uniform(config: Config, *sublayers: Sublayer, **traits: object) -> Architecture:
    return decoder(config, [sublayers] * len(layers(config)), **traits)
