"""One reader for each model family. Defaults are those of its config class in transformers."""

from collections.abc import Callable, Sequence
from functools import partial

from meshfit.errors import did_you_mean, nearest
from meshfit.model.architecture import (
    MAX_LAYERS,
    Architecture,
    Attention,
    Block,
    Experts,
    FeedForward,
    Norm,
    Sublayer,
)
from meshfit.model.config import Config


def read_architecture(config: Config, name: str) -> Architecture:
    family = config.values.get("model_type")
    if not isinstance(family, str):
        raise config.error("model_type", "this key is required. Is this a model's config.json?")
    if family not in FAMILIES:
        raise config.error(
            "model_type",
            f"meshfit cannot read {family!r} models.{did_you_mean(nearest(family, FAMILIES, 0.8))} "
            f"It reads {', '.join(FAMILIES)}.",
        )
    return FAMILIES[family](config).replace(name=name)


def _layers(config: Config, *other_keys: str) -> range:
    count = config.size(*other_keys, "num_hidden_layers")
    if count > MAX_LAYERS:
        raise config.error("num_hidden_layers", f"meshfit plans up to {MAX_LAYERS} layers.")
    return range(count)


def _attention(config: Config, **traits: object) -> Attention:
    heads = config.size("num_attention_heads")
    kv_heads = config.optional_size("num_key_value_heads") or heads
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"{kv_heads} must divide the {heads} heads.")
    head_dim = config.optional_size("head_dim") or config.size("hidden_size") // heads
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    return Attention.parse(shape | traits, config.source)


def _biases(config: Config) -> dict[str, bool]:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.flag("attention_bias"))


def _gated(config: Config, bias: bool = False, norms: int = 1) -> FeedForward:
    return FeedForward(width=config.size("intermediate_size"), bias=bias, norms=norms)


def _experts(config: Config, width_key: str) -> Experts:
    count = config.size("num_local_experts", "num_experts")
    active = config.size("num_experts_per_tok")
    if active > count:
        raise config.error("num_experts_per_tok", f"must be at most the {count} experts.")
    return Experts(count=count, active=active, width=config.size(width_key))


def _windowed(config: Config, base: Attention, slides: Callable[[int], bool]) -> list[Attention]:
    """Each layer's attention, windowed as `layer_types` says, or else as `slides` does."""
    layers, types = _layers(config), config.items("layer_types")
    if types is not None and len(types) != len(layers):
        raise config.error("layer_types", f"has {len(types)} entries for {len(layers)} layers.")
    sliding = base.replace(window=config.optional_size("sliding_window"))
    chosen = [kind == "sliding_attention" for kind in types] if types else map(slides, layers)
    return [sliding if slide else base for slide in chosen]


def _decoder(
    config: Config, layers: Sequence[tuple[Sublayer, ...]], norm: Norm = "rms"
) -> Architecture:
    return Architecture.of_blocks(
        [Block(sublayers=sublayers) for sublayers in layers],
        name=config.source,
        hidden=config.size("hidden_size"),
        vocab=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        tied_head=config.flag("tie_word_embeddings"),
        norm=norm,
    )


def _uniform(config: Config, *sublayers: Sublayer) -> Architecture:
    return _decoder(config, [sublayers] * len(_layers(config)))


def _llama(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048)
    feed_forward = _gated(config, bias=config.flag("mlp_bias"))
    return _uniform(config, _attention(config, **_biases(config)), feed_forward)


def _mistral(config: Config) -> Architecture:
    config = config.with_defaults(
        num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131072
    )
    attentions = _windowed(config, _attention(config), lambda _: True)
    return _decoder(config, [(attention, _gated(config)) for attention in attentions])


def _mixtral(config: Config) -> Architecture:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072)
    attention = _attention(config, window=config.optional_size("sliding_window"))
    return _uniform(config, attention, _experts(config, "intermediate_size"))


def _phi3(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=4096)
    attention = _attention(config, window=config.optional_size("sliding_window"), fused_qkv=True)
    return _uniform(config, attention, _gated(config))


