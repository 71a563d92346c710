"""Checkpoints that LLM Compressor wrote, against the outputs that came with them."""

import moeq
import pytest
import torch
from helpers import (
    assert_equal_but_for_ties,
    assert_same_tensors,
    cli,
    distance,
    inspect,
    read_tensors,
)
from safetensors.torch import load_file

WEIGHT_ONLY = ["bf16", "w4a16-g128", "w4a16-g128-sharded", "w4a16-asym-g32-actorder"]
INT8 = ["w8a8-int8", "w4a8-int8", "w8a8-expert2-ignored"]
FP8 = ["w4afp8", "w4afp8-unpacked", "fp8-block", "fp8-channel", "mixed-experts"]
FIXTURES = WEIGHT_ONLY + INT8 + FP8


def expected_of(folder):
    return load_file(folder / "expected.safetensors")


def run_layer(folder, dtype, **options):
    expected = expected_of(folder)
    experts = moeq.load_experts(folder, **options)
    inputs = expected["x"].to(dtype), expected["topk_ids"], expected["topk_weights"]
    return experts(*(tensor.to(experts.blocks.device) for tensor in inputs)), expected


def rounded_distance(name):
    """What the fixtures' README gives for intermediate results in bf16."""
    return 0.004 if name in WEIGHT_ONLY else 0.015


@pytest.mark.parametrize("name", FIXTURES)
def test_the_reference_matches_the_layer(fixture_path, name):
    y, expected = run_layer(fixture_path(name), torch.float32, backend="reference")
    assert_equal_but_for_ties(y, expected["moe_output"], 1e-6, 1 if name in WEIGHT_ONLY else 0.9)


@pytest.mark.parametrize("name", FIXTURES)
def test_the_reference_matches_the_logits(fixture_path, name):
    expected = expected_of(fixture_path(name))
    model = moeq.load_model(fixture_path(name), backend="reference", dtype=torch.float32)
    logits = model(expected["input_ids"]).logits
    assert_equal_but_for_ties(logits, expected["logits"], 1e-6, 1 if name in WEIGHT_ONLY else 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FIXTURES)
def test_the_gpu_matches_the_layer(fixture_path, name):
    y, expected = run_layer(fixture_path(name), torch.bfloat16, device="cuda")
    assert distance(y, expected["moe_output"]) < rounded_distance(name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FIXTURES)
def test_the_gpu_matches_the_logits(fixture_path, name):
    expected = expected_of(fixture_path(name))
    model = moeq.load_model(fixture_path(name), "cuda", dtype=torch.float32)
    logits = model(expected["input_ids"].cuda()).logits
    assert distance(logits, expected["logits"]) < rounded_distance(name)


@pytest.mark.parametrize("name", FIXTURES)
def test_the_fast_cpu_path_is_within_its_documented_distance(fixture_path, name):
    y, expected = run_layer(fixture_path(name), torch.bfloat16)
    if name.startswith("w4afp8"):
        # Int8 terms stand in for FP8, and take some hidden values across a rounding boundary.
        assert distance(y, expected["moe_output"]) < 0.035
    else:
        substitutes = name.startswith(("w4a16", "mixed-experts"))
        assert distance(y, expected["moe_output"]) < (0.02 if substitutes else 0.004)


@pytest.mark.parametrize("name", [name for name in FIXTURES[1:] if "actorder" not in name])
def test_converting_there_and_back_changes_no_number(fixture_path, tmp_path, name):
    source = fixture_path(name)
    cli("convert", source, tmp_path / "packed")
    cli("convert", tmp_path / "packed", tmp_path / "back", "--format", "compressed-tensors")
    # W4AFP8 is always written packed, as vLLM wants it.
    original = fixture_path("w4afp8") if name == "w4afp8-unpacked" else source
    assert_same_tensors(read_tensors(tmp_path / "back"), read_tensors(original))

    tokens = expected_of(source)["input_ids"]
    logits = moeq.load_model(source)(tokens).logits
    for folder in (tmp_path / "packed", tmp_path / "back"):
        assert inspect(folder)["layers"] == inspect(source)["layers"]
        assert torch.equal(moeq.load_model(folder)(tokens).logits, logits)


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ("w8a8", "w8a8-int8"),
        ("w4a16", "w4a16-g128"),
        ("w4afp8", "w4afp8"),
        ("fp8-block", "fp8-block"),
        ("w4a8", "w4a8-int8"),
        ("fp8-channel", "fp8-channel"),
    ],
)
def test_minmax_equals_llm_compressor_bit_for_bit(fixture_path, tmp_path, scheme, name):
    flags = ["--scheme", scheme, "--dense", scheme, "--rounding", "minmax"]
    cli(
        "quantize", fixture_path("bf16"), tmp_path / "out", *flags, "--format", "compressed-tensors"
    )
    assert_same_tensors(read_tensors(tmp_path / "out"), read_tensors(fixture_path(name)))


def test_weights_stay_quantized_in_memory(fixture_path):
    sizes = {name: len(moeq.load_experts(fixture_path(name)).blocks) for name in FIXTURES}
    assert sizes["w4a16-g128"] < 0.26 * sizes["bf16"]
    assert sizes["w8a8-int8"] < sizes["w8a8-expert2-ignored"] < 0.64 * sizes["bf16"]


def test_inspect_names_the_experts_that_differ(fixture_path):
    report = inspect(fixture_path("mixed-experts"))
    assert [(g["experts"], g["up"], g["down"]) for g in report["layers"][0]["groups"]] == [
        ([0, 2], "w8a8 channel", "w8a8 channel"),
        ([1], "w8a8 channel", "fp8 channel"),
        ([3], "w4a16 g64", "w4a16 g64"),
    ]
    assert report["unmatched_patterns"] == []
