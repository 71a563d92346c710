"""Writing other group sizes, MXFP4 and NVFP4."""

from functools import partial

import moeq
import pytest
import torch
import transformers
from expert_files import HIDDEN, save_float_layer, save_packed_layer
from helpers import (
    assert_refused,
    cli,
    edited,
    inspect,
    random_experts,
    random_inputs,
    read_tensors,
    run_cli,
    worst_row,
)
from library_model import library_weights
from moeq import _core
from tiny_models import write_text

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def down_of(folder):
    matrix = _core.Model(folder, None).expert_block(0, 0).matrices[2]
    matrix.dequantize(weights := torch.empty(matrix.rows, matrix.columns))
    return weights


def nearest_fp4(groups, scales):
    nearest = ((groups / scales).abs()[..., None] - FP4).abs().argmin(dim=-1)
    return FP4[nearest] * groups.sign() * scales


def plainly_rounded(scheme, weights):
    """By each format's usual rule."""
    groups = weights.view(len(weights), -1, 32 if scheme == "mxfp4" else 16)
    largest = groups.abs().amax(dim=-1, keepdim=True)
    if scheme == "mxfp4":
        return nearest_fp4(groups, 2 ** (largest.log2().floor() - 2))
    overall = weights.abs().max() / (6 * 448)
    return nearest_fp4(groups, (largest / 6 / overall).to(torch.float8_e4m3fn).float() * overall)


@pytest.mark.parametrize(("scheme", "bits"), [("mxfp4", 4.25), ("nvfp4", 4.5)])
def test_no_group_loses_more_than_by_the_usual_rule(tmp_path, scheme, bits):
    packed = save_packed_layer(tmp_path, 1, "--scheme", scheme, hidden=256, size=128)
    weights = down_of(tmp_path / "float")
    plain = plainly_rounded(scheme, weights)
    usual, own = (
        (t.view_as(plain) - weights.view_as(plain)).norm(dim=-1) for t in (plain, down_of(packed))
    )
    assert (own <= usual * 1.0001).all()
    assert own.norm() < 0.99 * usual.norm()
    report = inspect(packed)
    assert report["format_version"] == 2
    assert report["bytes"]["experts"] * 8 / (3 * 256 * 128) == pytest.approx(bits, rel=0.02)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("factor", [0, 1e-30, 1e30])
def test_fp4_takes_weights_of_any_size(tmp_path, scheme, factor):
    gate_up, down = random_experts(1, 64, 48)
    source = save_float_layer(tmp_path / "float", gate_up, down * factor)
    cli("quantize", source, tmp_path / "packed", "--scheme", scheme)
    found, expected = down_of(tmp_path / "packed").double(), down_of(source).double()
    assert (found - expected).norm() <= 0.15 * expected.norm()


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_fp4_dense_layers_are_fused_and_sharded(tiny, tmp_path, scheme, device):
    cli("quantize", tiny(), packed := tmp_path / "packed", "--scheme", scheme, "--dense", scheme)
    names = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]
    x = torch.randn(5, 192).bfloat16()
    expected = torch.cat(
        [moeq.load_linear(packed, name, backend="reference")(x) for name in names], 1
    )
    assert worst_row(moeq.load_linear(packed, names, device)(x.to(device)), expected) < 0.01
    shards = [
        moeq.load_linear(packed, names, device, shard=(r, 2), split="columns") for r in (0, 1)
    ]
    parts = x.to(device).chunk(2, dim=1)
    assert (
        worst_row(sum(shard(part) for shard, part in zip(shards, parts, strict=True)), expected)
        < 0.01
    )


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_an_fp4_export_means_the_same_to_the_library_and_to_transformers(tiny, tmp_path, scheme):
    export, packed = tmp_path / "export", tmp_path / "packed"
    cli("quantize", tiny(), export, "--scheme", scheme, "--format", "compressed-tensors")
    cli("quantize", tiny(), packed, "--scheme", scheme)
    assert torch.equal(moeq.load_experts(export).blocks, moeq.load_experts(packed).blocks)

    # Both round the weights to bf16.
    inputs = random_inputs(16, HIDDEN, 6, dtype=torch.float32)
    expected = moeq.load_experts(export, backend="reference")(*inputs)
    down = library_weights(export)["model.layers.0.mlp.experts.0.down_proj"]
    torch.testing.assert_close(down, down_of(export), rtol=2**-7, atol=0)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, export, dtype=torch.float32)
    if scheme == "mxfp4":
        assert worst_row(load().model.layers[0].mlp.experts(*inputs), expected) < 0.01
    else:
        with pytest.raises(ValueError, match="would load other experts"):
            load()

    tensors = read_tensors(export)
    for name in [name for name in tensors if name.endswith("gate_proj.weight_global_scale")]:
        assert tensors[name] == tensors[name.replace("gate_proj", "up_proj")]


def test_version_1_does_not_hold_fp4(tmp_path):
    packed = save_packed_layer(tmp_path, 1, "--scheme", "mxfp4")
    old = edited(
        packed, tmp_path / "old", lambda c: c["quantization_config"].update(format_version=1)
    )
    assert_refused(run_cli("inspect", old), "format_version: found 1, expected 2")


@pytest.mark.parametrize("form", ["moeq", "compressed-tensors"])
def test_smaller_groups_lose_less(tmp_path, form):
    source = save_float_layer(tmp_path / "float", *random_experts(1, 256, 256))
    errors = []
    for size in (16, 32, 64, 128, 256):
        flags = ("--scheme", "w4a16", "--group-size", size, "--format", form)
        cli("quantize", source, target := tmp_path / str(size), *flags)
        assert inspect(target)["layers"][0]["groups"][0]["down"] == f"w4a16 g{size}"
        errors.append(float((down_of(target) - down_of(source)).norm()))
    assert errors == sorted({*errors})


def test_calibration_takes_small_groups(tiny, tmp_path):
    source = tiny(tokenizer=True)
    text = write_text(tmp_path / "text", torch.randint(3, 96, (600,)))
    cli("quantize", source, tmp_path / "packed", "--group-size", 32, "--calibration", text)
    cli("verify", tmp_path / "packed", "--against", source, "--threshold", 0.2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--group-size", 48), "found a group size of 48"),
        (("--group-size", 32, "--scheme", "w8a8"), "expected it with int4 weights"),
        (("--scheme", "nvfp4", "--hadamard", 32), "does not produce"),
        (
            ("--dense", "nvfp4", "--scheme", "nvfp4", "--format", "compressed-tensors"),
            "engines join",
        ),
    ],
)
def test_what_cannot_be_written_is_refused(tiny, tmp_path, flags, words):
    assert_refused(run_cli("quantize", tiny(), tmp_path / "packed", *flags), words)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("theirs", "own"), [("W8A8", "w8a8"), ("FP8_DYNAMIC", "fp8-channel"), ("NVFP4A16", "nvfp4")]
)
def test_llm_compressors_names_are_understood(theirs, own):
    weights = random_experts(2, HIDDEN, 64)
    inputs = random_inputs(2, HIDDEN, 2)
    assert torch.equal(*(moeq.quantize_experts(*weights, name)(*inputs) for name in (theirs, own)))


def test_a_name_may_end_in_its_group_size(tiny, tmp_path):
    cli("quantize", tiny(), tmp_path / "packed", "--scheme", "w4a16-asym", "--group-size", 32)
    named = moeq.load_experts(tiny(), quantization="W4A16_ASYM-g32")
    assert torch.equal(named.blocks, moeq.load_experts(tmp_path / "packed").blocks)
    with pytest.raises(moeq.Error, match="found the scheme 'w8a8-g32'"):
        moeq.load_experts(tiny(), quantization="w8a8-g32")
