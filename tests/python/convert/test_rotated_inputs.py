"""The schemes that end in -rot, and so rotate the input of gate and up too."""

import json

import moeq
import oracle
import pytest
import torch
from helpers import assert_refused, cli, read_tensors, row_distances, run_cli
from moeq import _core
from moeq._calibration.float_expert import dequantize
from tiny_models import EXPERTS, write_text

SIZES = {"hidden": 256, "size": 256}


def routed_inputs(tokens):
    weights, ids = torch.rand(tokens, EXPERTS).topk(2)
    x = torch.randn(tokens, 256)
    x[:, 7] = 60
    return x.bfloat16(), ids, weights


def test_the_weights_are_those_of_sylvesters_matrix(tiny):
    source, quantization = tiny(**SIZES), _core.Quantization()
    quantization.scheme = "W8A8_ROT"
    matrices = _core.Model(source, quantization).expert_block(0, 1).matrices
    for matrix, name in zip(matrices, ("gate", "up", "down"), strict=True):
        plain = read_tensors(source)[f"model.layers.0.mlp.experts.1.{name}_proj.weight"]
        found = dequantize(matrix, torch.device("cpu"))
        assert row_distances(found, oracle.hadamard(plain.float(), 128)).max() < 0.015


@pytest.mark.parametrize("tokens", [2, 200])
def test_an_outlier_no_longer_drowns_the_other_inputs(tiny, device, tokens):
    source, inputs = tiny(**SIZES), routed_inputs(tokens)
    expected = moeq.load_experts(source, backend="reference")(*inputs)

    def loss(scheme):
        experts = moeq.load_experts(source, 0, device, scheme)
        assert torch.equal(experts.blocks.cpu(), moeq.load_experts(source, 0, "cpu", scheme).blocks)
        return row_distances(experts(*(t.to(device) for t in inputs)), expected).mean()

    assert loss("w8a8-rot") < 0.75 * loss("w8a8")


@pytest.mark.parametrize("scheme", ["w4a16-g32-rot", "w4a8-rot", "w4a8-fine"])
def test_shards_sum_to_the_whole_and_verify_undoes_the_rotation(tiny, tmp_path, device, scheme):
    source, inputs = tiny(**SIZES), routed_inputs(20)
    cli("quantize", source, tmp_path / "out", "--scheme", scheme, "--dense", scheme)
    cli("verify", tmp_path / "out", "--against", source, "--threshold", 0.15)
    expected = moeq.load_experts(tmp_path / "out", backend="reference")(*inputs)
    shards = [moeq.load_experts(tmp_path / "out", 0, device, shard=(rank, 2)) for rank in (0, 1)]
    found = sum(shard(*(t.to(device) for t in inputs)) for shard in shards)
    assert row_distances(found, expected).max() < 0.04


@pytest.mark.parametrize("flags", [[], ["--static"]])
def test_calibration_lowers_the_loss(tiny, tmp_path, flags):
    source = tiny(**SIZES, tokenizer=True)
    first, second = (write_text(tmp_path / name, torch.randint(96, (2048,))) for name in "ab")
    plain, out = tmp_path / "plain", tmp_path / "out"
    cli("quantize", source, plain, "--scheme", "w4afp8-rot")
    cli("quantize", source, out, "--scheme", "w4afp8-rot", "--calibration", first, *flags)
    before, after = json.loads(
        cli("eval", plain, out, "--against", source, "--text", second, "--json")
    )
    assert after["kl"] < 0.9 * before["kl"]


@pytest.mark.parametrize("file_format", ["compressed-tensors", "fastdeploy"])
def test_an_export_that_would_lose_the_rotation_is_refused(tiny, tmp_path, file_format):
    source, flags = tiny("ernie4_5_moe", **SIZES), ("--format", file_format)
    cli(
        "quantize",
        source,
        tmp_path / "packed",
        "--scheme",
        "w4afp8-rot",
        "--rounding",
        "fastdeploy",
    )
    assert_refused(run_cli("convert", tmp_path / "packed", tmp_path / "out", *flags), "hadamard")
    result = run_cli("quantize", source, tmp_path / "out", "--scheme", "w4afp8-rot", *flags)
    assert_refused(result, "hadamard")
