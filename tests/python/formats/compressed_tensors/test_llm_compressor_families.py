"""The other families in fp16, with ragged sizes and shared experts; and moeq's own exports."""

import moeq
import pytest
import torch
from helpers import DATA, assert_equal_but_for_ties, cli, distance, inspect, read_tensors
from moeq._torch import ops
from safetensors.torch import load_file
from tiny_models import FAMILIES

FOLDERS = sorted((DATA / "llm-compressor").glob("*/"))
each_checkpoint = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def test_every_other_family_is_here():
    assert {folder.name.split("-")[0] for folder in FOLDERS} == set(FAMILIES) - {"qwen3_moe"}


@each_checkpoint
def test_the_reference_matches_the_package(folder):
    expected = load_file(folder / "expected.safetensors")
    experts = moeq.load_experts(folder, 1, backend="reference")
    y = experts(expected["x"].float(), expected["topk_ids"], expected["topk_weights"])
    assert_equal_but_for_ties(y, expected["routed_output"], 1e-5, 0.8)
    model = moeq.load_model(folder, backend="reference", dtype=torch.float32)
    assert_equal_but_for_ties(model(expected["input_ids"]).logits, expected["logits"], 1e-5, 0.25)


@each_checkpoint
def test_the_fast_kernels_match_the_package(folder, device):
    expected = load_file(folder / "expected.safetensors", device)
    experts = moeq.load_experts(folder, 1, device)
    inputs = expected["x"], expected["topk_ids"], expected["topk_weights"]
    # The bound of the CPU's int8 terms. The next one is that of all other kernels.
    assert distance(experts(*inputs), expected["routed_output"]) < 0.02
    y = ops.run(*inputs, *experts._weights(), experts._layout, False, without_terms=True)
    assert y.dtype == torch.float16
    assert distance(y, expected["routed_output"]) < (0.004 if "a16" in folder.name else 0.015)
    assert (
        moeq.load_model(folder, device).generate(expected["input_ids"], max_new_tokens=2).shape[1]
        > 8
    )


@each_checkpoint
def test_converting_there_and_back_changes_no_number(folder, tmp_path):
    cli("convert", folder, tmp_path / "packed")
    cli("convert", tmp_path / "packed", tmp_path / "back", "--format", "compressed-tensors")

    # Mixtral's experts may come back under their other names.
    def contents(path):
        return sorted(
            t.flatten().view(torch.uint8).numpy().tobytes() for t in read_tensors(path).values()
        )

    assert contents(tmp_path / "back") == contents(folder)
    assert inspect(tmp_path / "back")["layers"] == inspect(folder)["layers"]
    assert torch.equal(
        moeq.load_experts(tmp_path / "back", 1).blocks, moeq.load_experts(folder, 1).blocks
    )


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_moe", ["--scheme", "w4afp8"]),
        ("ernie4_5_moe", ["--scheme", "w8a8", "--dense", "fp8-block"]),
        ("deepseek_v3", ["--scheme", "fp8-block", "--dense", "w8a8"]),
        ("glm4_moe", ["--scheme", "w4a16-asym", "--dense", "fp8-channel"]),
        ("mixtral", ["--scheme", "w4a16", "--ignore", r"re:.*experts\.2\.w2"]),
        ("olmoe", ["--scheme", "w4a8", "--dense", "w4a16"]),
        ("granitemoe", ["--scheme", "fp8-channel"]),
    ],
)
def test_the_package_reads_what_moeq_writes(tiny, tmp_path, family, flags):
    pytest.importorskip("compressed_tensors")
    from library_model import library_model

    source = tiny(family, hidden=256, size=128)
    cli("quantize", source, tmp_path / "out", "--format", "compressed-tensors", *flags)
    scales = [
        t for name, t in read_tensors(tmp_path / "out").items() if name.endswith("weight_scale")
    ]
    assert all((scale > 0).all() for scale in scales)
    tokens = torch.arange(3, 19).view(8, 2)
    model = moeq.load_model(tmp_path / "out", backend="reference", dtype=torch.float32)
    expected = library_model(tmp_path / "out", source)(tokens).logits
    assert_equal_but_for_ties(model(tokens).logits, expected, 1e-5, 0.5)
