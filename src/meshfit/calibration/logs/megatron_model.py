"""The model that Megatron's arguments describe."""

from typing import Any

from meshfit.errors import MeshfitError
from meshfit.model.architecture import (
    MAX_LAYERS,
    Architecture,
    Attention,
    Block,
    Experts,
    FeedForward,
    LatentAttention,
    Sublayer,
)
from meshfit.units import ceil_div

_GPT2_VOCAB = 50257
_NOT_READ = ("hybrid_override_pattern", "is_hybrid_model", "decoder_num_layers")


def architecture(args: dict[str, Any], where: str) -> Architecture:
    if other := next(filter(args.get, _NOT_READ), None):
        raise MeshfitError(f"{where} has {other}, so its model is not read. Give --model.")
    try:
        return _architecture(args)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        lack = f"lacks {error.args[0]}" if isinstance(error, KeyError) else "has odd dimensions"
        raise MeshfitError(f"{where} {lack}, so its model is unknown. Give --model.") from error


def _architecture(args: dict[str, Any]) -> Architecture:
    layers = range(min(args["num_layers"], MAX_LAYERS + 1))
    positions = args.get("position_embedding_type") or "learned_absolute"
    rotary = bool(args.get("use_rotary_position_embeddings")) or positions in ("rope", "yarn")
    learned = not rotary and positions == "learned_absolute"
    return Architecture.of_blocks(
        [Block(sublayers=(_attention(args), *_feed_forward(args, layer))) for layer in layers],
        name="the log's model",
        hidden=args["hidden_size"],
        vocab=_vocab(args),
        context=args["max_position_embeddings"],
        tied_head=not args.get("untie_embeddings_and_output_weights"),
        rotary=rotary,
        learned_positions=learned and args.get("add_position_embedding", True),
        norm="rms" if "rms" in str(args.get("normalization")).lower() else "layer",
    )


def _vocab(args: dict[str, Any]) -> int:
    if padded := args.get("padded_vocab_size"):
        return int(padded)
    usual = _GPT2_VOCAB if args.get("tokenizer_type") == "GPT2BPETokenizer" else None
    if not (size := args.get("vocab_size") or usual):
        raise KeyError("padded_vocab_size")
    multiple: int = args["make_vocab_size_divisible_by"] * args["tensor_model_parallel_size"]
    return ceil_div(size, multiple) * multiple


def _attention(args: dict[str, Any]) -> Sublayer:
    heads, bias = args["num_attention_heads"], args.get("add_bias_linear", True)
    if args.get("multi_latent_attention"):
        return LatentAttention(
            heads=heads,
            q_rank=args["q_lora_rank"],
            kv_rank=args["kv_lora_rank"],
            qk_dim=args["qk_head_dim"] + args["qk_pos_emb_head_dim"],
            rope_dim=args["qk_pos_emb_head_dim"],
            v_dim=args["v_head_dim"],
        )
    groups = "num_query_groups" if args.get("group_query_attention") else "num_key_value_heads"
    return Attention(
        heads=heads,
        kv_heads=args.get(groups) or heads,
        head_dim=args.get("kv_channels") or args["hidden_size"] // heads,
        qkv_bias=bias or bool(args.get("add_qkv_bias")),
        out_bias=bias,
        qk_norm=bool(args.get("qk_layernorm")),
        fused_qkv=True,
    )


def _feed_forward(args: dict[str, Any], layer: int) -> list[Sublayer]:
    gated, bias = bool(args.get("swiglu")), args.get("add_bias_linear", True)
    count, every = args.get("num_experts") or 1, args.get("moe_layer_freq") or 1
    if isinstance(count, list):  # Megatron-DeepSpeed's.
        count, routed = max(count), (layer + 1) % args.get("expert_interval", 1) == 0
    else:
        routed = every[layer % len(every)] if isinstance(every, list) else layer % every == 0
    if count == 1 or not routed:
        return [FeedForward(width=args["ffn_hidden_size"], gated=gated, bias=bias)]
    experts = Experts(
        count=count,
        active=args.get("moe_router_topk") or args["topk"],
        width=args.get("moe_ffn_hidden_size") or args["ffn_hidden_size"],
        gated=gated,
        bias=bias,
    )
    if shared := args.get("moe_shared_expert_intermediate_size"):
        return [experts, FeedForward(width=shared, gated=gated, bias=bias, norms=0)]
    return [experts]
