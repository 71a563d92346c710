"""A tiny random model of any family, from its configuration class."""

import dataclasses

import torch
import transformers

HIDDEN, SIZE, EXPERTS, LAYERS = 64, 48, 4, 4

# Each is set wherever a configuration has a field of that name.
_SMALL = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 96),
    **dict.fromkeys(["hidden_size", "out_hidden_size"], HIDDEN),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"], SIZE),
    **dict.fromkeys(
        ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS
    ),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"], 2),
    **dict.fromkeys(["num_hidden_layers", "num_layers"], LAYERS),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"], 2),
    **dict.fromkeys(["index_n_heads", "num_query_groups"], 2),
    **dict.fromkeys(["head_dim", "v_head_dim", "global_head_dim", "index_head_dim"], 32),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 16),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "o_lora_rank"], 32),
    **dict.fromkeys(
        ["shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"], 32
    ),
    **dict.fromkeys(["dense_intermediate_size", "ffn_hidden_size", "mlp_intermediate_size"], 32),
    **dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"], 1),
    **dict.fromkeys(["depth", "bos_token_id"], 1),
    "eos_token_id": 2,
    "pad_token_id": 0,
    "initializer_range": 0.08,
    "swiglu_limit": 1.0,
}

_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_LIMITS = [0, 0.5, 1, 0.7]
_OWN = {
    "dots1": {"n_shared_experts": 1},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 2, "num_hidden_layers": 2 * LAYERS},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "kimi_linear": _HYBRID,
    "granitemoehybrid": _HYBRID | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 8},
    "zaya": {"num_experts_per_tok": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "glm4v_moe": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "glm5_next": {"qk_rope_head_dim": 0},
    "bailing_hybrid": _HYBRID | {"expert_swiglu_limit_list": _LIMITS},
    "step3p7": {"sliding_window": 8, "swiglu_limits": _LIMITS},
    "gemma4": {"enable_moe_block": True},
    "gemma4_text": {"enable_moe_block": True},
    "llama4": {"intermediate_size_mlp": 32},
    "llama4_text": {"intermediate_size_mlp": 32},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention", "moe"],
        "moe_shared_expert_intermediate_size": 32,
        **dict.fromkeys(["mamba_num_heads", "n_groups"], 2),
        **dict.fromkeys(["ssm_state_size", "chunk_size"], 8),
    },
}


def _settings(kind, own):
    fields = {field.name for field in dataclasses.fields(kind)}
    settings = {key: value for key, value in _SMALL.items() if key in fields}
    for name, child in kind.sub_configs.items():
        if child is transformers.AutoConfig:
            child = type(getattr(kind(), name))
        if child is not type(None):
            inner = _settings(child, own if name == "text_config" else {})
            settings[name] = inner | {"model_type": child.model_type}
    return settings if "text_config" in kind.sub_configs else settings | own


def random_model(family, **overrides):
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**_settings(kind, _OWN.get(family, {}) | overrides))
    with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    classes = with_images if kind in with_images else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        assert classes[kind](config).num_parameters() < 5e7, "a size is still the real model's"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = classes[kind](config).eval()
        for name, parameter in model.named_parameters():
            # Large enough for the clamps and biases to matter. Some routers would start at zero.
            if ".experts." in name or name.endswith((".gate.weight", ".router.weight")):
                parameter.data.normal_(std=0.15)
    return model
