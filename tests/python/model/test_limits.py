"""Past each stated limit, a refusal comes within a cap on memory and on processor time."""

import json
import resource
import struct
import subprocess

import moeq
import numpy as np
import pytest
from helpers import COMMAND, read_config
from safetensors.numpy import save_file

EMPTY = '{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def shard(header):
    return struct.pack("<Q", len(header)) + header.encode()


def index(names):
    return json.dumps({"weight_map": names}).encode()


def compressed_tensors(ignore):
    settings = {"quant_method": "compressed-tensors", "config_groups": {}, "ignore": ignore}
    return {"quantization_config": settings}


SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

# The words of the refusal, and what makes the changes to the config and the files.
CASES = {
    "more than 2000000 JSON values": lambda: ({}, {SINGLE: shard("[" + "{}," * 30_000_000)}),
    "nested more than 64 deep": lambda: ({}, {INDEX: b"[" * 90_000_000}),
    "expected at most 100000000": lambda: ({}, {INDEX: b" " * 100_000_001}),
    "found 1000001 tensors": lambda: ({}, {INDEX: index(dict.fromkeys(range(1_000_001), "a"))}),
    "at most 512 characters": lambda: ({}, {SINGLE: shard(f'{{"{"a" * 10**7}":{EMPTY}}}')}),
    "up to 4096 integers": lambda: ({"mlp_only_layers": [7] * 10**6}, {}),
    "131072 experts in all": lambda: (
        {"num_hidden_layers": 4096, "num_experts": 2048, "num_local_experts": 2048},
        {},
    ),
    "an integer from 1 to 2048": lambda: ({"num_experts": 2**40}, {}),
    "more than 1024 patterns": lambda: (
        compressed_tensors([f"re:{i}a{{4000}}" for i in range(50_000)]),
        {},
    ),
    "expected at most 65536": lambda: (compressed_tensors(["re:" + "(" * 10**6]), {}),
    "patterns of more than 1000000 characters": lambda: (
        compressed_tensors([f"re:{i}" + "a|" * 30_000 for i in range(50)]),
        {},
    ),
    "there may be 1000000 in all": lambda: (
        compressed_tensors(["re:(" + "|" * 10**7 + ")$"]),
        {},
    ),
    # Each is harmless, and the model has the size of DeepSeek-V3.
    "1000 patterns that takes more than 100000 matching steps": lambda: (
        compressed_tensors([f"re:.*.*x{i}" for i in range(1000)])
        | {"num_hidden_layers": 61, "num_experts": 256, "num_local_experts": 256},
        {},
    ),
    "backtracks too long": lambda: (compressed_tensors(["re:(.*)*(.*)*!"]), {}),
}


@pytest.mark.parametrize("words", CASES)
def test_a_checkpoint_past_a_limit_is_refused_under_a_cap(tiny, tmp_path, words):
    changes, files = CASES[words]()
    (tmp_path / "config.json").write_text(json.dumps(read_config(tiny()) | changes))
    for name, data in (files or {SINGLE: (tiny() / SINGLE).read_bytes()}).items():
        (tmp_path / name).write_bytes(data)
    result = subprocess.run(
        [*COMMAND, "inspect", tmp_path], preexec_fn=cap, capture_output=True, text=True
    )
    for name in files:
        (tmp_path / name).unlink()
    assert result.returncode == 1
    assert words in result.stderr
    assert str(tmp_path) in result.stderr
    assert len(result.stderr) < 1000


def test_a_model_of_deepseek_v3s_size_may_name_every_module_and_have_many_patterns(tmp_path):
    names = [
        f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj"
        for layer in range(3, 61)
        for expert in range(256)
        for projection in ("gate", "up", "down")
    ]
    patterns = [rf"re:.*{i}\.mlp\.gate$" for i in range(100)]
    config = {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 61,
        "n_routed_experts": 256,
        "hidden_size": 1,
        "moe_intermediate_size": 1,
    }
    config |= compressed_tensors(names[768:] + patterns)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({f"{name}.weight": np.ones((1, 1), np.float16) for name in names}, tmp_path / SINGLE)
    # Only the first layer is not listed, so its names meet every pattern.
    for layer in (3, 60):
        assert moeq.load_experts(tmp_path, layer).num_experts == 256
