"""Checkpoints that the compressed-tensors package makes here, in every form that it takes."""

import json

import moeq
import pytest
import torch
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.entrypoints.convert.converters import MoEExpertPacker
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from compressed_tensors.utils.consolidate import consolidate_module_names
from helpers import (
    assert_equal_but_for_ties,
    assert_refused,
    edited,
    inspect,
    random_inputs,
    read_config,
    read_tensors,
    run_cli,
)
from library_model import library_experts
from safetensors.torch import save_file

EXPERTS, HIDDEN, FP8 = 3, 256, torch.float8_e4m3fn
PREFIX = "model.layers.0.mlp.experts"
PLAIN, MIXTRAL = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def modules(*projections):
    return [f"{PREFIX}.{e}.{projection}" for e in range(EXPERTS) for projection in projections]


def quantized_layer(settings, size=128, projections=PLAIN):
    """With scales and zero points that differ everywhere, and that clip some weights."""
    torch.manual_seed(1)
    model = torch.nn.Module()
    for name in modules(*projections):
        parent, (*path, leaf) = model, name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        shape = (size, HIDDEN) if leaf == projections[2] else (HIDDEN, size)
        parent.add_module(leaf, torch.nn.Linear(*shape, bias=False, dtype=torch.bfloat16))
    config = QuantizationConfig.model_validate(settings | {"quantization_status": "frozen"})
    apply_quantization_config(model.requires_grad_(False), config, show_progress=False)
    for name, tensor in model.state_dict().items():
        module, _, kind = name.rpartition(".")
        scheme = getattr(model.get_submodule(module), "quantization_scheme", None)
        weights = scheme and scheme.weights
        if kind == "weight_scale":
            largest = 448 if weights.type == "float" else 2 ** (weights.num_bits - 1)
            tensor.uniform_(0.04 / largest, 0.1 / largest)
            if weights.scale_dtype == torch.uint8:
                tensor.copy_(tensor.log2().round().exp2())
        elif kind == "input_scale":
            tensor.uniform_(0.02, 0.04)
        elif kind == "weight_zero_point" and not weights.symmetric:
            tensor.random_(-2, 3)
    return model


def save(folder, settings, tensors, size=128):
    folder.mkdir()
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 1,
        "num_experts": EXPERTS,
        "hidden_size": HIDDEN,
        "moe_intermediate_size": size,
        "quantization_config": {"quant_method": "compressed-tensors"} | settings,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def compressed(folder, settings, size=128, projections=PLAIN):
    model = quantized_layer(settings, size, projections)
    model.apply(compress_module)
    return save(folder, settings | {"quantization_status": "compressed"}, model.state_dict(), size)


def assert_as_in_the_library(folder):
    inputs = random_inputs(16, HIDDEN, EXPERTS, dtype=torch.float32)
    found = moeq.load_experts(folder, backend="reference")(*inputs)
    assert_equal_but_for_ties(found, library_experts(folder)(*inputs), 1e-4, 0.25)


def assert_same_blocks(found, expected):
    assert inspect(found)["layers"] == inspect(expected)["layers"]
    assert torch.equal(moeq.load_experts(found).blocks, moeq.load_experts(expected).blocks)


def group(weights, inputs=None, targets=("Linear",), **others):
    return {"targets": [*targets], "weights": weights, "input_activations": inputs} | others


def one_group(*arguments, **others):
    return {"config_groups": {"any name": group(*arguments, **others)}}


def preset(name):
    return {"config_groups": {name: ["Linear"]}}


INT4, TOKENS = {"num_bits": 4, "group_size": 32}, {"strategy": "token", "dynamic": True}
PRESETS = ["W4A16", "W4A16_ASYM", "W4A8", "W4AFP8", "W8A16", "W8A8", "INT8", "UNQUANTIZED"]
PRESETS += ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16"]
FP4_PRESETS = ["MXFP4", "MXFP4A16", "NVFP4", "NVFP4A16"]  # In test_published_formats.py.


@pytest.mark.parametrize("name", PRESETS)
def test_presets(tmp_path, name):
    assert_as_in_the_library(compressed(tmp_path / "model", preset(name.lower())))


def test_every_other_preset_is_refused_by_name(tmp_path):
    for name in PRESET_SCHEMES.keys() - PRESETS - {*FP4_PRESETS}:
        assert_refused(run_cli("inspect", save(tmp_path / name, preset(name), {})), f'"{name}"')


