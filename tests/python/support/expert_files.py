"""Checkpoints of one layer of experts, and placements for them."""

import json
import random
import struct

import torch
from helpers import cli, random_experts
from safetensors.torch import save_file

HIDDEN, SIZE = 192, 96


def save_float_layer(folder, gate_up, down):
    experts, hidden, size = down.shape
    folder.mkdir(parents=True)
    config = {
        "model_type": "qwen3_moe",
        "hidden_size": hidden,
        "moe_intermediate_size": size,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        f"model.layers.0.mlp.experts.{e}.{name}_proj.weight": weight.clone()
        for e in range(experts)
        for name, weight in zip(
            ("gate", "up", "down"), (*gate_up[e].chunk(2), down[e]), strict=True
        )
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_packed_layer(folder, experts, *flags, hidden=HIDDEN, size=SIZE, growth=1):
    """Expert e has a down of the size growth ** e. The float source lies beside the result."""
    gate_up, down = random_experts(experts, hidden, size)
    down *= (growth ** torch.arange(experts))[:, None, None]
    cli("quantize", save_float_layer(folder / "float", gate_up, down), folder / "packed", *flags)
    return folder / "packed"


def flip_a_bit(folder, experts):
    """In place, so that a process which has the file open sees it. A second call undoes it."""
    with (folder / "model.safetensors").open("r+b") as file:
        [length] = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        for name, entry in header.items():
            if any(name.endswith(f".experts.{expert}.packed") for expert in experts):
                position = 8 + length + entry["data_offsets"][0] + 100
                file.seek(position)
                [byte] = file.read(1)
                file.seek(position)
                file.write(bytes([byte ^ 1]))


def random_placement(seed, experts, ranks, slots):
    """With copies, and sometimes with empty slots."""
    generator = random.Random(seed)
    held = [[] for _ in range(ranks)]
    for expert in range(experts):
        generator.choice([own for own in held if len(own) < slots]).append(expert)
    for own in held:
        others = [expert for expert in range(experts) if expert not in own] + [-1] * slots
        own += generator.sample(others, slots - len(own))
        generator.shuffle(own)
    return torch.tensor(held)
