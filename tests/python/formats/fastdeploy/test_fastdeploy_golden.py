"""FastDeploy's layouts and rounding, against what its own routines made."""

import json

import moeq
import oracle
import pytest
import torch
from helpers import (
    DATA,
    assert_refused,
    assert_same_tensors,
    cli,
    random_inputs,
    read_tensors,
    run_cli,
    worst_row,
)
from safetensors.torch import load_file, save_file

EXPERT = "ernie.layers.1.mlp.experts.0"


@pytest.fixture
def golden():
    return lambda name: load_file(DATA / "fastdeploy" / f"{name}.safetensors")


def settings(dynamic=True, permuted=True, block=128):
    return {
        "quantization": "mix_quant",
        "moe_quant_type": "w4afp8",
        "is_moe_quantized": True,
        "moe_dynamic_quant": dynamic,
        "is_permuted": permuted,
        "hadamard_block_size": block,
    }


def checkpoint(folder, tensors, quantization=None, hidden=256, size=384, experts=2):
    config = {
        "model_type": "ernie4_5_moe",
        "dtype": "bfloat16",
        "num_hidden_layers": 2,
        "hidden_size": hidden,
        "moe_intermediate_size": size,
        "moe_num_experts": experts,
        "quantization_config": quantization,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def converted(source, format):
    target = source.with_name(f"{source.name}-{format}")
    cli("convert", source, target, "--format", format)
    return target


def one_expert(folder, codes, scales, activation=None, permuted=False):
    """An expert with the given down_proj, and some up_gate_proj."""
    size, hidden = 2 * codes.shape[0], codes.shape[1]
    tensors = {
        f"{EXPERT}.down_proj.quant_weight": codes,
        f"{EXPERT}.down_proj.weight_scale": scales,
        f"{EXPERT}.up_gate_proj.quant_weight": torch.full(
            (hidden // 2, 2 * size), 0x11, dtype=torch.int8
        ),
        f"{EXPERT}.up_gate_proj.weight_scale": torch.ones(2 * size, 1),
    }
    if permuted:
        tensors[f"{EXPERT}.up_gate_proj.weight_scale"] = torch.ones(size // 64, hidden // 128, 128)
    if activation is not None:
        tensors[f"{EXPERT}.down_proj.activation_scale"] = activation
        tensors[f"{EXPERT}.up_gate_proj.activation_scale"] = torch.ones(1)
        tensors[f"{EXPERT}.up_gate_proj.weight_scale"] = torch.ones(2 * size)
    return checkpoint(folder, tensors, settings(activation is None, permuted), hidden, size, 1)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_permuting_matches_bit_for_bit_and_comes_back(golden, tmp_path, kind):
    unpermuted = golden(f"layer_{kind}_unpermuted")
    source = checkpoint(tmp_path / "u", unpermuted, settings(kind == "dynamic", permuted=False))
    permuted = converted(source, "fastdeploy")
    assert_same_tensors(read_tensors(permuted), golden(f"layer_{kind}_permuted"))

    # A permuted scale is a rounded quotient, and a packed one too.
    for back in (permuted, converted(source, "moeq")):
        tensors = read_tensors(converted(back, "fastdeploy-unpermuted"))
        torch.testing.assert_close(tensors, unpermuted, rtol=3e-7, atol=0)


def test_quantizing_the_golden_layer(golden, tmp_path):
    source = checkpoint(tmp_path / "bf16", golden("layer_bf16"))
    cli(
        "quantize",
        source,
        tmp_path / "out",
        "--format",
        "fastdeploy",
        "--config",
        json.dumps(settings(permuted=False)),
    )
    found = read_tensors(tmp_path / "out")
    for name, expected in golden("layer_dynamic_unpermuted").items():
        if "up_gate_proj" in name:
            assert torch.equal(found[name], expected)
        elif name.endswith("weight_scale"):
            torch.testing.assert_close(found[name], expected, rtol=0, atol=1e-5 * expected.max())
        else:
            steps = (codes_of(found[name]) - codes_of(expected)).abs()
            assert steps.max() <= 1
            assert steps.float().mean() <= 1e-4


def codes_of(unpermuted):
    """[N, K]"""
    return torch.stack([(unpermuted << 4) >> 4, unpermuted >> 4], dim=1).flatten(0, 1).T


def test_the_quantizers_edge_cases_and_the_rotation(golden, tmp_path):
    data = golden("quantize")
    pad = torch.nn.functional.pad
    tensors = {
        f"{EXPERT}.up_gate_proj.weight": pad(data["quantize.W"], (0, 2 * 768 - 32)),
        f"{EXPERT}.down_proj.weight": pad(data["rotate.W"], (0, 256 - 8)),
    }
    source = checkpoint(tmp_path / "bf16", tensors, size=768, experts=1)
    flags = ["--format", "fastdeploy-unpermuted", "--rounding", "fastdeploy"]
    cli("quantize", source, tmp_path / "out", *flags)
    found = read_tensors(tmp_path / "out")
    assert torch.equal(
        codes_of(found[f"{EXPERT}.up_gate_proj.quant_weight"])[:32], data["quantize.q"]
    )
    assert torch.equal(found[f"{EXPERT}.up_gate_proj.weight_scale"][:32], data["quantize.m"])

    rotated = data["rotate.out"].T.unflatten(1, (-1, 128))
    maxima = rotated.abs().amax(dim=2)
    scales = found[f"{EXPERT}.down_proj.weight_scale"][:8] * 256**0.5
    torch.testing.assert_close(scales, maxima, rtol=0, atol=1e-5 * maxima.max())
    expected = (rotated / maxima[..., None] * 7).round().flatten(1)
    assert (codes_of(found[f"{EXPERT}.down_proj.quant_weight"])[:8] != expected).sum() <= 1


def test_the_code_permutation(golden, tmp_path):
    data = golden("weight_permute")
    assert torch.equal(codes_of(data["wide.unpermuted"]), data["wide.q"])
    source = one_expert(tmp_path / "u", data["wide.unpermuted"], torch.ones(128, 2))
    found = read_tensors(converted(source, "fastdeploy"))[f"{EXPERT}.down_proj.quant_weight"]
    assert torch.equal(found, data["wide.permuted"])


@pytest.mark.parametrize(
    "case", ["dynamic_g128", "dynamic_coarse", "dynamic_channel", "static_channel"]
)
def test_the_scale_layouts(golden, tmp_path, case):
    data = golden("scale_permute")
    codes = torch.full((256, 256), 0x11, dtype=torch.int8)
    source = one_expert(tmp_path / "u", codes, data[f"{case}.A"], data.get(f"{case}.a"))
    found = read_tensors(converted(source, "fastdeploy"))
    assert torch.equal(found[f"{EXPERT}.down_proj.weight_scale"], data[f"{case}.T"])
    if f"{case}.r" in data:
        assert torch.equal(found[f"{EXPERT}.down_proj.activation_scale"], data[f"{case}.r"])


def test_static_groups_are_read_permuted_but_not_written_so(golden, tmp_path):
    data = {
        name.partition(".")[2]: t
        for name, t in golden("scale_permute").items()
        if "static_g128" in name
    }
    codes = torch.full((256, 256), 0x11, dtype=torch.int8)
    source = one_expert(tmp_path / "p", codes, data["T"], data["r"], permuted=True)
    unpermuted = converted(source, "fastdeploy-unpermuted")
    found = read_tensors(unpermuted)
    torch.testing.assert_close(
        found[f"{EXPERT}.down_proj.weight_scale"], data["A"], rtol=3e-7, atol=0
    )
    assert_refused(
        run_cli("convert", unpermuted, tmp_path / "out", "--format", "fastdeploy"),
        "one scale per row",
    )


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("layout", ["unpermuted", "permuted"])
def test_the_layer_computes_fastdeploys_formulas(golden, tmp_path, kind, layout, device):
    stored = golden(f"layer_{kind}_unpermuted")

    def tensors(projection, suffix):
        return [
            stored.get(f"ernie.layers.1.mlp.experts.{e}.{projection}.{suffix}") for e in range(2)
        ]

    def weights(projection):
        pairs = zip(
            tensors(projection, "quant_weight"), tensors(projection, "weight_scale"), strict=True
        )
        return [
            (
                codes_of(q).unflatten(1, (a.numel() // len(a), -1)) * a.view(len(a), -1, 1) / 7
            ).flatten(1)
            for q, a in pairs
        ]

    def quantizer(projection, transform):
        maxima = tensors(projection, "activation_scale")
        return lambda row, e: oracle.fake_fp8(transform(row), scale=maxima[e] and maxima[e] / 448)

    inputs = random_inputs(8, 256, 2)
    expected = oracle.layer(
        weights("up_gate_proj"),
        weights("down_proj"),
        *inputs,
        quantizer("up_gate_proj", lambda row: row),
        quantizer("down_proj", lambda row: oracle.hadamard(row, 128) * 128**0.5),
    )
    folder = checkpoint(
        tmp_path / "c",
        golden(f"layer_{kind}_{layout}"),
        settings(kind == "dynamic", layout == "permuted"),
    )
    experts = moeq.load_experts(
        folder, 1, device, backend="reference" if device == "cpu" else "auto"
    )
    # The result is rounded to bf16.
    assert worst_row(experts(*(t.to(device) for t in inputs)), expected) < (
        0.004 if device == "cpu" else 0.04
    )


def test_the_bias_7_code_is_refused(golden, tmp_path):
    codes = golden("weight_permute")["wide.permuted_bias7"]
    folder = one_expert(tmp_path / "p", codes, torch.ones(1, 2, 128), permuted=True)
    with pytest.raises(moeq.Error, match=r"experts\.0\.down_proj\.quant_weight: .*bias-7"):
        moeq.load_experts(folder, 1)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("dynamic_permuted", settings(permuted=False), "is_permuted is false"),
        ("dynamic_unpermuted", settings(permuted=True), "is_permuted is true"),
        ("static_permuted", settings(False, permuted=False), "is_permuted is false"),
        ("static_unpermuted", settings(False, permuted=True), "is_permuted is true"),
        ("static_permuted", settings(True), "an activation_scale, though moe_dynamic_quant"),
        ("dynamic_permuted", settings(False), "no activation_scale, though moe_dynamic_quant"),
        ("dynamic_permuted", settings(block=512), "Hadamard block of 512"),
        ("dynamic_permuted", None, "no quantization_config"),
        ("bf16", settings(False), "float experts.*static"),
    ],
)
def test_flags_that_conflict_with_the_tensors_are_named(golden, tmp_path, name, flags, message):
    with pytest.raises(moeq.Error, match=message):
        moeq.load_experts(checkpoint(tmp_path / "c", golden(f"layer_{name}"), flags), 1)


def test_settings_may_come_from_the_caller_but_not_contradict_the_file(golden, tmp_path):
    tensors = golden("layer_dynamic_permuted")
    bare, declared = (
        checkpoint(tmp_path / "a", tensors),
        checkpoint(tmp_path / "b", tensors, settings()),
    )
    expected = moeq.load_experts(declared, 1).blocks
    assert torch.equal(moeq.load_experts(bare, 1, quantization=settings()).blocks, expected)
    with pytest.raises(
        moeq.Error, match="hadamard_block_size: found 64 in the request, expected 128"
    ):
        moeq.load_experts(declared, 1, quantization=settings(block=64))
