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
    declared = {
        "": "quantize_checkpoint convert_checkpoint map_ids plan_placement",
        "StoredLayer::": "schemes bytes",
        "Checkpoint::": "Checkpoint config num_experts expert_layers quantized_linears "
        "float_tensors experts linear read_tensor",
        "Experts::": "load quantize num_experts hidden_size workspace_bytes run block update",
        "Linear::": "load in_features out_features workspace_bytes run",
    }
    assert names - of_error == {
        f"moeq::{scope}{name}" for scope, members in declared.items() for name in members.split()
    }
