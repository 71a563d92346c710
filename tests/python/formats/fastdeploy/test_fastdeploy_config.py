"""FastDeploy and transformers read config.json differently. Each gets its own dialect."""

import moeq
import pytest
import torch
import transformers
from helpers import (
    assert_refused,
    assert_same_tensors,
    cli,
    edited,
    read_config,
    read_tensors,
    run_cli,
)
from safetensors import safe_open
from safetensors.torch import save_file
from test_fastdeploy_modes import to_paddle_style
from tiny_models import EXPERTS

SIZES = {"hidden": 256, "size": 128, "intermediate_size": 128}
BIAS = "layers.1.mlp.moe_statics.e_score_correction_bias"
TOKENS = torch.arange(7, 31)[None]


def without(*keys, **changes):
    def change(config):
        for key in keys:
            del config[key]
        config.update(changes)

    return change


def export(source, target):
    cli("quantize", source, target, "--format", "fastdeploy")
    return target


def logits(folder):
    return moeq.load_model(folder, backend="reference", dtype=torch.float32)(TOKENS).logits


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    """With a routing bias that matters, and a head of its own though the config says tied."""

    def change(tensors):
        tensors[f"model.{BIAS}"] = torch.linspace(-1, 1, EXPERTS)[None]
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)

    rotary = without(rope_parameters={"rope_type": "default", "rope_theta": 300.0})
    folder = tmp_path_factory.mktemp("dialect") / "source"
    return edited(tiny("ernie4_5_moe", **SIZES), folder, rotary, change)


@pytest.fixture(scope="module")
def exported(source):
    return export(source, source.with_name("exported"))


def test_fastdeploy_is_told_what_transformers_would_do(exported):
    config = read_config(exported)
    expected = {"rope_theta": 300, "moe_use_aux_free": True, "tie_word_embeddings": False}
    assert {key: config[key] for key in expected} == expected
    assert not config.keys() & {"transformers_version", "torch_dtype", "rope_parameters"}


def test_defaults_and_other_names_are_spelt_out(tiny, tmp_path):
    keys = "rope_parameters", "tie_word_embeddings", "moe_layer_start_index", "hidden_act"
    keys += "max_position_embeddings", "moe_num_experts", "architectures", "dtype"
    change = without(*keys, num_experts=EXPERTS, num_experts_per_tok=3, torch_dtype="bfloat16")
    source = edited(
        tiny("ernie4_5_moe", **SIZES), tmp_path / "source", change, lambda t: t.pop(f"model.{BIAS}")
    )
    found = read_config(export(source, tmp_path / "out"))
    meant = transformers.AutoConfig.from_pretrained(source)
    assert (found["rope_theta"], found["moe_k"]) == (meant.rope_parameters["rope_theta"], 3)
    for key in (*keys[1:-2], "moe_k"):
        assert found[key] == getattr(meant, key), key
    assert (found["dtype"], found["moe_use_aux_free"]) == ("bfloat16", False)
    assert found["architectures"] == ["Ernie4_5_MoeForCausalLM"]


@pytest.mark.parametrize(
    ("options", "change", "words"),
    [
        ({}, {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "linear"),
        ({}, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({}, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 4, "moe_layer_interval": 2}, {}, "layers [1,3]"),
        ({"moe_layer_start_index": 0, "moe_layer_end_index": 0}, {}, "layers [0]"),
        ({"use_bias": True}, {}, "found a bias"),
    ],
)
def test_a_model_that_fastdeploy_cannot_build_is_refused(tiny, tmp_path, options, change, words):
    source = edited(tiny("ernie4_5_moe", **SIZES, **options), tmp_path / "in", without(**change))
    assert_refused(run_cli("quantize", source, tmp_path / "out", "--format", "fastdeploy"), words)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_way_back_gives_the_same_model(source, exported, tmp_path):
    cli("convert", exported, tmp_path / "packed")
    restored = edited(
        tmp_path / "packed",
        tmp_path / "restored",
        lambda c: c.update(rope_parameters=read_config(source)["rope_parameters"]),
    )
    assert torch.equal(logits(exported), logits(restored))
    cli("verify", exported, "--against", source)


@pytest.mark.parametrize(
    ("change", "in_transformers"),
    [
        (without("rope_theta"), {"rope_theta": 10000.0}),
        (without("tie_word_embeddings"), {}),
        (without(num_experts_per_tok=5), {}),
    ],
)
def test_fastdeploys_defaults_hold_on_the_way_back(exported, tmp_path, change, in_transformers):
    folder = edited(exported, tmp_path / "paddle", change)
    cli("convert", folder, tmp_path / "packed")
    cli("convert", exported, tmp_path / "plain")
    meant = edited(tmp_path / "plain", tmp_path / "meant", without(**in_transformers))
    assert read_config(tmp_path / "packed") == read_config(meant)
    assert torch.equal(logits(folder), logits(meant))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (without("moe_use_aux_free"), f"ernie.{BIAS}"),
        (without(tie_word_embeddings=True), "lm_head.weight"),
    ],
)
def test_a_tensor_that_fastdeploy_passes_over_plays_no_part(exported, tmp_path, change, name):
    folder = edited(exported, tmp_path / "with", change)
    bare = edited(folder, tmp_path / "bare", tensors=lambda t: t.pop(name))
    for path in bare.glob("*.index.json"):
        path.unlink()
    assert torch.equal(logits(folder), logits(bare))
    assert not torch.equal(logits(folder), logits(exported))
    cli("convert", folder, tmp_path / "packed")
    assert name.replace("ernie", "model") not in read_tensors(tmp_path / "packed")


