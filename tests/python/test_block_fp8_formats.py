"""Native block FP8, and the w4afp8 of TensorRT-LLM, both written here from their descriptions."""

import json

import moeq
import oracle
import pytest
import torch
from helpers import assert_refused, cli, edited, inspect, random_inputs, run_cli, worst_row
from tiny_models import EXPERTS

NATIVE = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def to_block_fp8(weight, exponents=False):
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % 128, 0, -rows % 128))
    scale = padded.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).abs().amax(dim=(1, 3)) / 448
    if exponents:
        scale = scale.log2().ceil().exp2()
    full = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    codes = (weight / full).to(torch.float8_e4m3fn)
    return codes, scale.to(torch.float8_e8m0fnu) if exponents else scale, codes.float() * full


def to_int4(weight):
    groups = weight.float().unflatten(1, (-1, 128))
    scale = groups.abs().amax(dim=2) / 7.6
    codes = (groups / scale[..., None]).round().clamp(-8, 7)
    pairs = codes.flatten(1).to(torch.int8)
    return (
        (pairs[:, ::2] & 15) | (pairs[:, 1::2] << 4),
        scale,
        (codes * scale[..., None]).flatten(1),
    )


def quantize_linears(tensors, quantize):
    """Returns the weights that the new tensors stand for."""
    meant = {}
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name], tensors[f"{name}_scale_inv"], meant[name] = quantize(name, tensors[name])
    return meant


def check_layer(folder, meant, hidden, first, second, device):
    gate, up, down = (
        torch.stack(
            [meant[f"model.layers.1.mlp.experts.{e}.{name}_proj.weight"] for e in range(EXPERTS)]
        )
        for name in ("gate", "up", "down")
    )
    x, ids, weights = random_inputs(12, hidden, EXPERTS)
    expected = oracle.layer(torch.cat([gate, up], dim=1), down, x, ids, weights, first, second)
    if device == "cpu":
        y = moeq.load_experts(folder, 1, backend="reference")(x.float(), ids, weights)
    else:
        y = moeq.load_experts(folder, 1, device)(x.cuda(), ids.cuda(), weights.cuda())
    assert worst_row(y, expected) < (1e-5 if device == "cpu" else 0.04)


def check_whole_model(folder, tmp_path, device):
    tokens = torch.arange(8, device=device).view(1, 8)
    logits = moeq.load_model(folder, device)(tokens).logits
    for format in ("moeq", "compressed-tensors"):
        cli("convert", folder, tmp_path / format, "--format", format)
        assert torch.equal(moeq.load_model(tmp_path / format, device)(tokens).logits, logits)


@pytest.mark.parametrize("exponents", [False, True])
def test_native_block_fp8_with_short_blocks(tiny, tmp_path, exponents, device):
    meant = {}
    folder = edited(
        tiny("deepseek_v3"),
        tmp_path / "fp8",
        lambda config: config.update(quantization_config=NATIVE),
        lambda t: meant.update(quantize_linears(t, lambda _, w: to_block_fp8(w, exponents))),
    )

    def in_groups(row, _):
        return oracle.fake_fp8(row, group=128)

    check_layer(folder, meant, 192, in_groups, in_groups, device)
    check_whole_model(folder, tmp_path, device)


def test_tensorrt_w4afp8_with_each_experts_static_scales(tiny, tmp_path, device):
    meant = {}
    input_scales = (torch.rand(2, EXPERTS) + 1) * torch.tensor([[2.0], [4.0]]) / 448

    def quantize(tensors):
        meant.update(
            quantize_linears(
                tensors, lambda n, w: (to_int4 if ".experts." in n else to_block_fp8)(w)
            )
        )
        for expert in range(EXPERTS):
            for name, row in (("w1", 0), ("w3", 0), ("w2", 1)):
                key = f"model.layers.1.mlp.experts.{expert}.{name}.input_scale"
                tensors[key] = input_scales[row, expert].clone()

    folder = edited(
        tiny("deepseek_v3", hidden=256, size=128), tmp_path / "w4afp8", tensors=quantize
    )
    settings = folder / "hf_quant_config.json"
    settings.write_text(json.dumps({"quantization": {"quant_algo": "MIXED_PRECISION"}}))
    assert inspect(folder)["layers"][0]["groups"][0]["down"] == "w4afp8 g128 static"
    check_layer(
        folder,
        meant,
        256,
        lambda row, expert: oracle.fake_fp8(row, scale=input_scales[0, expert]),
        lambda row, expert: oracle.fake_fp8(row, scale=input_scales[1, expert]),
        device,
    )
    check_whole_model(folder, tmp_path, device)

    settings.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_refused(run_cli("inspect", folder), "hf_quant_config.json", "NVFP4")


@pytest.mark.parametrize(
    "change", [{"activation_scheme": "static"}, {"weight_block_size": None}, {"fmt": "e5m2"}]
)
def test_other_fp8_flavours_are_refused(tiny, tmp_path, change):
    folder = edited(
        tiny(), tmp_path / "fp8", lambda c: c.update(quantization_config=NATIVE | change)
    )
    assert_refused(run_cli("inspect", folder), *change)
