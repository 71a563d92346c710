"""Shards of experts and of dense layers, with the ranks played in turn."""

import re
from pathlib import Path

import moeq
import pytest
import torch
from formats import FORMATS
from helpers import SCHEMES, cli, distance, edited, random_inputs, read_tensors, worst_row
from moeq import _core
from moeq._calibration.float_expert import dequantize
from released import RELEASED
from safetensors import safe_open
from tiny_models import EXPERTS

HIDDEN, SIZE = 256, 768
ATTENTION = "model.layers.1.self_attn"


@pytest.fixture(scope="module")
def source(tiny):
    return tiny(hidden=HIDDEN, size=SIZE)


@pytest.fixture(scope="module")
def packed(source, tmp_path_factory):
    def make(*flags):
        folder = tmp_path_factory.mktemp("shards")
        cli("quantize", source, folder, *flags)
        return folder

    return make


def shards(folder, ranks, *arguments, layer=1, **options):
    return [
        moeq.load_experts(folder, layer, *arguments, shard=(rank, ranks), **options)
        for rank in range(ranks)
    ]


def summed(modules, *inputs):
    return sum(module(*inputs).double() for module in modules)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_shards_sum_to_the_whole(source, packed, scheme, device):
    folder = packed("--scheme", scheme)
    inputs = random_inputs(200, HIDDEN, EXPERTS, dtype=torch.float32, device=device)
    # The CPU's int8 terms would blur what is to be exact.
    backend = "reference" if "a16" in scheme and device == "cpu" else "auto"
    whole = moeq.load_experts(folder, 1, device, backend=backend)(*inputs)
    exact = moeq.load_experts(source, 1, backend="reference")(*(t.cpu() for t in inputs))
    for ranks in (2, 3, 4, 8):
        found = summed(shards(folder, ranks, device, backend=backend), *inputs)
        if "a16" in scheme:
            assert worst_row(found, whole) < (1e-6 if device == "cpu" else 1e-3), ranks
        assert distance(found, exact) <= 1.02 * distance(whole, exact), ranks
        assert worst_row(found, whole) < 0.08, ranks


@pytest.mark.parametrize("scheme", ["w4afp8", "w4a16-asym", "w8a8", "fp8-block"])
def test_a_shard_is_the_same_bytes_from_a_packed_file_and_from_floats(
    source, packed, scheme, device
):
    stored = shards(packed("--scheme", scheme), 4, device)
    for copied, rounded in zip(stored, shards(source, 4, device, scheme), strict=True):
        assert torch.equal(copied.blocks, rounded.blocks)


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_shards_of_its_packed_form(in_format, tmp_path, form):
    folder = in_format(form)
    inputs = random_inputs(9, 256, EXPERTS, dtype=torch.float32)
    whole = moeq.load_experts(folder, 1, backend="reference")(*inputs)
    own = shards(folder, 2, backend="reference")
    assert worst_row(summed(own, *inputs), whole) < 0.08
    if form != "float":
        cli("convert", folder, tmp_path / "packed")
        for found, expected in zip(own, shards(tmp_path / "packed", 2), strict=True):
            assert torch.equal(found.blocks, expected.blocks)


@pytest.mark.parametrize(
    ("size", "flags", "ranks", "expected"),
    [
        (768, (), 4, [256, 128, 256, 128]),
        (768, (), 8, [128, 128, 128, 0, 128, 128, 128, 0]),
        (768, ("--hadamard", 256), 2, [512, 256]),
        (1408, (), 2, [768, 640]),
        (300, ("--scheme", "w4a16"), 2, [256, 44]),
    ],
)
def test_cuts_are_as_even_as_groups_and_rotations_allow(
    tiny, tmp_path, size, flags, ranks, expected
):
    cli("quantize", tiny(hidden=128, size=size), tmp_path, *flags)
    own = shards(tmp_path, ranks, backend="reference")
    sizes = [
        int(re.search(r'"intermediate":(\d+)', s._layout)[1]) if len(s.blocks) else 0 for s in own
    ]
    assert sizes == expected
    inputs = random_inputs(9, 128, EXPERTS, dtype=torch.float32)
    whole = moeq.load_experts(tmp_path, 1, backend="reference")(*inputs)
    assert worst_row(summed(own, *inputs), whole) < (1e-6 if "w4a16" in flags else 0.08)


