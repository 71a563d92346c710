"""Calls from several threads at once."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import moeq
import pytest
import torch
from expert_files import HIDDEN, save_packed_layer
from helpers import random_experts, random_inputs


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


def test_models_of_different_dtypes_load_at_once(tiny):
    folder, tokens = tiny("olmoe", tie_word_embeddings=True), torch.tensor([[9, 4, 70, 2]])
    dtypes = [torch.float16, torch.bfloat16, torch.float32]

    def run(dtype):
        model = moeq.load_model(folder, quantization="w8a8", dtype=dtype)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert {parameter.dtype for parameter in model.parameters()} == {dtype}
        return model(tokens).logits

    expected = [run(dtype) for dtype in dtypes]
    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, pool.map(run, dtypes * 6), expected * 6))
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("work", ["call", "load", "quantize"])
def test_the_thread_setting_holds_in_a_new_thread(tmp_path, work, count):
    folder = save_packed_layer(tmp_path, 5)
    experts, inputs = moeq.load_experts(folder), random_inputs(20, HIDDEN, 5)
    weights = random_experts(5, 128, 128)
    call = {
        "call": lambda: experts(*inputs),
        "load": lambda: moeq.load_experts(folder),
        "quantize": lambda: moeq.quantize_experts(*weights),
    }[work]

    def started():
        """OpenMP keeps a thread's helpers for as long as that lives."""
        before = {*Path("/proc/self/task").iterdir()}
        call()
        return len({*Path("/proc/self/task").iterdir()} - before)

    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(started).result() == count - 1
    finally:
        torch.set_num_threads(usual)