def _qwen_defaults(config: Config, kv_heads: int) -> Config:
    if not config.flag("use_sliding_window"):
        config = Config({**config.values, "sliding_window": None}, config.source)
    return config.with_defaults(
        num_key_value_heads=kv_heads,
        sliding_window=4096,
        max_window_layers=28,
        max_position_embeddings=32768,
    )


def _dense_qwen(config: Config, **traits: bool) -> Architecture:
    config = _qwen_defaults(config, kv_heads=32)
    full_layers = config.optional_size("max_window_layers", least=0) or 0
    attentions = _windowed(config, _attention(config, **traits), lambda i: i >= full_layers)
    return _decoder(config, [(attention, _gated(config)) for attention in attentions])


def _qwen3(config: Config) -> Architecture:
    return _dense_qwen(config.with_defaults(head_dim=128), qk_norm=True, **_biases(config))


def _qwen3_moe(config: Config) -> Architecture:
    config = _qwen_defaults(config, kv_heads=4)
    window = config.optional_size("sliding_window")
    attention = _attention(config, window=window, qk_norm=True, **_biases(config))
    experts = _experts(config, "moe_intermediate_size")
    dense = config.items("mlp_only_layers") or []
    every = config.optional_size("decoder_sparse_step") or 1
    sparse = [i not in dense and (i + 1) % every == 0 for i in _layers(config)]
    return _decoder(config, [(attention, experts if s else _gated(config)) for s in sparse])


def _gemma(config: Config, global_every: int, qk_norm: bool) -> Architecture:
    config = config.with_defaults(
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    # Gemma 3 keeps the key, but its attention does not apply it.
    soft_cap = not qk_norm and config.values.get("attn_logit_softcapping", 50.0) is not None
    base = _attention(config, qk_norm=qk_norm, soft_cap=soft_cap, norms=2, **_biases(config))
    attentions = _windowed(config, base, lambda i: (i + 1) % global_every != 0)
    model = _decoder(config, [(a, _gated(config, norms=2)) for a in attentions], norm="rms-fp32")
    return model.replace(capped_logits=config.values.get("final_logit_softcapping") is not None)


def _gemma2(config: Config) -> Architecture:
    config = config.with_defaults(
        vocab_size=256000, max_position_embeddings=8192, final_logit_softcapping=30.0
    )
    return _gemma(config, global_every=2, qk_norm=False)


def _gemma3_text(config: Config) -> Architecture:
    config = config.with_defaults(vocab_size=262208, max_position_embeddings=131072)
    if config.flag("use_bidirectional_attention"):
        raise config.error("use_bidirectional_attention", "meshfit plans causal decoders only.")
    return _gemma(config, config.optional_size("sliding_window_pattern") or 6, qk_norm=True)


def _gemma3(config: Config) -> Architecture:
    """The language model of the multimodal checkpoint, without its vision tower."""
    text = config.values.get("text_config")
    if not isinstance(text, dict):
        raise config.error("text_config", "must hold the language model's dimensions.")
    return _gemma3_text(Config(text, f"{config.source}, text_config"))


def _gpt2(config: Config) -> Architecture:
    config = config.with_defaults(tie_word_embeddings=True)
    if config.flag("add_cross_attention"):
        raise config.error("add_cross_attention", "meshfit plans causal decoders only.")
    hidden = config.size("n_embd", "hidden_size")
    heads = config.size("n_head", "num_attention_heads")
    if hidden % heads:
        raise config.error("n_head", f"{heads} must divide the hidden size, {hidden}.")
    attention = Attention(
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        qkv_bias=True,
        out_bias=True,
        fused_qkv=True,
    )
    width = config.optional_size("n_inner") or 4 * hidden
    block = Block(sublayers=(attention, FeedForward(width=width, gated=False, bias=True)))
    return Architecture.of_blocks(
        [block] * len(_layers(config, "n_layer")),
        name=config.source,
        hidden=hidden,
        vocab=config.size("vocab_size"),
        context=config.optional_size("n_positions")
        or config.optional_size("max_position_embeddings")
        or 1024,
        tied_head=config.flag("tie_word_embeddings"),
        rotary=False,
        learned_positions=True,
        norm="layer",
    )


FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3_text,
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "phi3": _phi3,
    "qwen2": partial(_dense_qwen, qkv_bias=True),
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
}
