"""The examples, built by an outside CMake project against the installed library."""

import os
import subprocess
from pathlib import Path

import moeq
import pytest
import torch
from expert_files import save_packed_layer

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    if "MOEQ_BUILD" not in os.environ:
        pytest.skip("MOEQ_BUILD names no CMake build")
    prefix, build = map(tmp_path_factory.mktemp, ("prefix", "build"))
    for command in [
        ["--install", os.environ["MOEQ_BUILD"], "--prefix", prefix, "--component", "Unspecified"],
        ["-S", EXAMPLES, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ]:
        subprocess.run(["cmake", *command], check=True)
    return build


def test_the_engines_shards_sum_to_pythons_layer(build, tmp_path):
    folder = save_packed_layer(tmp_path, 4, "--scheme", "w4a16", size=384)
    commands = [[build / "engine", folder, str(rank), "4"] for rank in range(4)]
    lines = [subprocess.check_output(command, text=True).split() for command in commands]
    experts = moeq.load_experts(folder)
    expected = experts(
        torch.arange(192.0).sin()[None], *map(torch.tensor, ([[0, 1]], [[0.75, 0.25]]))
    )
    assert sum(float(words[2]) for words in lines) == pytest.approx(float(expected[0, 0]), rel=1e-3)
    assert sorted(int(words[4]) for words in lines) == [0, *[len(experts.blocks) // 3] * 3]


def test_the_example_links_and_agrees_with_python(build, tiny, tmp_path):
    command = [build / "run_experts", tiny(), tmp_path / "packed", "1"]
    lines = subprocess.check_output(command, text=True).splitlines()

    x = torch.arange(2 * 192.0).sin().view(2, 192)
    ids, weights = torch.tensor([[0, 1], [1, 5]]), torch.tensor([[0.75, 0.25], [0.5, 0.5]])
    expected = moeq.load_experts(tmp_path / "packed", 1)(x, ids, weights)[:, :2]
    found = torch.tensor([[float(word) for word in line.split()[2:4]] for line in lines])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)

    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1
    assert "already exists" in again.stderr
