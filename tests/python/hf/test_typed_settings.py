"""Settings as people save and type them give the clean result, or a message with the cause."""

import json

import pytest
from helpers import assert_refused, assert_same_tensors, cli, read_tensors, run_cli

CLEAN = {
    "quantization": "mix_quant",
    "moe_quant_type": "w4afp8",
    "dense_quant_type": "block_wise_fp8",
    "hadamard_block_size": 16,
}


def quantize(source, folder, data):
    (folder / "settings.json").write_bytes(data)
    return run_cli("quantize", source, folder / "out", "--config", folder / "settings.json")


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(CLEAN, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(CLEAN | {"moe_quant_type": "W4AFP8", "dense_quant_type": "FP8-Block"}).encode(),
        json.dumps({"quantization_config": CLEAN}).encode(),
    ],
)
def test_other_spellings_give_the_same_checkpoint(tiny, tmp_path, data):
    cli("quantize", tiny(), tmp_path / "clean", "--config", json.dumps(CLEAN))
    assert quantize(tiny(), tmp_path, data).code == 0
    assert_same_tensors(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"moe_dynamic_quant": "true"}, ["moe_dynamic_quant", "without quotes"]),
        ({"hadamard_blocksize": 16}, ['"hadamard_blocksize"', "hadamard_block_size"]),
        ({"hadamard_block_size": "16"}, ['found "16", expected an integer']),
        ({"hadamard_block_size": float("nan")}, ["found NaN, expected an integer"]),
    ],
)
def test_a_mistyped_setting_is_named(tiny, tmp_path, change, words):
    result = quantize(tiny(), tmp_path, json.dumps(CLEAN | change).encode())
    assert_refused(result, "settings.json: ", *words)