def test_an_act_order_down_is_cut_by_its_groups(packed, tmp_path, device):
    def declare(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    def shuffle_groups(tensors):
        for name in [name for name in tensors if name.endswith("weight_shape")]:
            tensors[name.replace("shape", "g_idx")] = torch.randperm(tensors[name][1]).int() // 128

    plain = packed("--scheme", "w4a16-asym", "--format", "compressed-tensors")
    folder = edited(plain, tmp_path / "reordered", declare, shuffle_groups)
    cli("convert", folder, tmp_path / "packed")
    inputs = random_inputs(20, HIDDEN, EXPERTS, dtype=torch.float32, device=device)
    whole = moeq.load_experts(folder, 1, device, backend="reference")(*inputs)
    for each in (folder, tmp_path / "packed"):
        assert (
            worst_row(summed(shards(each, 4, device, backend="reference"), *inputs), whole) < 1e-6
        )
        assert worst_row(summed(shards(each, 4, device), *inputs), whole) < 0.04


def test_a_mixed_layer_and_a_released_one_have_shards(packed, device):
    mixed = packed("--scheme", "w4a16", "--ignore", r"re:.*experts\.(2\.|4\.up_proj)")
    for folder, layer, hidden, count in (
        (mixed, 1, HIDDEN, EXPERTS),
        (RELEASED / "v1/mixed", 0, 160, 2),
    ):
        inputs = random_inputs(20, hidden, count, dtype=torch.float32, device=device)
        whole = moeq.load_experts(folder, layer, device, backend="reference")(*inputs)
        own = shards(folder, 3, device, layer=layer, backend="reference")
        assert worst_row(summed(own, *inputs), whole) < 1e-6


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def test_a_rank_reads_little_more_than_its_share(packed):
    layer = _core.Model(packed(), None).experts(1).shard(2, 6)
    blocks = torch.empty(_core.Layer(layer.layout).bytes, dtype=torch.uint8)
    before = bytes_read()
    layer.read_into(blocks)
    assert bytes_read() - before < 1.01 * len(blocks)


@pytest.mark.parametrize("has_sections", [True, False])
def test_damage_is_refused_by_the_rank_that_reads_it(packed, tmp_path, has_sections):
    folder = edited(packed(), tmp_path / "damaged")
    path, name = folder / "model.safetensors", "model.layers.1.mlp.experts.3.packed"
    with safe_open(path, "pt") as file:
        block = file.get_tensor(name).numpy().tobytes()
    data = bytearray(path.read_bytes())
    if not has_sections:  # As the first release wrote them.
        data = data.replace(b"crc32c-sections:", b"some-other-note:")
    start = data.index(block)
    # The first byte is rank 0's gate, and the last tile rank 1's down.
    for offset, owner in ((0, 0), (len(block) - 1000, 1)):
        data[start + offset] ^= 1
        path.write_bytes(data)
        for rank in range(2):
            if rank == owner or not has_sections:
                with pytest.raises(moeq.Error, match=rf"{name}: damaged"):
                    moeq.load_experts(folder, 1, shard=(rank, 2))
            else:
                moeq.load_experts(folder, 1, shard=(rank, 2))
        data[start + offset] ^= 1


def test_a_subset_may_hold_an_expert_twice(packed, device):
    folder, subset = packed(), [4, 1, 4]
    x, ids, weights = random_inputs(20, HIDDEN, 3, device=device)
    for shard in (None, (1, 2)):
        own = moeq.load_experts(folder, 1, device, shard=shard, subset=subset)
        whole = moeq.load_experts(folder, 1, device, shard=shard)
        assert own.num_experts == 3
        assert torch.equal(own(x, ids, weights), whole(x, ids.new_tensor(subset)[ids], weights))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shard": (2, 2)}, r"shard: found \(2, 2\)"),
        ({"shard": 2}, "shard: found 2"),
        ({"subset": [EXPERTS]}, f"subset: found {EXPERTS}, expected 0 to"),
        ({"subset": []}, "found 0 experts"),
        ({"subset": [0.5]}, "expected a list of expert ids"),
        ({"shard": (0, 2), "parallel": moeq.ExpertParallel()}, "neither `shard` nor `subset`"),
    ],
)
def test_bad_options_are_refused(source, options, words):
    with pytest.raises(moeq.Error, match=words):
        moeq.load_experts(source, 1, **options)


