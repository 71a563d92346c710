"""A source that is quantized already."""

import json
import os
import subprocess
import sys
import warnings

import moeq
import pytest
import torch
from expert_files import HIDDEN, save_packed_layer
from helpers import (
    assert_same_tensors,
    cli,
    distance,
    inspect,
    random_inputs,
    read_tensors,
    run_cli,
)
from safetensors.torch import save_file
from tiny_models import write_text


def save_block_fp8(folder, experts, hidden, size):
    """As DeepSeek publishes it. Gives the weights that its script for casting to bf16 would."""
    folder.mkdir()
    config = {
        "model_type": "deepseek_v3",
        "hidden_size": hidden,
        "moe_intermediate_size": size,
        "n_routed_experts": experts,
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"gate": (size, hidden), "up": (size, hidden), "down": (hidden, size)}
    codes = {name: (100 * torch.randn(shape)).clamp(-448, 448) for name, shape in shapes.items()}
    tensors, cast = {}, {}
    for name, (rows, columns) in shapes.items():
        stored, scales = (
            codes[name].to(torch.float8_e4m3fn),
            torch.rand(rows // 128, columns // 128),
        )
        cast[name] = (stored.float() * scales.kron(torch.ones(128, 128))).bfloat16()
        for expert in range(experts):
            module = f"model.layers.0.mlp.experts.{expert}.{name}_proj"
            tensors[f"{module}.weight"] = stored.clone()
            tensors[f"{module}.weight_scale_inv"] = scales.clone()
    save_file(tensors, folder / "model.safetensors")
    return torch.cat([cast["gate"], cast["up"]]), cast["down"]


def test_it_gives_the_bytes_of_its_cast_to_bf16_and_says_so_once(tmp_path, device):
    gate_up, down = save_block_fp8(tmp_path / "fp8", 2, 384, 256)
    result = run_cli("quantize", tmp_path / "fp8", tmp_path / "packed")
    assert result.code == 0
    assert result.err.count("rounded a second time") == 1
    expected = moeq.quantize_experts(gate_up.expand(2, -1, -1), down.expand(2, -1, -1)).blocks
    assert torch.equal(moeq.load_experts(tmp_path / "packed").blocks, expected)
    with pytest.warns(UserWarning, match="fp8 block128x128.*rounded a second time"):
        online = moeq.load_experts(tmp_path / "fp8", 0, device, "w4afp8")
    assert torch.equal(online.blocks.cpu(), expected)


def test_experts_of_deepseeks_size_take_under_a_gib(tmp_path):
    """As floats, these would be 1.06 GB."""
    save_block_fp8(tmp_path / "fp8", 12, 7168, 2048)
    script = (
        "import sys; from moeq._cli import main; assert main(sys.argv[1:]) == 0\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-c", script, "quantize", tmp_path / "fp8", tmp_path / "packed"]
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "4"})
    assert int(output.split()[-1]) < 2**19  # Half of it, in KiB.


def test_a_rotation_is_undone(tmp_path):
    source = save_packed_layer(tmp_path, 3, "--scheme", "w8a8")
    cli("quantize", source, tmp_path / "plain", "--scheme", "w8a8", "--hadamard", 1)
    inputs = random_inputs(20, HIDDEN, 3, dtype=torch.float32)
    found, exact = (moeq.load_experts(tmp_path / name)(*inputs) for name in ("plain", "float"))
    assert distance(found, exact) < 0.03


def test_experts_that_have_the_scheme_are_not_rounded_again(tmp_path):
    source = save_packed_layer(tmp_path, 3)
    with warnings.catch_warnings(action="error"):
        again = moeq.load_experts(source, quantization="w4afp8")
    assert torch.equal(again.blocks, moeq.load_experts(source).blocks)


def test_dense_and_ignored_modules_stay_and_the_source_serves_to_compare(tiny, tmp_path):
    source, target = tmp_path / "fp8", tmp_path / "packed"
    cli("quantize", tiny(tokenizer=True), source, "--scheme", "fp8-block", "--dense", "fp8-block")
    text = write_text(tmp_path / "text", torch.randint(3, 96, (600,)))
    kept = "model.layers.1.mlp.experts.2"
    cli("quantize", source, target, "--dense", "w4a16", "--ignore", kept, "--calibration", text)

    def unchanged(folder):
        tensors = read_tensors(folder).items()
        return {name: t for name, t in tensors if ".experts." not in name or name.startswith(kept)}

    assert_same_tensors(unchanged(target), unchanged(source))
    assert inspect(target)["layers"][1]["groups"][0]["gate"] == "w4afp8 g128"
    report = json.loads(cli("verify", target, "--against", source, "--json"))
    assert 0.05 < max(expert["error"] for expert in report["experts"]) < 0.3
    assert json.loads(cli("eval", target, "--against", source, "--text", text, "--json"))["kl"] > 0
