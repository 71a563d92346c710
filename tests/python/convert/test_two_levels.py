"""w4a8-fine, whose scales have two levels."""

import json

import moeq
import oracle
import pytest
import torch
from helpers import (
    assert_refused,
    cli,
    distance,
    random_experts,
    random_inputs,
    read_config,
    run_cli,
    worst_row,
)
from tiny_models import write_text

FINE = "w4a8-fine"


def stored_weights(gate_up, down):
    blocks = moeq.quantize_experts(gate_up, down, FINE).blocks.view(len(down), -1)
    read = [oracle.read_int4_block(block, *down.shape[1:], has_two_levels=True) for block in blocks]
    return [torch.stack(matrices) for matrices in zip(*read, strict=True)]


def as_int8(row, block):
    row = oracle.hadamard(row.float(), block)
    scale = row.abs().max() / 127.5
    return (row / scale).round().clamp(-128, 127) * scale


@pytest.mark.parametrize("tokens", [1, 70])
def test_the_kernels_compute_what_the_documented_bytes_say(device, tokens):
    gate_up, down = random_experts(3, 320, 192)
    inputs = random_inputs(tokens, 320, 3)
    quantize = lambda row, _: as_int8(row, 64)  # noqa: E731
    expected = oracle.layer(*stored_weights(gate_up, down), *inputs, quantize, quantize)
    experts = moeq.quantize_experts(gate_up, down, FINE).to(device)
    assert worst_row(experts(*(t.to(device) for t in inputs)), expected) < 0.02


def test_the_weights_lose_less_than_in_groups_of_128_whatever_their_rows_sizes():
    gate_up, down = random_experts(1, 1024, 128)
    gate_up *= torch.logspace(-20, 20, 256)[:, None]
    gate_up[0, 5] = gate_up[0, 6, 128:256] = 0
    rotated = oracle.hadamard(gate_up[0].double(), 128)
    fine = stored_weights(gate_up, down)[0][0].double()
    block = moeq.quantize_experts(gate_up, down, "w4afp8-rot").blocks
    coarse = oracle.read_int4_block(block, 1024, 128)[0].double()
    assert not fine[5].any()
    assert not fine[6, 128:256].any()
    sizes = rotated.norm(dim=1, keepdim=True).clamp(min=1e-300)
    assert distance(fine / sizes, rotated / sizes) < 0.9 * distance(coarse / sizes, rotated / sizes)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_refused(value):
    gate_up, down = random_experts(1, 128, 128)
    down[0, 3, 9] = value
    with pytest.raises(moeq.Error, match="NaN or Inf in row 3"):
        moeq.quantize_experts(gate_up, down, FINE)


@pytest.mark.parametrize("flags", [[], ["--static"]])
def test_calibration_lowers_the_loss(tiny, tmp_path, flags):
    source = tiny(hidden=256, size=256, tokenizer=True)
    first, second = (write_text(tmp_path / name, torch.randint(96, (2048,))) for name in "ab")
    plain, out = tmp_path / "plain", tmp_path / "out"
    cli("quantize", source, plain, "--scheme", FINE)
    cli("quantize", source, out, "--scheme", FINE, "--calibration", first, *flags)
    assert read_config(out)["quantization_config"]["format_version"] == 2
    report = cli("eval", plain, out, "--against", source, "--text", second, "--json")
    before, after = json.loads(report)
    assert after["kl"] < 0.9 * before["kl"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--format", "compressed-tensors"],
        ["--format", "fastdeploy"],
        ["--rounding", "minmax"],
        ["--group-size", 64],
    ],
)
def test_what_cannot_have_two_levels_is_refused(tiny, tmp_path, flags):
    source = tiny("ernie4_5_moe", hidden=256, size=128)
    assert_refused(run_cli("quantize", source, tmp_path / "out", "--scheme", FINE, *flags), "found")
    assert not (tmp_path / "out").exists()


def test_it_is_not_exported(tiny, tmp_path):
    cli("quantize", tiny(), tmp_path / "fine", "--scheme", FINE)
    command = "convert", tmp_path / "fine", tmp_path / "out", "--format", "compressed-tensors"
    assert_refused(run_cli(*command), "two-level scales")
