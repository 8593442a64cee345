"""DeepSeek and its relatives: dense layers first, then routed and shared experts."""

from meshfit.model.architecture import Architecture, LatentAttention, Sublayer
from meshfit.model.config import Config
from meshfit.model.families.parts import (
    Layer,
    attention,
    decoder,
    experts,
    feed_forward,
    layer_types,
    layers,
    with_shared,
)


def _latent_attention(config: Config) -> LatentAttention:
    config = config.with_defaults(
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
    )
    return LatentAttention(
        heads=config.size("num_attention_heads"),
        q_rank=config.optional_size("q_lora_rank"),
        kv_rank=config.size("kv_lora_rank"),
        qk_dim=config.size("qk_nope_head_dim") + config.count("qk_rope_head_dim"),
        rope_dim=config.count("qk_rope_head_dim"),
        v_dim=config.size("v_head_dim"),
        bias=config.flag("attention_bias"),
    )


def _dense_first(
    config: Config, mixer: Sublayer, types: list[str] | None = None, bias: bool = False
) -> Architecture:
    config = config.with_spellings(num_local_experts="n_routed_experts")
    config = config.with_defaults(n_shared_experts=1)
    first = config.count("first_k_dense_replace")

    def block(dense: bool) -> Layer:
        if dense:
            return mixer, feed_forward(config, bias=bias)
        routed = experts(config, "moe_intermediate_size")
        shared = config.count("n_shared_experts") * routed.width
        if bias and not shared:  # A shared expert of no width still has its output bias.
            routed = routed.replace(extra=config.size("hidden_size"))
        return mixer, *with_shared(routed, shared, bias)

    dense = [kind == "dense" for kind in types] if types else [i < first for i in layers(config)]
    return decoder(config, [block(each) for each in dense])


def _deepseek_v2(config: Config) -> Architecture:
    config = config.with_defaults(n_shared_experts=2, max_position_embeddings=2048)
    return _dense_first(config, _latent_attention(config), bias=config.flag("mlp_bias"))


def _deepseek_v3(config: Config) -> Architecture:
    config = config.with_defaults(first_k_dense_replace=3, max_position_embeddings=4096)
    return _dense_first(config, _latent_attention(config))


def _deepseek_v32(config: Config) -> Architecture:
    config = config.with_defaults(
        first_k_dense_replace=3,
        index_topk=2048,
        index_n_heads=64,
        index_head_dim=128,
        max_position_embeddings=163840,
    )
    mixer = _latent_attention(config).replace(
        attended=config.size("index_topk"),
        index_heads=config.size("index_n_heads"),
        index_dim=config.size("index_head_dim"),
    )
    return _dense_first(config, mixer, layer_types(config, "mlp_layer_types", ("dense", "sparse")))


def _glm4_moe(config: Config) -> Architecture:
    config = config.with_defaults(
        num_key_value_heads=8, first_k_dense_replace=1, max_position_embeddings=131072
    )
    bias, qk_norm = config.flag("attention_bias"), config.flag("use_qk_norm")
    return _dense_first(config, attention(config, qkv_bias=bias, qk_norm=qk_norm))


READERS = {
    "deepseek_v2": _deepseek_v2,
    "deepseek_v3": _deepseek_v3,
    "deepseek_v32": _deepseek_v32,
    "glm4_moe": _glm4_moe,
    "kimi_k2": _deepseek_v3,
}
