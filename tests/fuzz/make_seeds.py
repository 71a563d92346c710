"""Writes the first inputs of each fuzz target.

python tests/fuzz/make_seeds.py FOLDER [MORE_CHECKPOINTS...]
"""

import json
import re
import struct
import sys
import tempfile
from pathlib import Path

from moeq import _cli, _core

DTYPES = ["BF16", "F16", "F32", "F8_E4M3", "I8", "U8", "I32", "I64"]


def describe(checkpoint):
    tensors = {}
    for shard in checkpoint.glob("*.safetensors"):
        data = shard.read_bytes()
        start = 8 + struct.unpack_from("<Q", data)[0]
        for name, entry in json.loads(data[8:start]).items():
            if name == "__metadata__":
                continue
            first, end = (start + offset for offset in entry["data_offsets"])
            pattern = data[first:end] if name.endswith(("_shape", "_g_idx")) else b"<"
            dtype = DTYPES.index(entry["dtype"])
            tensors[name] = {"dtype": dtype, "shape": entry["shape"], "bytes": [*pattern]}
    config = json.loads((checkpoint / "config.json").read_text())
    return {"config": config, "tensors": tensors}


def shrink(description):
    """A few experts and one linear layer, which run many times as often as the whole model."""
    config, tensors = description["config"], description["tensors"]
    if any(".experts.1." in name for name in tensors):
        counts = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
        config = config | {key: 2 for key in counts if key in config}
    wanted = re.compile(r"\.experts\.([01]\.|\D)|put_linear|layers\.1\.self_attn\.o_proj")
    return {"config": config, "tensors": {n: t for n, t in tensors.items() if wanted.search(n)}}


def write_float_checkpoint(folder):
    config = {"model_type": "ernie4_5_moe", "num_hidden_layers": 1, "moe_num_experts": 2}
    config |= {"hidden_size": 256, "moe_intermediate_size": 256, "moe_layer_start_index": 0}
    size, header = 2 * 256 * 256, {}
    for i, name in enumerate(["gate", "up", "down"] * 2):
        entry = {"dtype": "BF16", "shape": [256, 256], "data_offsets": [i * size, (i + 1) * size]}
        header[f"model.layers.0.mlp.experts.{i // 3}.{name}_proj.weight"] = entry
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(
        struct.pack("<Q", len(text)) + text + b"<" * 6 * size
    )
    return folder


def seeds(scratch, checkpoints):
    header = {
        "a": {"dtype": "BF16", "shape": [4, 6], "data_offsets": [0, 48]},
        "b": {"dtype": "U8", "shape": [16], "data_offsets": [48, 64]},
        "c": {"dtype": "F4", "shape": [0, 3], "data_offsets": [64, 64]},
        "__metadata__": {"crc32c:c": "00000000"},
    }
    yield "safetensors", header
    source = write_float_checkpoint(scratch / "float")
    for name in ("moeq", "compressed-tensors", "fastdeploy", "fastdeploy-unpermuted"):
        assert not _cli.main(["quantize", str(source), str(scratch / name), "--format", name])
    yield "config", describe(checkpoints[0])
    for checkpoint in [*scratch.iterdir(), *checkpoints]:
        yield "config", shrink(describe(checkpoint))
        model = _core.Model(checkpoint, None)
        layout = json.loads(model.experts(model.sparse_layers[-1]).layout)
        yield "block", {"layout": layout, "bytes": "<!>?", "order": 1}


def main(target, *more):
    checkpoints = [
        *sorted((Path(__file__).parents[1] / "data" / "llm-compressor").iterdir()),
        *more,
    ]
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, seed) in enumerate(seeds(Path(scratch), checkpoints)):
            (target / name).mkdir(parents=True, exist_ok=True)
            (target / name / f"seed-{number}").write_text(json.dumps(seed))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