SPELLINGS = {
    "defaults": one_group({}, {}),
    "channel by -1": one_group({"group_size": -1}),
    "capitals": one_group(
        {"type": "FLOAT", "strategy": "Channel"}, TOKENS | {"type": "Float", "strategy": "TOKEN"}
    ),
    "loose numbers": one_group({"num_bits": "4", "group_size": 64.0}, TOKENS | {"num_bits": 8.0}),
    "loose truth": one_group(INT4 | {"symmetric": "No", "dynamic": 0}, TOKENS | {"dynamic": 1}),
    "block as text": one_group({"type": "float", "strategy": "block", "block_structure": "64x128"}),
    "no actorder": one_group(INT4 | {"actorder": False, "sub_block_structure": None}),
    "static actorder": one_group(INT4 | {"actorder": "static", "scale_block_structure": None}),
    "dtypes": one_group(INT4 | {"scale_dtype": "bfloat16", "zp_dtype": "int8", "observer": "mse"}),
    "own format": one_group(INT4, format="naive-quantized") | {"format": "pack-quantized"},
    "model's format": one_group(INT4, TOKENS) | {"format": "int-quantized"},
    "default format": one_group(INT4) | {"format": "fakequant", "ignore": None, "made_by": "me"},
    "base class": one_group(INT4, targets=["Module", "Qwen3MoeMLP"]) | {"format": "dense"},
    "later group": {
        "config_groups": {
            'z"NaN': group(INT4),
            "group_10": group(INT4, TOKENS | {"type": "float"}, format="pack-quantized"),
            "group_2": group(INT4),
            "a": group(INT4, TOKENS),
        },
        "global_compression_ratio": float("inf"),
    },
    "no expert pruned": one_group(INT4)
    | {"moe_sparsity_config": {"method": "prune", "num_experts": [EXPERTS]}},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(tmp_path, name):
    assert_as_in_the_library(compressed(tmp_path / "model", SPELLINGS[name]))


def test_settings_that_are_wrapped_once_more(tmp_path):
    plain = compressed(tmp_path / "plain", SPELLINGS["later group"])
    wrapped = {"quantization_config": read_config(plain)["quantization_config"]}
    assert_same_blocks(save(tmp_path / "wrapped", wrapped, read_tensors(plain)), plain)


@pytest.mark.parametrize("name", ["W4A16_ASYM", "W8A8", "FP8", "FP8_BLOCK"])
def test_float_weights_beside_scales_get_the_codes_of_the_library(tmp_path, name):
    expected = compressed(tmp_path / "compressed", preset(name))
    model = quantized_layer(preset(name))
    settings = preset(name) | {"format": "dense", "quantization_status": "frozen"}
    assert_same_blocks(save(tmp_path / "frozen", settings, model.state_dict()), expected)

    settings["quantization_status"] = "decompressed"
    with pytest.raises(moeq.Error, match=r"gate_proj\.weight: .* a code times its scale"):
        moeq.load_experts(save(tmp_path / "mislabelled", settings, model.state_dict()))
    model.apply(compress_module).apply(decompress_module)
    assert_same_blocks(save(tmp_path / "decompressed", settings, model.state_dict()), expected)


def test_zero_points_of_a_symmetric_scheme_must_be_zero(tmp_path):
    tensors = quantized_layer(preset("W8A8")).state_dict()
    tensors[f"{PREFIX}.2.up_proj.weight_zero_point"][100] = 1
    folder = save(tmp_path / "model", preset("W8A8"), tensors)
    assert_refused(run_cli("inspect", folder), "2.up_proj.weight_zero_point", "not apply")


def test_a_whole_model_that_was_saved_uncompressed(tiny, tmp_path):
    def freeze(config):
        config["quantization_config"] = preset("FP8_DYNAMIC") | {"ignore": ["lm_head"]}
        config["quantization_config"] |= {"quantization_status": "frozen", "format": "dense"}

    def add_scales(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True) / 448
            tensors[f"{name}_zero_point"] = torch.zeros(len(tensors[name]), 1, dtype=FP8)

    def compress(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name] = (tensors[name] / tensors[f"{name}_scale"]).clamp(-448, 448).to(FP8)
            del tensors[f"{name}_zero_point"]

    frozen = edited(tiny(hidden=256, size=128), tmp_path / "frozen", freeze, add_scales)
    folders = frozen, edited(frozen, tmp_path / "compressed", tensors=compress)
    found, expected = (moeq.load_model(f)(torch.tensor([[1, 2, 3]])).logits for f in folders)
    assert torch.equal(found, expected)


def stacked(source, target, fuse=True):
    packer, config = MoEExpertPacker.from_pretrained(source, fuse_gate_up=fuse), read_config(source)
    settings = packer.update_config(QuantizationConfig(**config["quantization_config"]))
    tensors = packer.process(read_tensors(source))
    return save(target, settings.model_dump(mode="json"), tensors, config["moe_intermediate_size"])


ASYMMETRIC_ROWS = {"num_bits": 4, "strategy": "channel", "symmetric": False}
# With a size of 100, gate ends within a block, and within a word of zero points.
STACKS = {
    "zero points": one_group(ASYMMETRIC_ROWS),
    "tensor and input scales": preset("FP8"),
    "blocks": one_group({"type": "float", "strategy": "block", "block_structure": [128, 128]}),
    "full names": one_group(ASYMMETRIC_ROWS, targets=modules(*PLAIN)),
    "patterns": {
        "config_groups": {
            "a": group({"group_size": -1}, TOKENS, consolidate_module_names(modules("up_proj"))),
            "b": group({"group_size": -1}, None, format="int-quantized"),
        }
    },
    "ignored by name": preset("W8A8") | {"ignore": modules("down_proj")},
    "ignored by pattern": preset("W8A8") | {"ignore": [r"re:.*\d\.(gate|up)_proj"]},
}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", STACKS)
def test_stacked_experts_equal_separate_ones(tmp_path, name, fuse):
    source = compressed(tmp_path / "source", STACKS[name], size=100)
    folder = stacked(source, tmp_path / "stacked", fuse)
    assert_same_blocks(folder, source)
    assert inspect(folder)["unmatched_patterns"] == []


def test_stacks_of_mixtrals_names(tmp_path):
    source = compressed(tmp_path / "source", preset("W4A16"), projections=MIXTRAL)
    assert_same_blocks(stacked(source, tmp_path / "stacked"), source)


def test_stacks_of_reordered_groups(tmp_path):
    def reorder(config):
        config["quantization_config"]["config_groups"]["any name"]["weights"]["actorder"] = "group"

    def add_groups(tensors):
        for name in modules(*PLAIN):
            order = torch.randperm(int(tensors[f"{name}.weight_shape"][1]), dtype=torch.int32)
            tensors[f"{name}.weight_g_idx"] = order // 32

    plain = edited(compressed(tmp_path / "a", one_group(INT4)), tmp_path / "b", tensors=add_groups)
    folder = edited(stacked(plain, tmp_path / "c"), tmp_path / "stacked", reorder)
    assert_same_blocks(folder, edited(plain, tmp_path / "separate", reorder))


def test_each_shape_in_a_stack_is_checked(tmp_path):
    folder = stacked(compressed(tmp_path / "source", preset("W4A16")), tmp_path / "stacked")
    name = f"{PREFIX}.gate_up_proj.weight_shape"
    wrong = edited(folder, tmp_path / "wrong", tensors=lambda t: t[name][2, 3].fill_(250))
    assert_refused(run_cli("inspect", wrong), name, "[128, 250]", "[128, 256]")


@pytest.mark.parametrize(
    "sparsity",
    [{"method": "prune", "num_experts": [2]}, {"method": "novice", "num_experts": [EXPERTS]}],
)
def test_pruned_experts_are_refused_by_every_command(tmp_path, sparsity):
    folder = compressed(tmp_path / "model", preset("W8A8") | {"moe_sparsity_config": sparsity})
    for verb, *rest in (
        ["inspect"],
        ["verify"],
        ["convert", tmp_path / "out"],
        ["quantize", tmp_path / "out"],
        ["generate", "--prompt", "a"],
    ):
        assert_refused(run_cli(verb, folder, *rest), "config.json", "moe_sparsity_config")
    for load in (moeq.load_experts, moeq.load_model):
        with pytest.raises(moeq.Error, match="moe_sparsity_config"):
            load(folder)
