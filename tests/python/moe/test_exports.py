"""The shared library exports what include/moeq declares, and nothing else."""

import os
import re
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif("MOEQ_BUILD" not in os.environ, reason="MOEQ_BUILD names no CMake build")
def test_the_library_exports_its_api_alone():
    library = Path(os.environ["MOEQ_BUILD"]) / "src" / "libmoeq.so"
    listing = subprocess.check_output(["nm", "-DC", "--defined-only", library], text=True)
    names = {re.sub(r"[(\[].*", "", line.split(maxsplit=2)[2]) for line in listing.splitlines()}
    # Which of these there are is the compiler's choice.
    of_error = {name for name in names if re.fullmatch(r"(.* for )?moeq::Error(::.*)?", name)}
    methods = ("load", "quantize", "num_experts", "hidden_size", "workspace_bytes", "run")
    assert names - of_error == {
        "moeq::quantize_checkpoint",
        "moeq::convert_checkpoint",
        *(f"moeq::Experts::{name}" for name in methods),
    }
