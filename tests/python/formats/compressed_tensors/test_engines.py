"""A compressed-tensors export means the same to other programs, or they are kept from it."""

import re

import moeq
import pytest
import torch
import transformers
from compressed_tensors.utils.match import is_match
from formats import NATIVE, quantize_linears, to_block_fp8
from helpers import (
    assert_refused,
    assert_same_tensors,
    cli,
    distance,
    edited,
    read_config,
    read_tensors,
    run_cli,
)
from library_model import library_weights
from moeq import _core
from moeq._calibration.float_expert import dequantize
from released import RELEASED
from tiny_models import EXPERTS, FAMILIES

FORMAT = ("--format", "compressed-tensors")
SIZES = {"hidden": 128, "size": 128}
TOKENS = torch.arange(5, 29)[None]
ONE_EXPERT = r"re:.*layers\.0\.mlp\.experts\.4\."


def export(source, target, *flags, command="quantize"):
    """Returns the warnings."""
    result = run_cli(command, source, target, *FORMAT, *flags)
    assert result.code == 0, result.err
    return result.err


def in_moeq(folder):
    return moeq.load_model(folder, backend="reference", dtype=torch.float32)(TOKENS).logits


@torch.no_grad()
def in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model(TOKENS).logits


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "granitemoe"])
def test_transformers_computes_what_moeq_does(tiny, tmp_path, family):
    # transformers rounds the weights to the scales' type, which is the model's.
    source = tiny(family, dtype=torch.float32, **SIZES)
    assert "vLLM" not in export(source, tmp_path / "out", "--scheme", "w4a16")
    assert distance(in_transformers(tmp_path / "out"), in_moeq(tmp_path / "out")) < 1e-4


def test_transformers_finds_the_experts_scheme_among_more_dense_layers(tiny, tmp_path):
    source = tiny("glm4_moe", n_routed_experts=2, **SIZES)
    export(source, tmp_path / "out", "--scheme", "w4a16", "--dense", "w8a8")
    assert distance(in_transformers(tmp_path / "out"), in_moeq(tmp_path / "out")) < 0.05


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("granitemoe", ["--scheme", "fp8-channel"]),
        ("olmoe", ["--scheme", "w4a16", "--ignore", "re:.*down_proj"]),
        ("qwen3_moe", ["--scheme", "fp8-channel", "--ignore", ONE_EXPERT]),
    ],
)
def test_transformers_stops_where_it_would_make_up_experts(tiny, tmp_path, family, flags):
    export(tiny(family, **SIZES), tmp_path / "out", *flags)
    with pytest.raises(ValueError, match=r"use moeq\.load_model"):
        in_transformers(tmp_path / "out")
    cli("convert", tmp_path / "out", tmp_path / "packed")
    assert "experts_implementation" not in read_config(tmp_path / "packed")
    assert torch.equal(in_moeq(tmp_path / "out"), in_moeq(tmp_path / "packed"))


@pytest.mark.parametrize(
    ("sizes", "flags", "words"),
    [
        ({"hidden": 256, "size": 256}, ["--dense", "fp8-block"], None),
        ({"hidden": 256, "size": 128}, [], "multiples of 256.*size of 128"),
        ({"hidden": 256, "size": 256, "dtype": torch.float16}, [], "bfloat16"),
        ({}, ["--scheme", "w8a8", "--dense", "fp8-channel"], None),
        ({}, ["--scheme", "fp8-block"], "multiples of 128.*size of 160"),
        (SIZES, ["--scheme", "w4a16-asym", "--ignore", r"re:.*layers\.1\."], None),
        ({"hidden": 128, "size": 64}, ["--scheme", "w4a16"], "multiples of 128.*size of 64"),
        (SIZES, ["--scheme", "w4a8"], "no GPU kernel for w4a8"),
        (
            {},
            ["--scheme", "fp8-channel", "--ignore", ONE_EXPERT],
            r'experts\.4\.gate_proj" is bf16',
        ),
        ({}, ["--scheme", "w8a8", "--ignore", "re:.*up_proj"], r'experts\.0\.up_proj" is bf16'),
        ({}, ["--scheme", "w8a8", "--dense", "w8a8", "--ignore", "re:.*v_proj"], "joins.*v_proj"),
    ],
)
def test_what_vllm_cannot_run_is_said(tiny, tmp_path, sizes, flags, words):
    warnings = export(tiny(**sizes), tmp_path / "out", *flags)
    assert re.fullmatch(f"moeq: warning: vLLM .*{words}.*\n" if words else "", warnings)


def weights_in_moeq(folder):
    model, cpu = _core.Model(folder, None), torch.device("cpu")
    return {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj": dequantize(matrix, cpu)
        for layer in range(2)
        for expert in range(EXPERTS)
        for name, matrix in zip(
            ("gate", "up", "down"), model.expert_block(layer, expert).matrices, strict=True
        )
    }


