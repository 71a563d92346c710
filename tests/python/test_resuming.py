"""An interrupted run goes on where it stopped, to the bytes of an unbroken one."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from helpers import assert_refused, cli, edited, run_cli
from moeq import _calibrate, _cli
from tiny_models import write_text


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def interrupt(*arguments, share=1.0):
    """Ctrl-C comes once that share is written. Returns the staged folder."""

    def stop(done, total):
        if done >= share * total:
            raise KeyboardInterrupt

    with mock.patch.object(_cli, "progress_bar", contextmanager(lambda *_, **__: (yield stop))):
        result = run_cli(*arguments)
    assert (result.code, result.err) == (
        130,
        "moeq: interrupted; the same command goes on from here\n",
    )
    target = arguments[2]
    assert not target.exists()
    return target.with_name(f".{target.name}.moeq-partial")


def overwrite_unnoticed(path):
    """Every weight becomes NaN, which is refused if it is read again."""
    stat, data = path.stat(), path.read_bytes()
    path.write_bytes(data[: 8 + int.from_bytes(data[:8], "little")].ljust(len(data), b"\xff"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.fixture
def source(tiny, tmp_path):
    return edited(tiny("ernie4_5_moe", hidden=256, size=128, tokenizer=True), tmp_path / "source")


@pytest.mark.parametrize("format_name", ["moeq", "compressed-tensors", "fastdeploy-unpermuted"])
def test_what_was_written_is_not_made_again(source, tmp_path, format_name):
    cli("quantize", source, tmp_path / "whole", "--format", format_name)
    command = ("quantize", source, tmp_path / "out", "--format", format_name)
    staged = interrupt(*command)
    assert_refused(run_cli("inspect", staged), "config.json")
    overwrite_unnoticed(source / "model.safetensors")
    cli(*command)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")
    assert not staged.exists()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", lambda data: data[: len(data) // 2]),
        ("model.safetensors", lambda data: data[:60000] + bytes(4096) + data[64096:]),
        (".journal", lambda data: data[:-30]),
        (".journal", lambda data: data + b"\0\0\n{"),
        (".journal", lambda data: b""),
    ],
)
def test_what_a_crash_lost_is_made_again(source, tmp_path, name, damage):
    cli("quantize", source, tmp_path / "whole")
    path = interrupt("quantize", source, tmp_path / "out") / name
    path.write_bytes(damage(path.read_bytes()))
    cli("quantize", source, tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")


@pytest.mark.parametrize("flags", [(), ("--rounding", "minmax")])
def test_another_source_or_option_starts_afresh(source, tmp_path, flags):
    interrupt("quantize", source, tmp_path / "out")
    if not flags:
        changed = edited(source, tmp_path / "new", tensors=lambda t: [w.neg_() for w in t.values()])
        (changed / "model.safetensors").replace(source / "model.safetensors")
    assert "started afresh" in run_cli("quantize", source, tmp_path / "out", *flags).err
    cli("quantize", source, tmp_path / "whole", *flags)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")


def test_a_refusal_keeps_the_work_of_an_earlier_run(source, tmp_path):
    shard = interrupt("quantize", source, tmp_path / "out") / "model.safetensors"
    os.truncate(shard, 60000)
    overwrite_unnoticed(source / "model.safetensors")
    assert_refused(run_cli("quantize", source, tmp_path / "out"), "NaN")
    assert shard.stat().st_size >= 60000


def test_a_warning_of_the_first_run_is_not_lost(source, tmp_path):
    cli("quantize", source, tmp_path / "packed", "--hadamard", 1)
    command = ("convert", tmp_path / "packed", tmp_path / "out", "--format", "compressed-tensors")
    interrupt(*command)
    assert "some scales are negative" in run_cli(*command).err


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_calibration_goes_on_and_still_reports_every_layer(tiny, tmp_path, share):
    source = tiny(tokenizer=True)
    flags = ("--calibration", write_text(tmp_path / "text", torch.randint(96, (2, 64))), "--static")
    with mock.patch.object(_calibrate, "_round_matrix", wraps=_calibrate._round_matrix) as spy:
        whole = run_cli("quantize", source, tmp_path / "whole", *flags)
        matrices = spy.call_count
        interrupt("quantize", source, tmp_path / "out", *flags, share=share)
        assert (matrices < spy.call_count < 2 * matrices) == (share < 1)
        resumed = run_cli("quantize", source, tmp_path / "out", *flags)
        assert spy.call_count == 2 * matrices
    assert "layer 0: fewer than" in whole.err
    assert resumed.err == whole.err
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")
