"""A model holds checked copies of what its files held when it was loaded."""

import json
import struct
from pathlib import Path

import moeq
import pytest
import torch
import transformers
from expert_files import HIDDEN, save_float_layer
from helpers import cli, edited, random_experts, random_inputs

TOKENS = torch.tensor([[30, 2, 77, 5]])

on_both_ways = pytest.mark.parametrize(
    "load",
    [moeq.load_model, transformers.AutoModelForCausalLM.from_pretrained],
    ids=["load_model", "from_pretrained"],
)


@pytest.fixture
def packed(tiny, tmp_path):
    cli("quantize", tiny("granitemoe", tie_word_embeddings=True), tmp_path / "packed")
    return tmp_path / "packed"


def invert_last_byte(folder, name):
    with (folder / "model.safetensors").open("r+b") as file:
        [length] = struct.unpack("<Q", file.read(8))
        position = 8 + length + json.loads(file.read(length))[name]["data_offsets"][1] - 1
        file.seek(position)
        [byte] = file.read(1)
        file.seek(position)
        file.write(bytes([byte ^ 0xFF]))


@on_both_ways
@pytest.mark.parametrize(
    "name", ["model.embed_tokens.weight", "model.layers.1.block_sparse_moe.router.layer.weight"]
)
def test_a_damaged_float_tensor_is_refused(packed, load, name):
    invert_last_byte(packed, name)
    with pytest.raises(moeq.Error, match=f"{name}.*checksum"):
        load(packed)


@on_both_ways
def test_it_does_not_change_with_its_file(packed, load):
    model = load(packed)
    before = model(TOKENS).logits
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert str(packed) not in Path("/proc/self/maps").read_text()
    file = packed / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert torch.equal(model(TOKENS).logits, before)


def test_from_pretrained_makes_up_no_missing_tensor(tiny, tmp_path):
    name = "model.layers.1.self_attn.k_norm.weight"
    cli("quantize", edited(tiny(), tmp_path / "a", tensors=lambda t: t.pop(name)), tmp_path / "b")
    with pytest.raises(moeq.Error, match=f"{name} is missing"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "b")


def test_a_rebalance_takes_nothing_from_a_changed_file(tmp_path):
    old, new = (save_float_layer(tmp_path / n, *random_experts(4, HIDDEN, 64)) for n in "ab")
    options = moeq.ExpertParallel(exchange="none", rank=0, ranks=2, placement=[[0, 1], [2, 3]])
    rank, inputs = moeq.load_experts(old, parallel=options), random_inputs(9, HIDDEN, 4)
    before = rank(*inputs)
    (old / "model.safetensors").write_bytes((new / "model.safetensors").read_bytes())
    with pytest.raises(moeq.Error, match=r"model\.safetensors.*changed"):
        moeq.rebalance(rank, [[0, 2], [1, 3]], from_file=True)
    assert torch.equal(rank(*inputs), before)


@on_both_ways
def test_what_the_model_does_not_run_is_not_read(tiny, tmp_path, load):
    unused = {
        "mtp.fc.weight": torch.ones(192, 384).bfloat16(),
        "model.layers.2.eh_proj.weight": torch.ones(192, 384).bfloat16(),
        "model.layers.0.self_attn.k_scale": torch.tensor(0.5),
    }
    cli("quantize", tiny(), tmp_path / "without")
    source = edited(tiny(), tmp_path / "source", tensors=lambda t: t.update(unused))
    cli("quantize", source, tmp_path / "with")
    for name in unused:
        invert_last_byte(tmp_path / "with", name)
    expected = load(tmp_path / "without")(TOKENS).logits
    assert torch.equal(load(tmp_path / "with")(TOKENS).logits, expected)
