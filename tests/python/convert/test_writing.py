"""`moeq quantize` as a process: what it writes, what it needs, and what a failure leaves."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import time

import moeq
import pytest
import torch
from formats import WRITTEN
from helpers import (
    COMMAND,
    assert_refused,
    cli,
    edited,
    inspect,
    run_cli,
)

GIB = 2**30


def test_experts_take_a_quarter_and_blocks_are_aligned(tiny, tmp_path):
    source = tiny(hidden=256, size=128)
    cli("quantize", source, tmp_path / "packed")
    share = inspect(tmp_path / "packed")["bytes"]["experts"] / inspect(source)["bytes"]["experts"]
    assert share == (4 + 16 / 128) / 16
    data = (tmp_path / "packed" / "model.safetensors").read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    entries = json.loads(data[8:start])
    offsets = [e["data_offsets"][0] for name, e in entries.items() if name.endswith(".packed")]
    assert {(start + offset) % 512 for offset in offsets} == {0}


@pytest.mark.parametrize(
    ("size", "flags", "block"), [(768, [], 128), (96, [], 32), (768, ["--hadamard", 256], 256)]
)
def test_the_hadamard_block_is_recorded(tiny, tmp_path, size, flags, block):
    cli("quantize", tiny(size=size), tmp_path / "packed", *flags)
    assert inspect(tmp_path / "packed")["layers"][0]["groups"][0]["hadamard_block"] == block


def test_the_bytes_do_not_depend_on_the_threads_and_need_no_pytorch(tiny, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from moeq._cli import main; sys.exit(main())"
    for threads in ("1", "5"):
        command = [sys.executable, "-c", code, "quantize", tiny(), tmp_path / threads]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": threads}, check=True)
    first, second = ((tmp_path / n / "model.safetensors").read_bytes() for n in ("1", "5"))
    assert first == second


def test_ignored_modules_stay_float(tiny, tmp_path):
    source = tiny("granitemoe")
    patterns = [
        r"re:.*layers\.0\.",
        "model.layers.1.block_sparse_moe.experts.2.up_proj",
    ]
    flags = [part for pattern in patterns for part in ("--ignore", pattern)]
    cli("quantize", source, tmp_path / "packed", *flags)

    first, second = (layer["groups"] for layer in inspect(tmp_path / "packed")["layers"])
    assert [(g["gate"], g["down"]) for g in first] == [("bf16", "bf16")]
    assert [(g["experts"], g["up"]) for g in second] == [
        ([0, 1, 3, 4, 5], "w4afp8 g128"),
        ([2], "bf16"),
    ]
    assert torch.equal(
        moeq.load_experts(tmp_path / "packed").blocks, moeq.load_experts(source).blocks
    )


def test_a_parent_module_stands_for_all_within_it_and_no_longer_name(tiny, tmp_path):
    parents = ["model.layers.0", "model.layers.1.mlp.experts.1", "model.layers.1.self_attn"]
    flags = [part for parent in parents for part in ("--ignore", parent)]
    cli("quantize", tiny(num_experts=12), tmp_path / "packed", "--dense", "w8a8", *flags)
    report = inspect(tmp_path / "packed")
    floats = [
        [g["experts"] for g in layer["groups"] if g["gate"] == g["up"] == g["down"] == "bf16"]
        for layer in report["layers"]
    ]
    assert floats == [[[*range(12)]], [[1]]]
    assert not report["linears"]


@pytest.mark.parametrize("form", WRITTEN)
@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_an_existing_target_is_left_alone(in_format, tmp_path, command, form):
    source = edited(in_format("float" if command == "quantize" else form), tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    before = {path: path.read_bytes() for path in source.iterdir()}
    for target in (source, source / "config.json", tmp_path / "link", source / "new" / ".."):
        assert_refused(run_cli(command, source, target, "--format", form), "already exists")
    assert {path: path.read_bytes() for path in source.iterdir()} == before
    (tmp_path / "empty").mkdir()
    cli(command, source, tmp_path / "empty", "--format", form)


@pytest.fixture(scope="module")
def large_source(tmp_path_factory):
    """4 GiB: one layer with a fused tensor of 2 GiB and one of 1 GiB, and 1 GiB of embeddings."""
    folder = tmp_path_factory.mktemp("large")
    config = {"model_type": "ernie4_5_moe", "num_hidden_layers": 1, "moe_layer_start_index": 0}
    sizes = {"moe_num_experts": 16, "hidden_size": 8192, "moe_intermediate_size": 4096}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    shapes = {
        "model.layers.0.mlp.experts.gate_up_proj": (16, 8192, 8192),
        "model.layers.0.mlp.experts.down_proj": (16, 8192, 4096),
        "model.embed_tokens.weight": (65536, 8192),
    }
    entries, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * torch.Size(shape).numel()
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    assert end == 4 * GIB
    text = json.dumps(entries).encode()
    chunk = torch.randn(2**23).bfloat16().view(torch.uint8).numpy().tobytes()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _ in range(end // len(chunk)):
            file.write(chunk)
    yield folder
    (folder / "model.safetensors").unlink()


def start_and_wait_for_output(source, target, *flags):
    # A shell's background job inherits Ctrl-C as ignored.
    process = subprocess.Popen(
        [*COMMAND, "quantize", source, target, *flags],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not list(target.parent.glob(".*/model*.safetensors")):
        assert process.poll() is None
        time.sleep(0.01)
    return process


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_that_loads(large_source, tmp_path, stop):
    process = start_and_wait_for_output(large_source, tmp_path / "packed")
    process.send_signal(stop)
    assert process.wait() == 130
    assert [path.name for path in tmp_path.iterdir()] in ([], [".packed.moeq-partial"])
    assert not list(tmp_path.glob("*/config.json"))


# FastDeploy's unpermuted form is the one that has to be transposed. The plain roundings save time.
@pytest.mark.parametrize(
    ("flags", "scale_bits"),
    [
        ([], 16),
        (["--format", "compressed-tensors", "--rounding", "minmax"], 16),
        (["--format", "fastdeploy-unpermuted", "--rounding", "fastdeploy"], 32),
    ],
)
def test_after_a_kill_4_gib_are_quantized_in_under_1_gib(large_source, tmp_path, flags, scale_bits):
    target = tmp_path / "packed"
    process = start_and_wait_for_output(large_source, target, *flags)
    assert_refused(run_cli("quantize", large_source, target), "another moeq")
    process.kill()
    process.wait()
    assert not target.exists()
    assert not list(tmp_path.glob("**/config.json"))

    # The peak of the new program alone: a child's rusage starts from its parent's size.
    code = (
        "import sys; from moeq._cli import main; assert main() == 0\n"
        "print(*(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
    )
    command = [sys.executable, "-c", code, "quantize", large_source, target, *flags]
    output = subprocess.check_output(command)
    assert int(output.split()[-1]) * 1024 < GIB
    assert list(tmp_path.iterdir()) == [target]
    # compressed-tensors adds the shape of each matrix.
    shapes = 48 * 16 * ("compressed-tensors" in flags)
    assert inspect(target)["bytes"]["experts"] == 3 * GIB * (4 + scale_bits / 128) / 16 + shapes
    shutil.rmtree(target)
