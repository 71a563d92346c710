"""load_model and a model's settings: those of its files, and those that the caller gives."""

import logging

import moeq
import pytest
import torch
import transformers
from helpers import assert_refused, cli, edited, run_cli, worst_row
from moeq._hf.pretrained import load_tokenizer

TOKENS = torch.tensor([[11, 3, 60, 41, 8, 23]])
ESCAPE = "\x1b[2J\x9b"
BIAS = "model.layers.1.mlp.moe_statics.e_score_correction_bias"
LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}


def plain(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def load(folder, **options):
    return moeq.load_model(folder, backend="reference", dtype=torch.float32, **options)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"sliding_window": 2, "num_local_experts": 6}),
        ("ernie4_5_moe", {"num_experts_per_tok": 5}),
        ("glm4_moe", {"routed_scaling_factor": 4.0}),
        ("olmoe", {"rope_parameters": LINEAR_ROPE}),
        ("qwen3_moe", {"num_hidden_layers": 1}),
    ],
)
def test_settings_as_arguments_act_as_in_transformers(tiny, family, settings):
    expected = plain(tiny(family), dtype=torch.float32, **settings)(TOKENS).logits.detach()
    assert worst_row(load(tiny(family), **settings)(TOKENS).logits, expected) < 1e-4
    assert worst_row(load(tiny(family))(TOKENS).logits, expected) > 1e-2


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_moe", "num_experts", 4),
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("qwen3_moe", "num_hidden_layers", 3),
        ("qwen3_moe", "rms_norm_eps", "small"),
        ("qwen3_moe", "rope_parameters", {"rope_type": "unheard"}),
        ("mixtral", "intermediate_size", 32),
        ("mixtral", "hidden_act", "gelu"),
        ("glm4_moe", "moe_intermediate_size", 32),
    ],
)
def test_one_that_cannot_hold_is_refused_by_name(tiny, family, key, value):
    with pytest.raises(moeq.Error, match=f"^{key}: found"):
        load(tiny(family), **{key: value})


def test_from_pretrained_refuses_it_too(tiny, tmp_path):
    cli("quantize", tiny(), tmp_path / "packed")
    with pytest.raises(moeq.Error, match=r"^hidden_act: found 'relu', expected 'silu'"):
        plain(tmp_path / "packed", hidden_act="relu")


@pytest.mark.parametrize(
    "change",
    [
        {"num_attention_heads": "2"},
        {"norm_topk_prob": "false"},
        {"rope_parameters": {"rope_type": "default", "rope_theta": "1e6"}},
        {"rope_parameters": {"rope_type": f"new{ESCAPE}", "rope_theta": 1e6}},
        {"dtype": "bfloat17"},
    ],
)
def test_a_bad_value_in_the_config_is_named(tiny, tmp_path, change):
    source = edited(tiny(), tmp_path / "source", config=lambda c: c.update(change))
    with pytest.raises(moeq.Error, match=rf"config\.json: {next(iter(change))}: found") as refusal:
        load(source)
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize(
    ("name", "text"),
    [("tokenizer.json", '{"model": 3}'), ("tokenizer_config.json", '{"a": 1,}')],
)
def test_a_bad_file_of_the_tokenizer_is_named(tiny, tmp_path, name, text):
    source = edited(tiny(tokenizer=True), tmp_path / "source")
    (source / name).write_text(text)
    with pytest.raises(moeq.Error, match=name):
        load_tokenizer(source)


def test_without_their_files_generation_and_dtype_come_from_config_and_weights(tiny, tmp_path):
    def change(config):
        del config["dtype"]
        config.update(eos_token_id=[2, 17], repetition_penalty=1.5)

    source = edited(tiny(dtype=torch.float16), tmp_path / "source", config=change)
    (source / "generation_config.json").unlink()
    model = moeq.load_model(source, use_cache=False)
    assert (model.dtype, model.name_or_path) == (torch.float16, str(source))
    settings = model.generation_config
    assert (settings.eos_token_id, settings.repetition_penalty) == ([2, 17], 1.5)
    assert settings.use_cache is False


@pytest.mark.parametrize("asked", [True, False])
def test_a_routing_bias_may_be_missing_unless_the_config_asks_for_it(tiny, tmp_path, asked):
    whole = tiny("ernie4_5_moe", tokenizer=True)
    source = edited(
        whole,
        tmp_path / "source",
        lambda c: c.update(moe_use_aux_free=asked),
        lambda t: t.pop(BIAS),
    )
    if not asked:
        assert torch.equal(load(source)(TOKENS).logits, load(whole)(TOKENS).logits)
        return
    with pytest.raises(moeq.Error, match=r"e_score_correction_bias is missing.*moe_use_aux_free"):
        load(source)
    (tmp_path / "text").write_text("4 5 6 7")
    options = ("--against", source, "--text", tmp_path / "text", "--device", "cpu")
    assert_refused(run_cli("eval", whole, *options), "e_score_correction_bias is missing")


def test_a_routing_bias_that_other_layers_have_is_not_optional(tiny, tmp_path):
    whole = tiny("ernie4_5_moe", moe_layer_start_index=0)
    with pytest.raises(moeq.Error, match=r"layers\.1\..*e_score_correction_bias is missing"):
        load(edited(whole, tmp_path / "source", tensors=lambda t: t.pop(BIAS)))


def test_a_quantized_head_is_used_though_the_config_says_tied(tiny, tmp_path):
    def quantize_head(tensors):
        head = tensors["lm_head.weight"].float()
        tensors["lm_head.weight"] = (head * 64).to(torch.float8_e4m3fn)
        tensors["lm_head.weight_scale_inv"] = torch.full((1, 2), 1 / 64)

    blocks = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    untied = edited(
        tiny(), tmp_path / "untied", lambda c: c.update(quantization_config=blocks), quantize_head
    )
    tied = edited(untied, tmp_path / "tied", lambda c: c.update(tie_word_embeddings=True))
    found = load(tied)
    assert hasattr(found.lm_head, "blocks")
    assert torch.equal(found(TOKENS).logits, load(untied)(TOKENS).logits)


def test_names_and_settings_stay_text(tiny, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.set_level(logging.WARNING, "transformers")
    extra = {f"model.layers.0.{name}.weight": torch.ones(3) for name in (ESCAPE, "plain_extra")}
    source = edited(tiny(), tmp_path / "source", tensors=lambda t: t.update(extra))
    cli("quantize", source, tmp_path / "packed")
    load(source)
    plain(tmp_path / "packed")
    assert "plain_extra" in caplog.text

    rope = {"rope_parameters": {"rope_type": ESCAPE}}
    with pytest.raises(moeq.Error):
        load(edited(tiny(), tmp_path / "rope", config=lambda c: c.update(rope)))
    assert not any("\x1b[2J" in text or "\x9b" in text for text in caplog.messages)