def test_a_config_that_transformers_wrote_keeps_its_meaning(source, exported, tmp_path):
    def as_in_the_source(config):
        settings = config["quantization_config"]
        config.clear()
        config.update(read_config(source), quantization_config=settings, tie_word_embeddings=False)

    folder = edited(exported, tmp_path / "mixed", as_in_the_source)
    assert torch.equal(logits(folder), logits(exported))


def test_an_export_of_the_first_release_keeps_its_meaning(exported, tmp_path):
    """It had the source's config, to which transformers' defaults apply."""
    folder = edited(exported, tmp_path / "released", without("rope_theta", "moe_use_aux_free"))
    [shard] = folder.glob("*.safetensors")
    with safe_open(shard, "pt") as file:
        metadata = {key: value for key, value in file.metadata().items() if "moeq:" not in key}
    save_file({name: t.clone() for name, t in read_tensors(folder).items()}, shard, metadata)
    meant = edited(exported, tmp_path / "meant", without(rope_theta=500000.0))
    assert torch.equal(logits(folder), logits(meant))


def test_the_rotation_is_tied_to_the_weights(exported, tmp_path):
    change = lambda config: config["quantization_config"].update(hadamard_block_size=64)  # noqa: E731
    with pytest.raises(moeq.Error, match="hadamard_block_size of 128, expected 64"):
        moeq.load_experts(edited(exported, tmp_path / "other", change), 1)


def test_paddle_style_biases_are_split_and_added(tiny, tmp_path):
    source = tiny("ernie4_5_moe", use_bias=True, **SIZES)
    folder = edited(source, tmp_path / "paddle", tensors=to_paddle_style)
    assert torch.equal(logits(folder), logits(source))


def test_a_draft_layer_comes_along_float_or_quantized(source, tmp_path):
    def add_draft(tensors):
        for name in [name for name in tensors if ".layers.0." in name]:
            tensors[name.replace("layers.0", "mtp_block.0")] = tensors[name].clone()

    def drafts(folder):
        return {name: t for name, t in read_tensors(folder).items() if "mtp_block" in name}

    flags = ("--format", "fastdeploy", "--dense", "fp8-block")
    with_draft = edited(source, tmp_path / "source", tensors=add_draft)
    cli("quantize", with_draft, tmp_path / "float", *flags)
    cli("convert", tmp_path / "float", tmp_path / "back")
    assert_same_tensors(drafts(tmp_path / "back"), drafts(with_draft))

    cli("quantize", source, tmp_path / "plain", *flags)
    quantized = edited(tmp_path / "plain", tmp_path / "quantized", tensors=add_draft)
    cli("convert", quantized, tmp_path / "packed")
    cli("convert", tmp_path / "packed", tmp_path / "again", "--format", "fastdeploy")
    assert_same_tensors(drafts(tmp_path / "again"), drafts(quantized))


def test_the_code_minus_8_is_refused_before_the_work(source, tmp_path):
    cli("quantize", source, tmp_path / "packed")
    (tmp_path / "file").touch()
    # The work would begin by making the target's folder.
    result = run_cli(
        "convert", tmp_path / "packed", tmp_path / "file/out", "--format", "fastdeploy"
    )
    assert_refused(result, "the code -8")
