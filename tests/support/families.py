"""Seeded random configs of any family, and their sizes as transformers builds them."""

import dataclasses
import json
import random

import torch
import transformers

import meshfit

# A family takes the keys that its config class has. These it always gets.
_DIMENSIONS = {
    "vocab_size": range(50, 999),
    "hidden_size n_embd d_model": [48, 96],
    "num_hidden_layers n_layer n_layers num_layers": range(2, 10),
    "num_attention_heads n_head n_heads": [6],
    "num_key_value_heads": [1, 2, 3, 6],
    "intermediate_size ffn_dim": range(60, 90),
    "moe_intermediate_size": range(10, 30),
    "num_local_experts num_experts n_routed_experts": range(4, 9),
    "num_experts_per_tok": [1, 2, 3],
    "pad_token_id": [0],
}
# These it gets by chance, so that the defaults are tested too.
_OPTIONS = {
    "tie_word_embeddings attention_bias mlp_bias qkv_bias use_bias bias enable_bias lm_head_bias "
    "use_conv_bias mamba_conv_bias mamba_proj_bias projectors_bias mamba_rms_norm use_qk_norm "
    "qk_layernorm use_sliding_window multi_query new_decoder_architecture parallel_attn alibi "
    "do_layer_norm_before layer_norm_elementwise_affine _remove_final_layer_norm": [False, True],
    "head_dim mamba_head_dim v_head_dim qk_nope_head_dim index_head_dim linear_key_head_dim "
    "linear_value_head_dim state_size ssm_state_size mamba_d_state": [4, 12, 20],
    "qk_rope_head_dim conv_kernel mamba_d_conv linear_conv_kernel_dim": [2, 6],
    "sliding_window attention_chunk_size window_size index_topk": [7, 100],
    "n_inner ffn_hidden_size intermediate_size_mlp shared_expert_intermediate_size "
    "moe_shared_expert_intermediate_size moe_latent_size word_embed_proj_dim": range(20, 70),
    "kv_lora_rank q_lora_rank time_step_rank mamba_dt_rank": range(5, 20),
    "n_shared_experts first_k_dense_replace max_window_layers": [0, 1, 2, 3],
    "decoder_sparse_step interleave_moe_layer_step no_rope_layer_interval index_n_heads "
    "num_kv_heads linear_num_key_heads expand mamba_expand": [1, 2, 3],
    "n_groups mamba_n_groups num_ln_in_parallel_attn": [1, 2],
    "linear_num_value_heads mamba_num_heads": [48, 96],
    "attn_layer_period expert_layer_period": [5, 6],
    "attn_layer_offset expert_layer_offset": [0, 1],
    "mlp_only_layers moe_layers": [[], [1], [0, 2]],
    "max_position_embeddings n_positions max_seq_len": [64, 300],
}
_LAYER_TYPES = {
    "gpt_oss gemma2 gemma3_text olmo3 cohere2": ["sliding_attention", "full_attention"],
    "qwen3_next qwen3_5_text qwen3_5_moe_text": ["linear_attention", "full_attention"],
    "llama4_text": ["chunked_attention", "full_attention"],
}


def _spread(table):
    return {key: choices for keys, choices in table.items() for key in keys.split()}


def random_config(family, seed):
    rng = random.Random(f"{family} {seed}")
    fields = {field.name for field in dataclasses.fields(_config_class(family))}
    keys = {"model_type": family}
    for table, chance in ((_DIMENSIONS, 1), (_OPTIONS, 0.7 if seed else 0)):
        for key, choices in _spread(table).items():
            if key in fields and rng.random() < chance:
                keys[key] = rng.choice(choices)
    if family in _spread(_LAYER_TYPES) and seed % 2:
        types = _spread(_LAYER_TYPES)[family]
        keys["layer_types"] = rng.choices(types, k=keys["num_hidden_layers"])
    return keys | _particular(keys, rng)


def _particular(keys, rng):
    """The keys that a config class does not list, and those that must agree with others."""
    depth = keys.get("num_hidden_layers") or keys.get("num_layers")
    match keys["model_type"]:
        case "mamba2":
            inner = keys.get("expand", 2) * keys["hidden_size"]
            return {"num_heads": inner // 4, "head_dim": 4, "n_groups": rng.choice([1, 2])}
        case "falcon_h1":
            return {"mamba_n_heads": 8, "mamba_d_ssm": rng.choice([None, 64]), "head_dim": 20}
        case "nemotron_h":
            return {"hybrid_override_pattern": "".join(rng.choices("M*-E", k=8))}
        case "gpt_neo":
            return {"num_heads": 6, "attention_types": [[["local"], 1], [["global"], depth - 1]]}
        case "deepseek_v2" | "deepseek_v3" | "kimi_k2":
            return rng.choice([{}, {"q_lora_rank": None}])
        case "deepseek_v32":
            return rng.choice([{}, {"mlp_layer_types": rng.choices(["dense", "sparse"], k=depth)}])
        case "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text":
            return rng.choice([{}, {"full_attention_interval": 2}])
        case "gemma3_text" | "cohere2":
            return rng.choice([{}, {"sliding_window_pattern": 2}])
        case "qwen2" | "qwen2_moe" | "qwen3_moe" | "glm4_moe" | "phi3" | "granite" | "olmo2":
            return rng.choice([{}, {"head_dim": 20}])
    return {}


def _config_class(family):
    return transformers.CONFIG_MAPPING[{"kimi_k2": "deepseek_v3"}.get(family, family)]


def save_config(keys, folder):
    (folder / "config.json").write_text(json.dumps(keys))
    return folder


def _build(keys):
    """The language model alone, on the meta device."""
    config = _config_class(keys["model_type"]).from_dict(json.loads(json.dumps(keys)))
    text = config.get_text_config()
    with torch.device("meta"):
        if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM.from_config(text)
        whole = transformers.AutoModelForImageTextToText.from_config(config)
    del whole.model.visual
    return whole


def _cached_values(layer, hidden):
    """For one token, from the projections that produce them."""
    for name, module in layer.named_modules():
        match name.rpartition(".")[2]:
            case "k_proj":
                return 2 * module.out_features
            case "kv_a_proj_with_mqa":
                return module.out_features
            case "qkv_proj":
                return module.out_features - layer.self_attn.o_proj.in_features
            case "query_key_value" | "c_attn" | "Wqkv":
                return module.weight.numel() // hidden - hidden
    return 0


def _windows(config):
    if config.model_type == "gpt_neo":  # It masks by itself, and does not tell the cache.
        return [config.window_size if kind == "local" else None for kind in config.attention_layers]
    caches = transformers.DynamicCache(config=config).layers
    return [getattr(cache, "sliding_window", None) for cache in caches]


def sizes_in_transformers(keys):
    model = _build(keys)
    config = model.config.get_text_config()
    total = sum(p.numel() for p in model.parameters())
    idle = sum(
        p.numel() - p[: config.num_experts_per_tok].numel()
        for name, p in model.named_parameters()
        if ".experts." in name
    )
    layers = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    widths = [_cached_values(layer, config.hidden_size) for layer in layers]
    kept = [min(32768, window or 32768) for window in _windows(config)]
    return {
        "parameters": total,
        "active_parameters": total - idle,
        "kv_bytes_per_token": 2 * sum(widths),
        "kv_bytes_at_32k": 2 * sum(w * tokens for w, tokens in zip(widths, kept, strict=True)),
    }


def assert_as_transformers(keys, folder):
    found, expected = meshfit.describe_model(save_config(keys, folder)), sizes_in_transformers(keys)
    assert {key: found[key] for key in expected} == expected, keys
