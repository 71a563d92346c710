"""Which tensors a folder has, whatever its index says; and draft layers and a cache's scales."""

import json
import os
import resource
import subprocess

import moeq
import pytest
import torch
from formats import NATIVE, quantize_linears, to_block_fp8
from helpers import (
    COMMAND,
    assert_refused,
    assert_same_tensors,
    cli,
    edited,
    read_config,
    read_tensors,
    run_cli,
)
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.experts.4.up_proj.weight"
TOKENS = torch.arange(3, 9)[None]


@pytest.fixture
def sharded(tiny, tmp_path):
    return edited(tiny(shard_size="200KB"), tmp_path / "source")


def change_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def add_to_another_shard(folder, tensors):
    path = folder / json.loads((folder / INDEX).read_text())["weight_map"]["lm_head.weight"]
    save_file({name: t.clone() for name, t in (load_file(path) | tensors).items()}, path)


def assert_quantizes_as(source, clean, tmp_path):
    for name, folder in (("found", source), ("expected", clean)):
        cli("quantize", folder, tmp_path / name)
    assert_same_tensors(read_tensors(tmp_path / "found"), read_tensors(tmp_path / "expected"))
    assert torch.equal(*(moeq.load_experts(folder, 1).blocks for folder in (source, clean)))


@pytest.mark.parametrize(
    "change",
    [
        lambda names: names.pop(UP),
        lambda names: names.update({UP: names["lm_head.weight"]}),
        lambda names: names.update({f"{UP}_scale_inv": names[UP]}),
        lambda names: names.update({"mtp.fc.weight": "deleted.safetensors"}),
    ],
    ids=["too little", "another shard", "too much", "a deleted draft"],
)
def test_the_shards_count_where_the_index_is_stale(sharded, tiny, tmp_path, change):
    change_index(sharded, change)
    assert_quantizes_as(sharded, tiny(), tmp_path)


def test_an_index_may_repeat_a_name(sharded, tiny, tmp_path):
    text = (sharded / INDEX).read_text()
    [line] = (line for line in text.splitlines() if UP in line)
    (sharded / INDEX).write_text(text.replace(line, line * 2))
    assert_quantizes_as(sharded, tiny(), tmp_path)


def test_a_tensor_may_be_in_two_shards_if_it_is_the_same(sharded, tiny, tmp_path):
    weight = read_tensors(tiny())[UP].clone()
    add_to_another_shard(sharded, {UP: weight})
    assert_quantizes_as(sharded, tiny(), tmp_path)
    weight[-1, -1] += 1
    add_to_another_shard(sharded, {UP: weight})
    with pytest.raises(moeq.Error, match=f"{UP}: found other values .* in model-0"):
        moeq.load_experts(sharded, 1)


def test_an_experts_bias_is_not_overlooked_for_want_of_an_entry(sharded):
    add_to_another_shard(sharded, {UP.replace("weight", "bias"): torch.ones(160)})
    with pytest.raises(moeq.Error, match=r"up_proj\.bias"):
        moeq.load_experts(sharded, 1)


def test_there_may_be_more_shards_than_descriptors(tiny, tmp_path):
    source = tiny(shard_size="1KB", num_hidden_layers=5)
    assert len(list(source.glob("*.safetensors"))) > 40
    subprocess.run(
        [*COMMAND, "quantize", source, tmp_path / "found"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40)),
        env=os.environ | {"OMP_NUM_THREADS": "4"},
        check=True,
    )
    cli("quantize", tiny(num_hidden_layers=5), tmp_path / "expected")
    assert_same_tensors(read_tensors(tmp_path / "found"), read_tensors(tmp_path / "expected"))


def draft_of(tensors, prefix):
    draft = {n.replace("model.layers.1", prefix): t for n, t in tensors.items() if ".1." in n[:15]}
    return {name: t.clone() for name, t in draft.items()} | {
        f"{prefix}.fc.weight": torch.randn(192, 384).bfloat16()
    }


