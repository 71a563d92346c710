"""`moeq verify`."""

import json
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import torch
from helpers import assert_refused, cli, distance, edited, read_tensors, run_cli
from library_model import library_weights
from matplotlib.image import imread
from tiny_models import EXPERTS, FAMILIES

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@pytest.fixture(scope="module")
def packed(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify") / "packed"
    cli("quantize", tiny(), folder)
    return folder


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    """In a format that can do without checksums, so that a test may change its tensors."""
    folder = tmp_path_factory.mktemp("verify") / "exported"
    cli("quantize", tiny(), folder, "--scheme", "w8a8", "--format", "compressed-tensors")
    return folder


def report_of(folder, source):
    return json.loads(cli("verify", folder, "--against", source, "--json"))


def test_each_experts_error_is_that_of_its_documented_bytes(tiny, packed):
    plain, blocks, report = read_tensors(tiny()), read_tensors(packed), report_of(packed, tiny())
    assert len(report["experts"]) == 2 * EXPERTS
    for found in report["experts"]:
        name = f"model.layers.{found['layer']}.mlp.experts.{found['expert']}"
        gate_up, down = oracle.read_int4_block(blocks[f"{name}.packed"], 192, 160)
        matrices = (*gate_up.chunk(2), oracle.hadamard(down, 32))
        expected = [
            distance(matrix, plain[f"{name}.{projection}.weight"])
            for projection, matrix in zip(PROJECTIONS, matrices, strict=True)
        ]
        assert [found[projection] for projection in PROJECTIONS] == pytest.approx(expected, 1e-4)
        assert found["error"] == found[found["worst"]] == pytest.approx(max(expected), 1e-4)


def test_another_format_and_quantized_dense_layers_are_measured(tiny, tmp_path):
    flags = ["--scheme", "w8a8", "--dense", "fp8-channel", "--format", "compressed-tensors"]
    cli("quantize", tiny(), tmp_path / "out", *flags)
    report, name = report_of(tmp_path / "out", tiny()), "model.layers.1.mlp.experts.5.up_proj"
    expected = distance(
        library_weights(tmp_path / "out")[name], read_tensors(tiny())[f"{name}.weight"]
    )
    assert report["experts"][-1]["up_proj"] == pytest.approx(expected, 1e-4)
    for other in report["others"]:
        assert 0.02 < other["error"] < 0.03 if "_proj" in other["name"] else other["error"] == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_under_either_naming(tiny, tmp_path, family):
    cli("quantize", tiny(family), tmp_path / "packed")
    text = cli("verify", tmp_path / "packed", "--against", tiny(family, original_names=False))
    assert "as in the source, 0 not" in text


def test_swapped_experts_fail_and_show_in_the_list_and_the_heat_map(tiny, exported, tmp_path):
    def swap(tensors):
        first, second = (f"model.layers.1.mlp.experts.{expert}.up_proj.weight" for expert in (1, 4))
        tensors[first], tensors[second] = tensors[second], tensors[first]

    folder = edited(exported, tmp_path / "swapped", tensors=swap)
    result = run_cli("verify", folder, "--against", tiny(), "--heat-map")
    assert_refused(result, "layer 1, expert", "expected at most 10.00%", "past their limits: 2")
    lines = result.out.splitlines()
    worst = lines[lines.index("Worst experts") + 1 :][:3]
    assert ["past the limit" in line for line in worst] == [True, True, False]
    marks = [[mark == "!" for mark in line.split()[1]] for line in lines[-2:]]
    assert marks == [[False] * EXPERTS, [expert in (1, 4) for expert in range(EXPERTS)]]


def test_the_picture_is_pale_for_a_healthy_model_and_marks_a_broken_expert(
    tiny, exported, tmp_path
):
    def shares(folder):
        """Of the pixels left of the colour bar: the warm ones, and those past the limit."""
        picture = tmp_path / "errors.png"
        flags = ["--against", tiny(), "--weights-only", "--json", "--heat-map", picture]
        assert json.loads(run_cli("verify", folder, *flags).out)["experts"]
        pixels = torch.from_numpy(imread(picture))[:, :780]
        warm = pixels[..., 0] > pixels[..., 2] + 0.1
        return float(warm.float().mean()), float((warm & (pixels[..., 1] == 0)).float().mean())

    def spoil(tensors):
        tensors["model.layers.1.mlp.experts.4.up_proj.weight"].zero_()

    assert shares(exported) == (0, 0)
    warm, past = shares(edited(exported, tmp_path / "spoilt", tensors=spoil))
    assert 0.5 / (2 * EXPERTS) < past <= warm < 1 / (2 * EXPERTS)


def test_the_text_map_has_a_fixed_scale_and_may_come_before_the_checkpoint(tiny, packed):
    lines = cli("verify", "--heat-map", packed, "--against", tiny()).splitlines()
    assert {*"".join(line.split()[1] for line in lines[-2:])} == {"2"}


def test_a_picture_without_a_place_is_refused_before_the_work(tmp_path):
    flags = ["verify", "absent", "--against", "absent"]
    assert_refused(run_cli(*flags, "--heat-map", tmp_path / "no" / "a.png"), "a.png")
    assert_refused(run_cli(*flags, "--heat-map=a.jpg"), ".png")


def test_the_threshold_decides_the_exit_status(tiny, packed):
    worst = max(expert["error"] for expert in report_of(packed, tiny())["experts"])
    command = ["verify", packed, "--against", tiny(), "--threshold"]
    assert run_cli(*command, worst * 1.001).code == 0
    assert_refused(run_cli(*command, worst * 0.9999), "past their limits: 1")
    assert_refused(run_cli(*command, "15"), "such as 0.15")
    assert_refused(run_cli("verify", packed, "--threshold", 0.1), "needs --against")


def test_a_flipped_bit_is_found_without_a_source_or_pytorch(packed, tmp_path):
    assert "tensors have none" not in cli("verify", packed)
    path = edited(packed, tmp_path / "flipped") / "model.safetensors"
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    code = "import sys; sys.modules['torch'] = None; from moeq._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "verify", path.parent]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "checksum" in result.stderr


@pytest.mark.parametrize("module", ["mlp.experts.2", "self_attn.o_proj"])
def test_a_block_is_read_once_and_its_checksum_is_checked(tiny, tmp_path, module):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    cli("quantize", tiny(size=768), tmp_path / "packed", "--dense", "w8a8")
    path = tmp_path / "packed" / "model.safetensors"
    data = bytearray(path.read_bytes())
    before = bytes_read()
    cli("verify", path.parent)
    assert 1 < (bytes_read() - before) / len(data) < 1.3

    start = 8 + int.from_bytes(data[:8], "little")
    name = f"model.layers.1.{module}.packed"
    data[start + json.loads(data[8:start])[name]["data_offsets"][0]] ^= 1
    path.write_bytes(data)
    assert_refused(run_cli("verify", path.parent), name, "checksum")


NORM = "model.layers.1.self_attn.q_norm.weight"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors[NORM].mul_(1.02), [NORM, "expected at most 0.50%"]),
        (lambda tensors: tensors[NORM].fill_(torch.inf), [NORM, "NaN or Inf"]),
        (lambda tensors: tensors.pop(NORM), [NORM, "missing"]),
        (lambda tensors: tensors.update({NORM: torch.ones(3)}), [NORM, "[3]"]),
        (
            lambda tensors: tensors.update(stray=torch.ones(3)),
            ["stray", "only those of the source"],
        ),
    ],
)
def test_every_other_tensor_is_accounted_for(tiny, exported, tmp_path, change, words):
    folder = edited(exported, tmp_path / "changed", tensors=change)
    assert_refused(run_cli("verify", folder, "--against", tiny()), *words)


def test_another_model_is_no_source(tiny, packed):
    assert_refused(run_cli("verify", packed, "--against", tiny(size=96)), "192 x 160", "192 x 96")
