"""Writes tests/data/released/vN, once, with what the packed format's newest version N adds."""

import json
import shutil
import tempfile
from pathlib import Path

import moeq
import torch
from all_families import random_model
from helpers import cli, edited, inspect, random_inputs
from released import EXPERTS, HIDDEN, RELEASED, TOKENS, digest_of_weights, load_kept_experts
from safetensors.torch import save_file

SIZES = {"hidden_size": HIDDEN, "vocab_size": 16, "num_hidden_layers": 1, "head_dim": 8}
SMALL = {"num_local_experts": EXPERTS, "intermediate_size": 64}
# Each family's settings, and the options of its checkpoints.
FAMILIES = {
    "qwen3_moe": (
        {"num_experts": EXPERTS, "moe_intermediate_size": 64},
        {
            **{s: ["--scheme", s, "--dense", s] for s in ("mxfp4", "nvfp4", "w4a8-fine")},
            "two-widths": ["--scheme", "w4a8-fine", "--scheme", r"re:.*experts\.1\..*=w8a8"],
        },
    ),
    "gpt_oss": (SMALL, {"mxfp4": ["--scheme", "mxfp4"], "w4afp8": []}),
    "llama4_text": (SMALL, {"w4afp8": []}),
    "nemotron_h": (
        {"n_routed_experts": EXPERTS, "moe_intermediate_size": 64}
        | {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2},
        {"w4afp8": []},
    ),
}


def awq_nibbles(codes):
    """From [outputs, inputs] to [inputs, outputs / 8], with the even outputs of eight first."""
    eights = codes.T.int().unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
    return (eights << torch.arange(0, 32, 4, dtype=torch.int32)).sum(dim=2, dtype=torch.int32)


def as_awq(source, target):
    """Its fp16 scales are what moeq only reads."""

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            groups = tensors.pop(name).float().unflatten(1, (-1, 32))
            scale = ((groups.amax(dim=2) - groups.amin(dim=2)) / 15).half()
            zero = (-groups.amin(dim=2) / scale).round().clamp(0, 15)
            codes = (groups / scale[..., None] + zero[..., None]).round().clamp(0, 15).flatten(1)
            parts = {"qweight": awq_nibbles(codes), "qzeros": awq_nibbles(zero), "scales": scale.T}
            tensors |= {name.removesuffix("weight") + k: v.contiguous() for k, v in parts.items()}

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
    settings |= {"version": "gemm", "modules_to_not_convert": ["self_attn", "mlp.gate"]}
    return edited(source, target, lambda c: c.update(quantization_config=settings), quantize)


def record_outputs(folder):
    """Returns the versions of the folder's checkpoints."""
    inputs = random_inputs(16, HIDDEN, EXPERTS)
    tensors, digests = dict(zip(("x", "ids", "weights"), inputs, strict=True)), {}
    for path in sorted({*folder.iterdir()} - {folder / "source"}):
        tensors[f"{path.name}.y"] = load_kept_experts(path, backend="reference")(*inputs)
        with torch.no_grad():
            tensors[f"{path.name}.logits"] = moeq.load_model(path, backend="reference")(TOKENS)[0]
        digests[path.name] = digest_of_weights(path)
    save_file(tensors, folder / "outputs.safetensors")
    (folder / "weights.json").write_text(json.dumps(digests, indent=2) + "\n")
    return {inspect(folder / name)["format_version"] for name in digests}


def main(scratch):
    torch.manual_seed(0)
    versions = set()
    for family, (settings, checkpoints) in FAMILIES.items():
        folder = scratch / "version" / family
        random_model(family, **SIZES | settings).bfloat16().save_pretrained(folder / "source")
        for name, options in checkpoints.items():
            cli("quantize", folder / "source", folder / name, *options)
        if family == "qwen3_moe":
            cli("convert", as_awq(folder / "source", scratch / "awq"), folder / "awq")
        versions |= record_outputs(folder)
    (version,) = versions
    # This fails if the version is there: what a release wrote is never written anew.
    left_out = shutil.ignore_patterns("generation*", "README.md")
    shutil.copytree(scratch / "version", RELEASED / f"v{version}", ignore=left_out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
