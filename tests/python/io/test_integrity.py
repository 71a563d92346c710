"""No reader takes a damaged tensor, a file that has changed, or blocks for another scheme's."""

import json
import re
import shutil
from functools import partial

import moeq
import pytest
import torch
from formats import WRITTEN
from helpers import assert_refused, cli, edited, run_cli
from moeq import _core
from moeq._torch.modules import Experts
from moeq._torch.tensors import read_tensor


def header_of(data):
    start = 8 + int.from_bytes(data[:8], "little")
    return start, json.loads(data[8:start])


def flip_last_bit(shard, name):
    """The lowest of its last byte but one, which in no type makes a value that is refused."""
    data = bytearray(shard.read_bytes())
    start, header = header_of(data)
    data[start + header[name]["data_offsets"][1] - 2] ^= 1
    shard.write_bytes(data)


@pytest.mark.parametrize("form", [*WRITTEN, "w4a16-asym"])
def test_a_flipped_bit_in_any_kind_of_tensor_stops_every_reader(in_format, tmp_path, form, device):
    folder = edited(in_format(form), tmp_path / "copy")
    [shard] = folder.glob("*.safetensors")
    _, header = header_of(shard.read_bytes())
    del header["__metadata__"]
    # One of each kind.
    names = {re.sub(r"\d+", "", name): name for name, t in header.items() if 0 not in t["shape"]}
    assert len(names) > 10
    for name in names.values():
        flip_last_bit(shard, name)
        refusal = f"{name}: damaged"
        assert_refused(run_cli("convert", folder, tmp_path / "out"), refusal)
        assert_refused(run_cli("verify", folder), refusal)
        load = partial(moeq.load_experts, layer=1) if ".experts." in name else moeq.load_model
        with pytest.raises(moeq.Error, match=re.escape(refusal)):
            load(folder, device=device)
        flip_last_bit(shard, name)


def test_a_tensor_that_is_read_in_many_pieces_is_checked_as_one(tiny, tmp_path):
    name, values = "mtp.table.weight", torch.randn(2_500_001)
    source = edited(tiny(), tmp_path / "source", tensors=lambda t: t.update({name: values}))
    cli("quantize", source, tmp_path / "packed")
    assert torch.equal(read_tensor(_core.Model(tmp_path / "packed", None), name), values)
    flip_last_bit(tmp_path / "packed" / "model.safetensors", name)
    with pytest.raises(moeq.Error, match="damaged"):
        read_tensor(_core.Model(tmp_path / "packed", None), name)


@pytest.mark.parametrize("shard_size", ["1GB", "1KB"])
def test_a_file_that_changes_after_it_was_opened_is_not_read(tiny, tmp_path, shard_size):
    """With many shards, most have given up their descriptors."""
    folder = edited(tiny(shard_size=shard_size), tmp_path / "source")
    source = _core.Model(folder, None).experts(1)
    for shard in folder.glob("*.safetensors"):
        flip_last_bit(shard, max(header_of(shard.read_bytes())[1]))
    with pytest.raises(moeq.Error, match=r"\.safetensors: found this file changed"):
        Experts(source.layout, torch.device("cpu"), False)._read(source)


@pytest.mark.parametrize(
    ("written", "declared"),
    [
        (["--hadamard", 32], ["--hadamard", 16]),
        (["--scheme", "w8a8", "--hadamard", 1], ["--scheme", "fp8-channel"]),
        (["--dense", "w4afp8"], ["--dense", "w4a8"]),
    ],
)
def test_blocks_are_refused_under_the_config_of_another_run(tiny, tmp_path, written, declared):
    cli("quantize", tiny(), tmp_path / "mixed", *written)
    cli("quantize", tiny(), tmp_path / "other", *declared)
    shutil.copy(tmp_path / "other" / "config.json", tmp_path / "mixed")
    for command in (["verify"], ["inspect"], ["convert", tmp_path / "out"]):
        result = run_cli(command[0], tmp_path / "mixed", *command[1:])
        assert_refused(result, ".packed", "written as", "config.json")
    with pytest.raises(moeq.Error, match="written as"):
        moeq.load_model(tmp_path / "mixed")


def test_a_config_may_differ_in_what_does_not_describe_a_block(tiny, tmp_path):
    cli("quantize", tiny(), tmp_path / "packed")

    def cut_off_last_layer(config):
        config["num_hidden_layers"] = 1
        del config["quantization_config"]["experts"]["1"]

    short = edited(tmp_path / "packed", tmp_path / "short", cut_off_last_layer)
    assert torch.equal(*(moeq.load_experts(f).blocks for f in (short, tmp_path / "packed")))
