"""The example, built by an outside CMake project against the installed library."""

import os
import subprocess
from pathlib import Path

import moeq
import pytest
import torch

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


@pytest.mark.skipif("MOEQ_BUILD" not in os.environ, reason="MOEQ_BUILD names no CMake build")
def test_the_example_links_and_agrees_with_python(tiny, tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    for command in [
        ["--install", os.environ["MOEQ_BUILD"], "--prefix", prefix, "--component", "Unspecified"],
        ["-S", EXAMPLES, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ]:
        subprocess.run(["cmake", *command], check=True)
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
