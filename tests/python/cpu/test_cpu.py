"""The user's choice of CPU kernels and threads."""

import os
import subprocess
import sys

import moeq
import torch
from expert_files import save_packed_layer
from helpers import random_experts, random_inputs


def test_the_environment_forces_kernels_or_is_refused(tmp_path):
    folder = save_packed_layer(tmp_path, 2)

    def inspect(kernels):
        command = [sys.executable, "-m", "moeq", "inspect", folder]
        environment = os.environ | {"MOEQ_CPU_KERNELS": kernels}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "portable float, as declared" in inspect("portable").stdout
    refused = inspect("sse")
    assert refused.returncode != 0
    assert "MOEQ_CPU_KERNELS: found 'sse', expected" in refused.stderr


def test_the_number_of_threads_changes_no_bit():
    experts = moeq.quantize_experts(*random_experts(5, 256, 192))
    inputs, threads = random_inputs(150, 256, 5, dtype=torch.float32), torch.get_num_threads()
    expected = experts(*inputs)
    try:
        for count in (1, 7):
            torch.set_num_threads(count)
            assert torch.equal(experts(*inputs), expected)
    finally:
        torch.set_num_threads(threads)


# On one core, it prints the number of threads that are not Python's.
_COUNT_THREADS = """
import os, sys, threading
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import moeq._cli
moeq._cli.main(["quantize", *sys.argv[1:]])
print(len(os.listdir("/proc/self/task")) - threading.active_count())
"""


def test_threads_follow_the_affinity_and_the_users_count(tmp_path):
    source = save_packed_layer(tmp_path, 2).with_name("float")
    plain = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    for added, environment in ((0, plain), (2, plain | {"OMP_NUM_THREADS": "3"})):
        command = [sys.executable, "-c", _COUNT_THREADS, source, tmp_path / str(added)]
        output = subprocess.check_output(command, env=environment, text=True)
        assert int(output.split()[-1]) == added
