"""A bf16 checkpoint with random experts, for the benchmarks that read one."""

import json
from pathlib import Path

import torch
from moeq._bench.workloads import Workload
from safetensors.torch import save_file


def write_float_checkpoint(folder: Path, workload: Workload, layers: int) -> Path:
    """The experts alone, with a shard for each layer."""
    folder.mkdir()
    gate_up, down = workload.distinct_weights(torch.device("cpu"))
    shard_of: dict[str, str] = {}
    for layer in range(layers):
        tensors = {}
        for expert in range(workload.experts):
            matrices = (*gate_up[expert % len(down)].chunk(2), down[expert % len(down)])
            for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
                module = f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj"
                tensors[f"{module}.weight"] = matrix.clone()
        save_file(tensors, folder / f"model-{layer}.safetensors")
        shard_of |= dict.fromkeys(tensors, f"model-{layer}.safetensors")
    config = {
        "model_type": "qwen3_moe",
        "hidden_size": workload.hidden,
        "moe_intermediate_size": workload.size,
        "num_experts": workload.experts,
        "num_experts_per_tok": workload.top_k,
        "num_hidden_layers": layers,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder
