"""A bad checkpoint gets one line that names the cause, and leaves nothing behind."""

import json
import struct

import moeq
import pytest
import torch
from helpers import assert_refused, assert_same_tensors, cli, edited, read_tensors, run_cli

UP = "model.layers.1.mlp.experts.4.up_proj.weight"


@pytest.fixture
def refuses(tmp_path):
    def check(source, *words, flags=()):
        before = set(tmp_path.iterdir())
        assert_refused(run_cli("quantize", source, tmp_path / "out", *flags), *words)
        assert set(tmp_path.iterdir()) == before

    return check


@pytest.fixture
def copy(tiny, tmp_path):
    return edited(tiny(), tmp_path / "source")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "llama"}, ["config.json", "llama", "src/model/family.cpp"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "gelu", "silu"]),
        ({"swiglu_limit": 7.0}, ["swiglu_limit"]),
        ({"hidden_size": None}, ["hidden_size", "no value"]),
        ({"hidden_size": "192"}, ["hidden_size", '"192"', "integer"]),
        ({"moe_intermediate_size": 128}, ["gate_proj.weight", "[160, 192]", "[128, 192]"]),
        ({"num_local_experts": 5, "num_experts": 5}, ["experts.5.", "only the 5"]),
        ({"num_local_experts": 6, "num_experts": 7}, ["num_local_experts", "num_experts"]),
        ({"mlp_only_layers": [0]}, ["layers.0.mlp.experts"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["quant_method", "hqq"]),
    ],
)
def test_a_bad_config(tiny, tmp_path, refuses, change, words):
    refuses(edited(tiny(), tmp_path / "source", config=lambda c: c.update(change)), *words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop(UP), [UP, "missing"]),
        (
            lambda t: t.pop("model.layers.1.mlp.gate.weight"),
            ["layers.1.mlp.gate.weight", "missing"],
        ),
        (lambda t: t.pop("model.layers.0.self_attn.v_proj.weight"), ["v_proj.weight", "missing"]),
        (lambda t: t.update({UP: t[UP].T.contiguous()}), [UP, "[192, 160]", "[160, 192]"]),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), [UP, "I8", "BF16"]),
        (lambda t: t[UP][150, 3].fill_(float("nan")), [UP, "NaN", "row 150"]),
        (lambda t: t.update({UP[:-6] + "bias": torch.ones(160)}), ["up_proj.bias", "not apply"]),
        (lambda t: t.update({UP + "\x1b[2J\n": torch.ones(1)}), [UP + "?[2J?"]),
    ],
)
def test_a_bad_tensor(tiny, tmp_path, refuses, change, words):
    refuses(edited(tiny(), tmp_path / "source", tensors=change), *words)


@pytest.mark.parametrize(
    ("file", "words"), [("config.json", ["config.json"]), ("model.safetensors", ["no weights"])]
)
def test_a_missing_file(copy, refuses, file, words):
    (copy / file).unlink()
    refuses(copy, *words)


def test_a_source_that_is_no_folder(copy, tmp_path, refuses):
    refuses(tmp_path / "nowhere", "nowhere", "expected a folder")
    refuses(copy / "model.safetensors", "found a file")


def header(entries, data=b""):
    text = json.dumps(entries).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, begin, end):
    return {"dtype": "U8", "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda b: b[:-1000], ["truncated"]),
        (lambda b: b[:100], ["truncated"]),
        (lambda b: b"", ["truncated"]),
        (lambda b: b + b"x", ["too long"]),
        (lambda b: b"version https://git-lfs.github.com/spec/v1\n", ["Git LFS"]),
        (lambda b: struct.pack("<Q", 2**63) + b[8:], ["header of"]),
        (lambda b: header({"a": entry([4], 0, 4), "b": entry([4], 2, 6)}, bytes(6)), ["overlaps"]),
        (lambda b: header({"a": entry([2**40, 2**40], 0, 0)}), ["shape"]),
        (lambda b: header({"a": entry([1], 2**64 - 1, 0)}), ["data_offsets"]),
        (lambda b: header({"a": 5}), ["dtype"]),
        (lambda b: struct.pack("<Q", 10**6) + b"[" * 10**6, ["nested"]),
    ],
)
def test_a_damaged_shard(copy, refuses, damage, words):
    shard = copy / "model.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    refuses(copy, "model.safetensors", *words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update({UP: "../model.safetensors"}), ["../model.safetensors", "this folder"]),
        (lambda m: m.update({UP: "/model.safetensors"}), ["/model.safetensors", "this folder"]),
        (lambda m: m.update({UP: "absent.safetensors"}), ["absent.safetensors", "cannot open"]),
    ],
)
def test_a_bad_index(tiny, tmp_path, refuses, change, words):
    source = edited(tiny(shard_size="200KB"), tmp_path / "source")
    index = json.loads((source / "model.safetensors.index.json").read_text())
    change(index["weight_map"])
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    refuses(source, *words)


@pytest.mark.parametrize(
    ("rewrite", "words"),
    [
        (lambda text: text[:-20].encode(), ["not valid JSON", "line"]),
        (lambda text: text.encode("utf-16"), ["UTF-16"]),
        (
            lambda text: text.replace("{", '{"hidden_size": 1,', 1).encode(),
            ["hidden_size", "twice"],
        ),
    ],
)
def test_a_config_that_is_not_json(copy, refuses, rewrite, words):
    (copy / "config.json").write_bytes(rewrite((copy / "config.json").read_text()))
    refuses(copy, "config.json", *words)


def test_a_config_as_windows_and_python_write_it(tiny, copy, tmp_path):
    text = (copy / "config.json").read_text().replace("{", '{"limit": [-Infinity, "NaN"],', 1)
    (copy / "config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    cli("quantize", copy, tmp_path / "odd")
    cli("quantize", tiny(), tmp_path / "clean")
    assert_same_tensors(read_tensors(tmp_path / "odd"), read_tensors(tmp_path / "clean"))
    written = json.loads((tmp_path / "odd" / "config.json").read_text())
    assert written["limit"] == [float("-inf"), "NaN"]
    assert moeq.load_model(copy).config.limit == [float("-inf"), "NaN"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--hadamard", "64"], ["down_proj", "64", "divides 160"]),
        (["--hadamard", "5"], ["power of two"]),
        (["--hadamard", "0"], ["--hadamard", "positive"]),
        (["--scheme", "int3"], ["int3", "w4afp8"]),
        (["--format", "gguf"], ["gguf", "compressed-tensors"]),
        (["--rounding", "up"], ["up", "minmax"]),
        (["--ignore", "re:("], ["re:(", "regular expression"]),
        (["--ignore", "re:(.*)*(.*)*!"], ["backtracks"]),
        (["--ignore", "re:up_proj"], ["re:up_proj", "no module"]),
        (["--ignore", "model.layers.2"], ["model.layers.2", "no module"]),
        (["--ignore", "model.layers.1.mlp.expert"], ["no module"]),
        (["--config", '{"quantisation": "mix_quant"}'], ["mix_quant", "quantisation"]),
        (["--format", "compressed-tensors", "--hadamard", "32"], ["compressed-tensors"]),
    ],
)
def test_a_bad_option(tiny, refuses, flags, words):
    refuses(tiny(), *words, flags=flags)


@pytest.fixture
def packed(tiny, tmp_path):
    cli("quantize", tiny(), tmp_path / "packed")
    return tmp_path / "packed"


def test_a_flipped_bit_in_a_block_is_found(packed):
    data = bytearray((packed / "model.safetensors").read_bytes())
    length = struct.unpack_from("<Q", data)[0]
    name = "model.layers.1.mlp.experts.2.packed"
    data[8 + length + json.loads(data[8 : 8 + length])[name]["data_offsets"][0] + 777] ^= 4
    (packed / "model.safetensors").write_bytes(data)
    with pytest.raises(moeq.Error, match=rf"model\.safetensors: {name}: damaged"):
        moeq.load_experts(packed, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: q.update(format_version=3), "format_version: found 3, expected at most 2"),
        (lambda q: q["kinds"][0]["down"].pop("hadamard_block"), "hadamard_block: found no value"),
        (lambda q: q["kinds"][0]["down"].update(weights="int8"), r"\.packed: found the shape"),
        (lambda q: q["experts"].update({"1": 3}), "experts: 1: found 3"),
    ],
)
def test_a_packed_config_is_never_guessed(packed, tmp_path, change, message):
    folder = edited(packed, tmp_path / "bad", config=lambda c: change(c["quantization_config"]))
    with pytest.raises(moeq.Error, match=message):
        moeq.load_experts(folder, 1)


def test_a_device_that_is_not_there(tiny):
    for device in ("mps", "cuda:99", "gpu"):
        with pytest.raises(moeq.Error, match="found"):
            moeq.load_experts(tiny(), device=device)