def assert_same_weights_with_positive_scales(folder, source):
    scales = [t for name, t in read_tensors(folder).items() if name.endswith("weight_scale")]
    assert min(scale.min() for scale in scales) > 0
    torch.testing.assert_close(library_weights(folder), weights_in_moeq(source), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", ["w4afp8", "w4a8", "w4a16"])
def test_zero_points_take_the_place_of_the_scales_signs(tiny, tmp_path, scheme):
    packed = tmp_path / "packed"
    cli("quantize", tiny(hidden=256, size=128), packed, "--scheme", scheme, "--hadamard", 1)
    warnings = export(packed, tmp_path / "out", command="convert")
    assert "zero points" in warnings
    assert ("vLLM" in warnings) == (scheme != "w4a16")
    assert_same_weights_with_positive_scales(tmp_path / "out", packed)


@pytest.mark.parametrize("scheme", ["fp8-channel", "w4a16-asym", "w8a8"])
def test_other_negative_scales_give_their_sign_to_the_codes(tiny, tmp_path, scheme):
    def negate(tensors):
        for name, tensor in tensors.items():
            if name.endswith("weight_scale"):
                tensor[1::3].neg_()
            elif tensor.dtype == torch.int8:
                tensor.clamp_(min=-127)

    export(tiny(**SIZES), tmp_path / "plain", "--scheme", scheme)
    source = edited(tmp_path / "plain", tmp_path / "signed", tensors=negate)
    assert export(source, tmp_path / "out", command="convert") == ""
    assert_same_weights_with_positive_scales(tmp_path / "out", source)


def test_a_code_without_a_mirror_image_is_refused(tiny, tmp_path):
    module = "model.layers.1.mlp.experts.3.up_proj"

    def negate(tensors):
        tensors[f"{module}.weight_scale"][7].neg_()
        tensors[f"{module}.weight"][7, 9] = -128

    export(tiny(), tmp_path / "plain", "--scheme", "w8a8")
    source = edited(tmp_path / "plain", tmp_path / "signed", tensors=negate)
    assert_refused(run_cli("convert", source, tmp_path / "out", *FORMAT), module, "-128")
    assert not (tmp_path / "out").exists()


def test_reordered_groups_are_refused(tmp_path):
    result = run_cli("convert", RELEASED / "v1" / "mixed", tmp_path / "out", *FORMAT)
    assert_refused(result, "experts.0", "actorder")
    assert not list(tmp_path.iterdir())


def test_float_draft_modules_are_declared_as_such(tiny, tmp_path):
    draft = {
        "model.layers.2.eh_proj.weight": torch.ones(192, 384),
        "model.layers.2.mlp.experts.gate_up_proj": torch.ones(EXPERTS, 320, 192),
        "model.layers.2.mlp.experts.down_proj": torch.ones(EXPERTS, 192, 160),
        "mtp.fc.weight": torch.ones(192, 384),
    }
    source = edited(tiny("glm4_moe"), tmp_path / "source", tensors=lambda t: t.update(draft))
    export(source, tmp_path / "out", "--scheme", "w8a8")

    ignore = read_config(tmp_path / "out")["quantization_config"]["ignore"]
    modules = ["mtp.fc", "model.layers.2.eh_proj"]
    modules += [f"model.layers.{layer}.mlp.experts.3.up_proj" for layer in (2, 1)]
    ignored = [is_match(module, torch.nn.Linear(1, 1), ignore) for module in modules]
    assert ignored == [True, True, True, False]


def test_a_quantized_draft_layer_keeps_its_meaning(tiny, tmp_path):
    export(tiny(), tmp_path / "two", "--scheme", "w8a8", "--dense", "fp8-channel")
    source = edited(tmp_path / "two", tmp_path / "source", lambda c: c.update(num_hidden_layers=1))
    cli("convert", source, tmp_path / "packed")
    assert export(tmp_path / "packed", tmp_path / "out", command="convert") == ""
    assert_same_tensors(read_tensors(tmp_path / "out"), read_tensors(source))
    torch.testing.assert_close(*map(library_weights, (tmp_path / "out", source)), rtol=0, atol=0)


def test_scales_that_are_powers_of_two_are_refused(tiny, tmp_path):
    source = edited(
        tiny(),
        tmp_path / "source",
        lambda c: c.update(quantization_config=NATIVE | {"scale_fmt": "ue8m0"}),
        lambda t: quantize_linears(t, lambda _, weight: to_block_fp8(weight, exponents=True)),
    )
    assert_refused(run_cli("convert", source, tmp_path / "out", *FORMAT), "ue8m0")


def test_ernie_without_a_routing_bias_gets_zeros(tiny, tmp_path):
    name = "model.layers.1.mlp.moe_statics.e_score_correction_bias"
    source = edited(tiny("ernie4_5_moe"), tmp_path / "source", tensors=lambda t: t.pop(name))
    export(source, tmp_path / "out", "--scheme", "w8a8")
    assert torch.equal(read_tensors(tmp_path / "out")[name], torch.zeros(1, EXPERTS))
