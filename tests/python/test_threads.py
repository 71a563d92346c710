"""Calls from several threads at once."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import moeq
import torch
from expert_files import HIDDEN, save_packed_layer
from helpers import random_inputs


def test_threads_share_a_layer_and_load_others_meanwhile(tmp_path, device):
    folder = save_packed_layer(tmp_path, 5)
    shared = moeq.load_experts(folder, device=device)
    batches = [random_inputs(1 + 7 * i, HIDDEN, 5, device=device) for i in range(24)]
    expected = [shared(*batch).cpu() for batch in batches]

    def call(index):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            experts = shared
            if index % 3 == 0:
                experts = moeq.load_experts(folder.with_name("float"), 0, device, "w4afp8")
            return [experts(*batches[index]).cpu() for _ in range(10)]

    with ThreadPoolExecutor(6) as pool:
        for outputs, wanted in zip(pool.map(call, range(24)), expected, strict=True):
            assert all(torch.equal(output, wanted) for output in outputs)
