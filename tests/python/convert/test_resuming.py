"""An interrupted run goes on where it stopped, to the bytes of an unbroken one."""

import os
import re
import resource
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from formats import WRITTEN
from helpers import COMMAND, assert_refused, cli, edited, run_cli
from interruption import interrupt, reporting_to
from moeq import _core
from moeq._calibration import calibrate
from tiny_models import write_text


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def bytes_written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def finishes_without_writing_again(command, whole):
    """All but the headers, the config and the side files is there already."""
    before = bytes_written()
    cli(*command)
    assert bytes_written() - before < sum(map(len, files_of(whole).values())) / 10
    assert files_of(command[2]) == files_of(whole)


@pytest.fixture
def source(tiny, tmp_path):
    return edited(tiny("ernie4_5_moe", hidden=256, size=128, tokenizer=True), tmp_path / "source")


@pytest.mark.parametrize("format_name", ["moeq", "compressed-tensors", "fastdeploy-unpermuted"])
def test_what_was_written_is_not_made_again(source, tmp_path, format_name):
    cli("quantize", source, tmp_path / "whole", "--format", format_name)
    command = ("quantize", source, tmp_path / "out", "--format", format_name)
    staged = interrupt(*command)
    assert_refused(run_cli("inspect", staged), "config.json")
    finishes_without_writing_again(command, tmp_path / "whole")
    assert not staged.exists()


def test_the_work_outlasts_a_growing_log_a_moved_source_and_a_target_made_since(source, tmp_path):
    cli("quantize", source, tmp_path / "whole")
    (source / "train.log").write_text("1")
    interrupt("quantize", source, tmp_path / "out")
    (source / "train.log").write_text("1, 2")
    (tmp_path / "out").mkdir()
    command = ("quantize", source.rename(tmp_path / "moved"), tmp_path / "out")
    finishes_without_writing_again(command, tmp_path / "whole")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("exists", [False, True])
def test_the_work_outlasts_a_target_that_is_taken_meanwhile(source, tmp_path, exists):
    target = tmp_path / "out"
    if exists:
        target.mkdir()

    def take(done, total):
        target.mkdir(exist_ok=True)
        (target / "tokenizer.json").write_text("someone's")

    with reporting_to(take):
        assert_refused(run_cli("quantize", source, target), "tokenizer.json", "stays in")
    assert (target / "tokenizer.json").read_text() == "someone's"
    (target / "tokenizer.json").unlink()
    cli("quantize", source, tmp_path / "whole")
    finishes_without_writing_again(("quantize", source, target), tmp_path / "whole")


def test_the_work_outlasts_a_kill_while_it_is_moved_into_the_target(source, tmp_path):
    cli("quantize", source, tmp_path / "whole")
    target = tmp_path / "out"
    staged = interrupt("quantize", source, target)
    target.mkdir()
    staged = staged.rename(target / ".moeq-partial")
    (staged / ".moving").mkdir()
    (staged / ".moving" / "model.safetensors").touch()
    (staged / "model.safetensors").rename(target / "model.safetensors")
    finishes_without_writing_again(("quantize", source, target), tmp_path / "whole")


@pytest.mark.parametrize("form", WRITTEN)
def test_the_work_outlasts_a_failed_write(source, tmp_path, form):
    cli("quantize", source, tmp_path / "whole", "--format", form)
    [shard] = (tmp_path / "whole").glob("*.safetensors")
    limit = shard.stat().st_size - 1

    command = ("quantize", source, tmp_path / "out", "--format", form)
    result = subprocess.run(
        [*COMMAND, *command],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert ".safetensors: cannot write" in result.stderr
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.glob(".*/config.json"))
    before = bytes_written()
    cli(*command)
    assert bytes_written() - before < limit
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_source_that_is_replaced_during_a_run_gives_no_output(source, tmp_path, name):
    def replace(done, total):
        (tmp_path / "newer").write_bytes((source / name).read_bytes())
        (tmp_path / "newer").replace(source / name)

    with reporting_to(replace):
        assert_refused(run_cli("quantize", source, tmp_path / "out"), name, "changed")
    assert not (tmp_path / "out").exists()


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
        # As `cp -p` does with a file of the same size and date.
        shard, before = source / "model.safetensors", (source / "model.safetensors").stat()
        shard.write_bytes((changed / shard.name).read_bytes())
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert shard.stat().st_size == before.st_size
    assert "started afresh" in run_cli("quantize", source, tmp_path / "out", *flags).err
    cli("quantize", source, tmp_path / "whole", *flags)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")


def test_a_refusal_keeps_the_work_of_an_earlier_run(source, tmp_path):
    shard = interrupt("quantize", source, tmp_path / "out") / "model.safetensors"
    before = shard.read_bytes()
    assert_refused(run_cli("quantize", source, tmp_path / "out", "--ignore", "slip"), "slip")
    assert shard.read_bytes() == before


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_calibration_goes_on_and_still_reports_every_layer(tiny, tmp_path, share):
    source = tiny(tokenizer=True)
    flags = ("--calibration", write_text(tmp_path / "text", torch.randint(96, (2, 64))), "--static")
    with mock.patch.object(calibrate, "_round_matrix", wraps=calibrate._round_matrix) as spy:
        whole = run_cli("quantize", source, tmp_path / "whole", *flags)
        matrices = spy.call_count
        interrupt("quantize", source, tmp_path / "out", *flags, share=share)
        assert (matrices < spy.call_count < 2 * matrices) == (share < 1)
        resumed = run_cli("quantize", source, tmp_path / "out", *flags)
        assert spy.call_count == 2 * matrices
    assert "layer 0: fewer than" in whole.err
    assert resumed.err == whole.err
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")


@pytest.mark.parametrize("file_format", ["moeq", "compressed-tensors"])
def test_a_refusal_in_calibration_says_what_stays(tiny, tmp_path, file_format):
    source, text = tiny(tokenizer=True), write_text(tmp_path / "text", torch.randint(96, (2, 64)))
    flags = ("--calibration", text, "--format", file_format, "--max-shard-size", "100KiB")
    flags += ("--scheme", "w8a8")
    cli("quantize", source, tmp_path / "whole", *flags)
    answers = [mock.DEFAULT] * 7 + [_core.Error("found NaN")]
    with mock.patch.object(
        calibrate, "_round_matrix", wraps=calibrate._round_matrix, side_effect=answers
    ):
        refused = run_cli("quantize", source, tmp_path / "out", *flags)
    assert_refused(refused, "found NaN. What is finished stays in")
    cli("quantize", source, tmp_path / "out", *flags)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")