@pytest.mark.parametrize("prefix", ["model.layers.2", "mtp.layers.0", "model.speculator"])
def test_a_draft_layer_of_any_name_is_kept_and_not_run(tiny, tmp_path, prefix):
    draft = draft_of(read_tensors(tiny()), prefix)
    source = edited(tiny(), tmp_path / "source", tensors=lambda t: t.update(draft))
    for name, folder in (("found", source), ("expected", tiny())):
        cli("quantize", folder, tmp_path / name, "--dense", "w8a8")
    found, expected = tmp_path / "found", tmp_path / "expected"
    assert_same_tensors(read_tensors(found), read_tensors(expected) | draft)
    cli("verify", found, "--against", source)
    assert torch.equal(*(moeq.load_model(folder)(TOKENS).logits for folder in (found, expected)))


def test_a_quantized_draft_layer_keeps_its_numbers(tiny, tmp_path):
    def change(tensors):
        tensors.update(draft_of(tensors, "mtp.0"))
        tensors["mtp.0.fc.weight"], tensors["mtp.0.fc.weight_scale_inv"], _ = to_block_fp8(
            tensors["mtp.0.fc.weight"]
        )
        quantize_linears(tensors, lambda _, weight: to_block_fp8(weight))

    declare = lambda config: config.update(quantization_config=NATIVE)  # noqa: E731
    source = edited(tiny(), tmp_path / "source", declare, change)
    cli("convert", source, tmp_path / "packed")
    cli("convert", tmp_path / "packed", tmp_path / "out", "--format", "compressed-tensors")
    renamed = {name.removesuffix("_inv"): t for name, t in read_tensors(source).items()}
    assert_same_tensors(read_tensors(tmp_path / "out"), renamed)

    scale = {"mtp.0.embed.weight_scale": torch.ones(1)}
    unknown = edited(source, tmp_path / "unknown", tensors=lambda t: t.update(scale))
    assert torch.equal(*(moeq.load_model(folder)(TOKENS).logits for folder in (unknown, source)))
    assert_refused(run_cli("convert", unknown, tmp_path / "lossy"), *scale)


def test_a_draft_layers_own_file_comes_along_if_the_config_declares_one(tiny, tmp_path):
    source = edited(tiny(), tmp_path / "source", lambda c: c.update(num_nextn_predict_layers=1))
    assert "has none to carry over" in run_cli("quantize", source, tmp_path / "without").err
    draft = draft_of(read_tensors(source), "model.mtp_block.0")
    save_file(draft, source / "extra.safetensors")
    save_file({"state.exp_avg": torch.ones(3)}, source / "optimizer.safetensors")
    result = run_cli("quantize", source, tmp_path / "out")
    assert result.err.endswith(": optimizer.safetensors\n")
    assert_same_tensors(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "without") | draft)


@pytest.mark.parametrize("owner", ["self_attn", "self_attn.k_proj"])
def test_a_caches_scales_are_carried_through_every_format_and_not_applied(tiny, tmp_path, owner):
    flags = ("--format", "compressed-tensors")
    cli("quantize", tiny(), tmp_path / "plain", "--scheme", "w8a8", "--dense", "w8a8", *flags)
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    scales = {f"model.layers.{n}.{owner}.k_scale": torch.tensor([0.5 + n]) for n in (0, 1)}
    source = edited(
        tmp_path / "plain",
        tmp_path / "source",
        lambda config: config["quantization_config"].update(kv_cache_scheme=scheme),
        lambda tensors: tensors.update(scales),
    )
    cli("convert", source, tmp_path / "packed")
    cli("convert", tmp_path / "packed", tmp_path / "out", *flags)
    assert_same_tensors(read_tensors(tmp_path / "out"), read_tensors(source))
    assert read_config(tmp_path / "out") == read_config(source)
    models = map(moeq.load_model, (tmp_path / "packed", tmp_path / "plain"))
    assert torch.equal(*(model(TOKENS).logits for model in models))


@pytest.mark.parametrize(
    ("family", "setting"),
    [("ernie4_5_moe", {"moe_use_aux_free": True}), ("deepseek_v3", {"topk_method": "noaux_tc"})],
)
def test_a_routing_bias_that_the_config_asks_for_must_be_there(tiny, tmp_path, family, setting):
    whole = edited(tiny(family), tmp_path / "whole", lambda c: c.update(setting))
    cli("inspect", whole)
    [name] = (name for name in read_tensors(whole) if "e_score_correction_bias" in name)
    source = edited(whole, tmp_path / "source", tensors=lambda t: t.pop(name))
    assert_refused(run_cli("quantize", source, tmp_path / "out"), "correction_bias", *setting)
