"""Writes tests/data/released/vN, once, for the packed format's current version N."""

import json
import shutil
import tempfile
from pathlib import Path

import moeq
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from helpers import SCHEMES, cli, edited, inspect, random_inputs
from released import EXPERTS, HIDDEN, RELEASED, TOKENS, digest_of_weights
from safetensors.torch import save_file
from tiny_models import save_tiny_model

MODEL = {"hidden": HIDDEN, "size": 64, "num_experts": EXPERTS, "num_hidden_layers": 1}
MODULES = "model.layers.0.mlp.experts"


def reordered_int4(weight):
    """In groups of 32, with zero points and fp16 scales."""
    order = torch.randperm(weight.shape[1])
    groups = weight.float()[:, order].unflatten(1, (-1, 32))
    scale = ((groups.amax(dim=2) - groups.amin(dim=2)) / 15).half()
    zero = (-8 - groups.amin(dim=2) / scale).round().clamp(-8, 7)
    codes = (groups / scale[..., None] + zero[..., None]).round().clamp(-8, 7).flatten(1)
    return {
        "weight_packed": pack_to_int32(codes[:, order.argsort()].to(torch.int8), 4),
        "weight_scale": scale,
        "weight_zero_point": pack_to_int32(zero.to(torch.int8), 4, packed_dim=0).contiguous(),
        "weight_g_idx": (order.argsort() // 32).int(),
        "weight_shape": torch.tensor(weight.shape),
    }


def static_int8(weight):
    """With one scale for the whole matrix."""
    scale = weight.float().abs().max().view(1) / 127
    codes = (weight / scale).round().to(torch.int8)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor([4 / 127])}


def with_what_moeq_only_reads(source, target):
    """Expert 0's gate and up differ, so they are not fused. Its down and expert 1 are float."""
    int4 = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
    int8 = {"num_bits": 8, "type": "int", "strategy": "tensor", "dynamic": False}
    groups = {
        "gate_proj": {
            "format": "pack-quantized",
            "weights": int4 | {"type": "int", "actorder": "group"},
        },
        "up_proj": {"format": "int-quantized", "weights": int8, "input_activations": int8},
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {n: g | {"targets": [f"{MODULES}.0.{n}"]} for n, g in groups.items()},
    }

    def quantize(tensors):
        for name, method in (("gate_proj", reordered_int4), ("up_proj", static_int8)):
            parts = method(tensors.pop(f"{MODULES}.0.{name}.weight"))
            tensors |= {f"{MODULES}.0.{name}.{key}": part for key, part in parts.items()}

    return edited(source, target, lambda c: c.update(quantization_config=settings), quantize)


def main(scratch):
    torch.manual_seed(0)
    source = scratch / "version" / "source"
    save_tiny_model(source, "qwen3_moe", head_dim=8, vocab_size=16, **MODEL)
    folder = source.parent
    for scheme in SCHEMES:
        cli("quantize", source, folder / scheme, "--scheme", scheme, "--dense", scheme)
    cli("quantize", source, folder / "w4afp8-fastdeploy-rounding", "--rounding", "fastdeploy")
    cli("convert", with_what_moeq_only_reads(source, scratch / "mixed"), folder / "mixed")

    inputs = random_inputs(16, HIDDEN, EXPERTS)
    tensors, digests = dict(zip(("x", "ids", "weights"), inputs, strict=True)), {}
    for path in sorted({*folder.iterdir()} - {source}):
        tensors[f"{path.name}.y"] = moeq.load_experts(path, 0, backend="reference")(*inputs)
        with torch.no_grad():
            tensors[f"{path.name}.logits"] = moeq.load_model(path, backend="reference")(TOKENS)[0]
        digests[path.name] = digest_of_weights(path)
    save_file(tensors, folder / "outputs.safetensors")
    (folder / "weights.json").write_text(json.dumps(digests, indent=2) + "\n")
    # This fails if the version is there: what a release wrote is never written anew.
    version = inspect(folder / "w4afp8")["format_version"]
    shutil.copytree(folder, RELEASED / f"v{version}", ignore=shutil.ignore_patterns("generation*"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
