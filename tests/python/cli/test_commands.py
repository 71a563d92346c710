"""inspect, bench and generate."""

import json
import re

import pytest
import torch
from helpers import assert_refused, cli, edited, run_cli
from moeq._torch.modules import Experts

TRAINED_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_inspect_shows_schemes_sizes_and_kernels(tiny, tmp_path):
    cli(
        "quantize",
        tiny(),
        tmp_path / "packed",
        "--ignore",
        r"re:.*1\.mlp\.experts\.3\.",
        "--dense",
        "w8a8",
    )
    text = cli("inspect", tmp_path / "packed")
    for line in [
        "Format: moeq, version 1",
        "  experts 0-5: gate and up w4afp8 g128; down w4afp8 g128 hadamard32",
        "  experts 3: bf16  (differs)",
        "  2 x q_proj: w8a8 channel",
        "    Hopper (sm90 kernels): FP8 tensor cores",
        "    other GPUs (sm80 kernels): fp16 tensor cores",
    ]:
        assert line in text.splitlines()


def test_bench_reports_time_floor_and_ratio(device):
    flags = ["--device", device, "--model", "256,128,8,2", "--tokens", 1, 40]
    lines = cli("bench", *flags).splitlines()
    assert len(lines) == 5
    assert "of the floor" in lines[-1]
    assert "x PyTorch bf16" in lines[-1]
    cells = json.loads(cli("bench", *flags, "--scheme", "w8a8", "--json"))["cells"]
    assert [(cell["scheme"], cell["tokens"]) for cell in cells] == [("w8a8", 1), ("w8a8", 40)]


def test_bench_covers_the_dense_kernel(device):
    report = json.loads(
        cli("bench", "--device", device, "--model", "dense", "--tokens", 1, "--json")
    )
    assert [cell["model"] for cell in report["cells"]] == ["7168x2048", "4096x8192"]


def test_bench_refuses_to_time_a_wrong_result(monkeypatch):
    monkeypatch.setattr(Experts, "forward", lambda self, x, ids, weights: x)
    result = run_cli("bench", "--device", "cpu", "--model", "128,128,4,2", "--tokens", 2)
    assert_refused(result, "from the reference")


def test_bench_refuses_a_result_that_does_not_repeat(monkeypatch):
    forward = Experts.forward

    def wobbling(self, *inputs):
        y = forward(self, *inputs)
        return y + y * torch.randint_like(y, 2) / 128

    monkeypatch.setattr(Experts, "forward", wobbling)
    result = run_cli("bench", "--device", "cpu", "--model", "128,128,4,2", "--tokens", 2)
    assert_refused(result, "expected the same bits")


def test_bench_looks_for_cliffs_without_the_baseline(device):
    flags = ["--cliffs", "--no-baseline", "--no-stages", "--device", device, "--tokens", 3]
    lines = cli("bench", *flags, "--model", "192,64,8,2").splitlines()
    assert [line.split()[2:4] for line in lines[2:4]] == [["uniform", "3"], ["zipf", "3"]]
    assert "of the floor" in lines[-1]
    assert "PyTorch" not in lines[-1]


def test_bench_reports_the_host_time_with_and_without_the_operator(device):
    report = json.loads(cli("bench", "--device", device, "--model", "host", "--json"))
    assert {"experts", "experts by the operator", "linear"} < report["host_microseconds"].keys()


def test_quantize_names_a_scheme_only_if_all_experts_have_it(tiny, tmp_path):
    assert cli("quantize", tiny(), tmp_path / "all").endswith("; w4afp8 g128 hadamard32\n")
    ignored = cli("quantize", tiny(), tmp_path / "some", "--ignore", r"re:.*experts\.3\.")
    assert ignored.endswith("; several schemes\n")


def test_progress_in_a_log_is_plain_lines(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("moeq._progress._SECONDS_BETWEEN_LINES", 1e-9)
    source = tiny(tokenizer=True)
    written = run_cli("quantize", source, tmp_path, "--max-shard-size", "100KB").err
    loaded = run_cli("generate", source, "--prompt", "5", "--max-new-tokens", 1).err
    assert len(re.findall(r"^Writing: \d+% after \S+, \S+ to go$", written, re.M)) > 2
    assert "Loading weights: " in loaded
    assert all(
        line and line.isascii() and line.isprintable()
        for line in (written + loaded).split("\n")[:-1]
    )


def test_generate_needs_a_tokenizer(tiny):
    result = run_cli("generate", tiny(), "--prompt", "Hello")
    assert result.code == 1
    assert "found no tokenizer" in result.err.splitlines()[-1]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_tokenizer_that_transformers_cannot_parse_is_named(tiny, tmp_path, name):
    source = edited(tiny(tokenizer=True), tmp_path / "source")
    (source / name).write_text((source / name).read_text(), "utf-8-sig")
    result = run_cli("generate", source, "--prompt", "5")
    assert result.code == 1
    assert re.search(f"{source}: .*tokenizer.*BOM", result.err.splitlines()[-1])


@pytest.mark.hub
def test_the_quantized_trained_model_answers(tmp_path):
    cli("quantize", TRAINED_MODEL, tmp_path / "packed")
    prompt = "What is the capital of France?"
    assert "Paris" in cli(
        "generate", tmp_path / "packed", "--prompt", prompt, "--max-new-tokens", 16
    )
    (tmp_path / "packed" / "model.safetensors").unlink()
