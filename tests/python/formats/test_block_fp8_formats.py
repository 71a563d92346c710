"""Native block FP8, and the w4afp8 of TensorRT-LLM, both written here from their descriptions."""

import json

import moeq
import oracle
import pytest
import torch
from formats import NATIVE, quantize_linears, to_block_fp8, to_int4
from helpers import (
    assert_refused,
    assert_same_tensors,
    cli,
    edited,
    inspect,
    random_inputs,
    read_tensors,
    run_cli,
    worst_row,
)
from moeq import _core
from moeq._torch.modules import Linear
from tiny_models import EXPERTS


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


@pytest.mark.parametrize("tokens", [1, 300])
def test_ue8m0_rounds_the_activation_scales_up_to_powers_of_two(tiny, tmp_path, tokens, device):
    meant = {}
    folder = edited(
        tiny("glm4_moe"),
        tmp_path / "fp8",
        lambda config: config.update(quantization_config=NATIVE | {"scale_fmt": "ue8m0"}),
        lambda t: meant.update(quantize_linears(t, lambda _, w: to_block_fp8(w, True))),
    )
    cli("convert", folder, tmp_path / "packed")

    def in_groups(row, _=None):
        return oracle.fake_fp8(row, group=128, power_of_two=True)

    module = "model.layers.0.self_attn.q_proj"
    x = torch.randn(tokens, 192).half()
    expected = in_groups(x.float()) @ meant[f"{module}.weight"].T
    ordinary = oracle.fake_fp8(x.float(), group=128) @ meant[f"{module}.weight"].T
    assert worst_row(ordinary, expected) > 0.02
    for each in (folder, tmp_path / "packed"):
        check_layer(each, meant, 192, in_groups, in_groups, device)
        source = _core.Model(each, None).linear(module)
        linear = Linear(source.layout, torch.device(device), False)._read(source)
        assert worst_row(linear(x.to(device)), expected) < 0.002


@pytest.mark.parametrize(
    "settings", [NATIVE, {"quant_method": "fp8", "activation_scheme": "static"}]
)
def test_bf16_weights_under_a_stale_fp8_config_are_float(tiny, tmp_path, settings):
    stale = edited(tiny(), tmp_path / "stale", lambda c: c.update(quantization_config=settings))
    assert inspect(stale) == inspect(tiny())
    cli("quantize", stale, tmp_path / "found", "--scheme", "w8a8")
    cli("quantize", tiny(), tmp_path / "expected", "--scheme", "w8a8")
    assert_same_tensors(read_tensors(tmp_path / "found"), read_tensors(tmp_path / "expected"))


def test_bf16_weights_beside_their_old_scales_are_ambiguous(tiny, tmp_path):
    scales = {"model.layers.1.mlp.experts.0.up_proj.weight_scale_inv": torch.ones(2, 2)}
    folder = edited(
        tiny(),
        tmp_path / "stale",
        lambda c: c.update(quantization_config=NATIVE),
        lambda t: t.update(scales),
    )
    assert_refused(run_cli("inspect", folder), *scales)


@pytest.mark.parametrize("shape", [(576, 2048), (1, 1)])
def test_a_dense_matrix_is_right_in_its_last_rows_and_columns(tiny, tmp_path, shape, device):
    module = "model.layers.0.self_attn.o_proj"
    codes, scales, meant = to_block_fp8(torch.randn(shape) * torch.rand(shape[0], 1))
    folder = edited(
        tiny(),
        tmp_path / "fp8",
        lambda config: config.update(quantization_config=NATIVE),
        lambda t: t.update({f"{module}.weight": codes, f"{module}.weight_scale_inv": scales}),
    )
    for format in ("moeq", "compressed-tensors"):
        cli("convert", folder, tmp_path / format, "--format", format)
    for name in ("fp8", "moeq", "compressed-tensors"):
        source = _core.Model(tmp_path / name, None).linear(module)
        linear = Linear(source.layout, torch.device(device), False)._read(source)
        # Each token picks one column.
        found = linear(torch.eye(shape[1], device=device)[-130:]).cpu()
        torch.testing.assert_close(found, meant.T[-130:], rtol=1e-6, atol=0)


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
    "change",
    [
        {"activation_scheme": "static"},
        {"weight_block_size": None},
        {"fmt": "e5m2"},
        {"scale_fmt": "ue4m3"},
    ],
)
def test_other_fp8_flavours_are_refused(in_format, tmp_path, change):
    folder = edited(
        in_format("native-fp8"), tmp_path / "fp8", lambda c: c["quantization_config"].update(change)
    )
    assert_refused(run_cli("inspect", folder), *change)