@pytest.fixture(scope="module")
def with_biases(tiny, tmp_path_factory):
    def randomize(tensors):
        for name in (name for name in tensors if name.endswith("_proj.bias")):
            tensors[name].normal_()

    plain = tiny(hidden=HIDDEN, head_dim=96, attention_bias=True)
    return edited(plain, tmp_path_factory.mktemp("biases") / "source", tensors=randomize)


def as_stored(folder, modules, x):
    model, tensors = _core.Model(folder, None), read_tensors(folder)
    weights = [dequantize(model.linear_block(m).matrices[0], x.device) for m in modules]
    biases = [tensors[f"{module}.bias"].to(x) for module in modules]
    return [x @ weight.T + bias for weight, bias in zip(weights, biases, strict=True)]


@pytest.mark.parametrize("scheme", ["w4a16-asym", "w8a8", "fp8-block"])
def test_fused_rows_are_each_modules_own(with_biases, tmp_path, scheme, device):
    cli("quantize", with_biases, tmp_path, "--dense", scheme)
    names = [f"{ATTENTION}.{name}_proj" for name in "qkv"]
    x = torch.randn(7, HIDDEN, device=device)
    alone = [moeq.load_linear(tmp_path, name, device)(x) for name in names]
    for found, expected in zip(alone, as_stored(tmp_path, names, x), strict=True):
        assert worst_row(found, expected) < 0.04
    for rank in range(2):
        fused = moeq.load_linear(tmp_path, names, device, shard=(rank, 2))
        assert torch.equal(fused(x), torch.cat([y.chunk(2, dim=1)[rank] for y in alone], dim=1))


@pytest.mark.parametrize("ranks", [2, 3])
def test_column_shards_sum_to_the_layer_and_may_cut_a_group(with_biases, tmp_path, ranks, device):
    cli("quantize", with_biases, tmp_path, "--dense", "w4a16-asym")
    name = f"{ATTENTION}.o_proj"
    x = torch.randn(7, moeq.load_linear(tmp_path, name).in_features, device=device)
    for backend, bound in (("reference", 1e-5), ("auto", 0.02)):
        found = sum(
            moeq.load_linear(
                tmp_path, name, device, None, backend, shard=(rank, ranks), split="columns"
            )(part)
            for rank, part in enumerate(x.chunk(ranks, dim=1))
        )
        assert worst_row(found, as_stored(tmp_path, [name], x)[0]) < bound


def test_dense_layers_that_cannot_be_cut_or_fused_are_refused(with_biases, tmp_path):
    cli(
        "quantize", with_biases, tmp_path, "--dense", "fp8-block", "--ignore", f"{ATTENTION}.k_proj"
    )
    with pytest.raises(moeq.Error, match=r"k_proj.*found bf16 .* expected the scheme"):
        moeq.load_linear(tmp_path, [f"{ATTENTION}.q_proj", f"{ATTENTION}.k_proj"])
    with pytest.raises(moeq.Error, match="expected a multiple of 5 ranks"):
        moeq.load_linear(tmp_path, f"{ATTENTION}.q_proj", shard=(0, 5))
    with pytest.raises(moeq.Error, match=r"o_proj.*inputs 96 to 191: found activation groups"):
        moeq.load_linear(tmp_path, f"{ATTENTION}.o_proj", shard=(1, 2), split="columns")
