"""moeq's reader accepts the files that the safetensors library accepts, and no others."""

import json
import shutil
import struct

import pytest
import safetensors
from helpers import assert_refused, cli, run_cli

NAME = "extra"


def tensor(dtype, shape, size):
    """Adds a tensor of so many bytes, after all others."""

    def add(header, data):
        offsets = [len(data), len(data) + size]
        header[NAME] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        return json.dumps(header), data + bytes(size)

    return add


def metadata(value):
    return lambda header, data: (json.dumps(header | {"__metadata__": value}), data)


def around(before, after):
    return lambda header, data: (before + json.dumps(header) + after, data)


@pytest.fixture
def rewrite(tiny, tmp_path):
    """Gives the bytes of the changed file, which is in tmp_path."""

    def write(change):
        shutil.copy(tiny() / "config.json", tmp_path)
        old = (tiny() / "model.safetensors").read_bytes()
        end = 8 + struct.unpack_from("<Q", old)[0]
        text, data = change(json.loads(old[8:end]), old[end:])
        new = struct.pack("<Q", len(text.encode())) + text.encode() + data
        (tmp_path / "model.safetensors").write_bytes(new)
        return new

    return write


VALID = {
    "a scalar": tensor("F32", [], 4),
    "no elements": tensor("BF16", [3, 0], 0),
    "4 bits": tensor("F4", [3, 2], 3),
    "6 bits": tensor("F6_E2M3", [4], 3),
    "no metadata": metadata(None),
    "empty metadata": metadata({}),
    "padding": around("", "   "),
}

INVALID = {
    "half a byte": (tensor("F4", [3], 2), NAME, "a whole number of bytes"),
    "too few bytes": (tensor("F32", [2], 4), NAME, "a range of 8 bytes"),
    "an unknown dtype": (tensor("F3", [8], 3), NAME, "F3"),
    "a fraction": (tensor("U8", [2.0], 2), NAME, "integers"),
    "a number in the metadata": (metadata({"step": 5}), "step", "expected a string"),
    "a list as the metadata": (metadata(["pt"]), "__metadata__", "expected an object"),
    "a byte-order mark": (around("\ufeff", ""), "byte-order mark"),
    "text after the header": (around("", " x"), "not valid JSON"),
    "zeros after the header": (around("", "\0\0"), "zero byte"),
    "bytes after the tensors": (lambda header, data: (json.dumps(header), data + b"0"), "too long"),
}


@pytest.mark.parametrize("case", VALID)
def test_both_accept(rewrite, tmp_path, case):
    assert safetensors.deserialize(rewrite(VALID[case]))
    assert "Format" in cli("inspect", tmp_path)


@pytest.mark.parametrize("case", INVALID)
def test_both_refuse(rewrite, tmp_path, case):
    change, *words = INVALID[case]
    data = rewrite(change)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    assert_refused(run_cli("inspect", tmp_path), "model.safetensors", *words)
