"""Small random models of every family, built and saved by transformers."""

import tokenizers
import torch
import transformers

EXPERTS = 6


def _family_settings(family, size):
    deepseek = {
        "moe_intermediate_size": size,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
    }
    attention = {
        "num_key_value_heads": 2,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    }
    return {
        "qwen3_moe": {"moe_intermediate_size": size, "num_experts": EXPERTS, "head_dim": 32},
        "ernie4_5_moe": {
            "moe_intermediate_size": size,
            "moe_num_experts": EXPERTS,
            "moe_k": 2,
            "moe_num_shared_experts": 1,
            "moe_layer_start_index": 1,
        },
        "deepseek_v3": deepseek | attention,
        "glm4_moe": deepseek | {"head_dim": 32, "attention_bias": True},
        "mixtral": {"intermediate_size": size, "num_local_experts": EXPERTS},
        "olmoe": {"intermediate_size": size, "num_experts": EXPERTS},
        "granitemoe": {"intermediate_size": size, "num_local_experts": EXPERTS},
    }[family]


FAMILIES = [
    "qwen3_moe",
    "ernie4_5_moe",
    "deepseek_v3",
    "glm4_moe",
    "mixtral",
    "olmoe",
    "granitemoe",
]


def tiny_model(family, dtype=torch.bfloat16, hidden=192, size=160, **overrides):
    """Two layers, of which the second always has experts. The sizes are no multiples of 128."""
    settings = {
        "vocab_size": 96,
        "hidden_size": hidden,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 64,
        "initializer_range": 0.08,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    config = transformers.AutoConfig.for_model(
        family, **settings | _family_settings(family, size) | overrides
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        for name, parameter in model.named_parameters():
            if name.endswith("proj.bias"):
                parameter.data.normal_(std=0.1)
            # Some families start their router at zero, where every token takes the same experts.
            if name.endswith((".gate.weight", ".router.weight")):
                parameter.data.normal_(std=0.1)
    return model


def save_tokenizer(folder, start=None, **settings):
    """Its words are the numbers below 96. With `start`, it puts that one first."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(96)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if start:
        words.post_processor = tokenizers.processors.TemplateProcessing(
            f"{start} $A", special_tokens=[(start, int(start))]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token=start, **settings
    )
    tokenizer.save_pretrained(folder)


def write_text(path, tokens):
    path.write_text(" ".join(map(str, tokens.flatten().tolist())))
    return path


def save_tiny_model(
    folder, family, shard_size="1GB", original_names=True, tokenizer=False, **options
):
    if tokenizer:
        save_tokenizer(folder)
    tiny_model(family, **options).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=original_names
    )


def experts_of(model, layer):
    block = model.base_model.layers[layer]
    return next(module for name, module in block.named_modules() if name.endswith(".experts"))
