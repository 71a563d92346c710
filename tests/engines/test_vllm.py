"""A real vLLM on the CPU, against load_model. scripts/engines/test sets it up."""

import json
import sys
from pathlib import Path

import moeq
import pytest
import server
import torch
from all_families import random_model
from comparison import (
    TOKENS,
    assert_agrees,
    assert_answers_as_load_model,
    assert_knows_the_capital_of_france,
    expected_of,
    quantized,
)
from helpers import edited
from server import StartError
from tiny_models import save_tokenizer

EAGER = ("--enforce-eager",)
TENSOR_PARALLEL = ("--tensor-parallel-size", 2, *EAGER)
EXPERT_PARALLEL = ("--enable-expert-parallel", *TENSOR_PARALLEL)
AT_LOAD = ("--quantization", "moeq")
# Data parallelism needs these two, which vLLM has only for GPUs.
UNEVEN_COLLECTIVES = """
import wrapt

@wrapt.when_imported("vllm.distributed.device_communicators.cpu_communicator")
def complete(module):
    import torch
    import torch.distributed as dist

    def all_gatherv(self, tensors, dim, sizes):
        ranks = [None] * self.world_size
        dist.all_gather_object(ranks, [tensor.clone() for tensor in tensors], self.cpu_group)
        return [torch.cat(parts) for parts in zip(*ranks)]

    def reduce_scatterv(self, tensor, dim, sizes):
        dist.all_reduce(tensor, group=self.cpu_group)
        return tensor.split(sizes)[self.rank_in_group]

    module.CpuCommunicator.all_gatherv = all_gatherv
    module.CpuCommunicator.reduce_scatterv = reduce_scatterv
"""


# The cache of experts then lies in the host's memory, as in moeq's own tests.
AS_IF_ON_A_GPU = """
import wrapt

@wrapt.when_imported("moeq._torch.offload")
def pretend(module):
    module.free_bytes = lambda device: {free}
"""


def served_by(client):
    answer = client.completions.create(
        model="model", prompt=TOKENS.tolist(), max_tokens=1, extra_body={"prompt_logprobs": 0}
    )
    rows = answer.choices[0].prompt_logprobs[1:]
    return torch.tensor(
        [row[str(t)]["logprob"] for row, t in zip(rows, TOKENS[1:].tolist(), strict=True)]
    )


def serving(folder, *flags):
    small = ("--max-model-len", 128, "--max-num-seqs", 4, "--kv-cache-memory-bytes", 10**8)
    vllm = Path(sys.executable).with_name("vllm")
    return server.serving(vllm, "serve", folder, *small, "--gpu-memory-utilization", 0.1, *flags)


def in_fp32(folder, *flags):
    return serving(folder, "--dtype", "float32", *flags)


def test_a_packed_checkpoint_needs_no_flag(tiny):
    source = tiny("qwen3_moe")
    folder = quantized(source, "--dense", "w4a16")
    with in_fp32(folder, *EAGER) as client:
        assert_agrees(served_by(client), source, folder)
        assert_answers_as_load_model(client, folder)


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe", "deepseek_v3"])
@pytest.mark.parametrize("flags", [TENSOR_PARALLEL, EXPERT_PARALLEL], ids=["tp", "ep"])
def test_two_ranks_with_quantized_dense_layers(tiny, family, flags):
    """Three sections of hidden units make uneven shards, and the one key head is on both ranks."""
    source = tiny(family)
    folder = quantized(source, "--scheme", "w4a16", "--dense", "w4a16-asym")
    with in_fp32(folder, *flags) as client:
        assert_agrees(served_by(client), source, folder)


@pytest.mark.parametrize(
    ("family", "settings", "shared"),
    [
        ("glm4_moe", {}, 0),
        ("deepseek_v3", {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}, 1),
        ("ernie4_5_moe", {"moe_num_shared_experts": 2}, 2),
    ],
)
def test_the_top_k_and_a_shared_expert_are_moeqs(tiny, routed_choices, family, settings, shared):
    source = tiny(family, **settings)
    folder = quantized(source, "--scheme", "w4a16", *["--dense", "w4a16"] * (shared > 0))
    with in_fp32(folder, *EAGER) as client:
        assert_agrees(served_by(client), source, folder)
    assert routed_choices() == {shared}


@pytest.mark.parametrize(
    ("free", "settings", "flags"),
    [
        (10**6, {}, EAGER),
        (10**9, {"moeq_gpu_memory": "500KB", "moeq_cpu_assist": True}, EXPERT_PARALLEL),
    ],
    ids=["by default", "asked, on two ranks"],
)
def test_experts_that_do_not_fit_lie_behind_a_cache(tiny, at_start, free, settings, flags):
    at_start(AS_IF_ON_A_GPU.format(free=free))
    source = tiny("qwen3_moe")
    folder = quantized(source, "--scheme", "w4a16")
    with in_fp32(folder, "--additional-config", json.dumps(settings), *flags) as client:
        assert_agrees(served_by(client), source, folder)
        assert ("behind a cache" in client.log.read_text()) == (not settings)


def test_a_budget_for_the_gpu_is_refused_on_the_cpu(tiny):
    flags = "--additional-config", '{"moeq_gpu_memory": "1GiB"}', *EAGER
    with (
        pytest.raises(StartError, match="gpu_memory: found it with the CPU"),
        in_fp32(quantized(tiny("qwen3_moe")), *flags),
    ):
        pass


def test_data_parallel_ranks_share_the_experts(tiny, at_start, monkeypatch):
    at_start(UNEVEN_COLLECTIVES)
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "auto")
    monkeypatch.setenv("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")
    source = tiny("granitemoe")
    folder = quantized(source, "--scheme", "w4a16", "--dense", "w4a16-asym")
    with in_fp32(folder, "--data-parallel-size", 2, "--enable-expert-parallel", *EAGER) as client:
        assert_agrees(served_by(client), source, folder)


@pytest.mark.parametrize(
    ("family", "scheme", "flags"),
    [
        ("granitemoe", None, EAGER),
        ("glm4_moe", "w4a16", TENSOR_PARALLEL),
        ("qwen3_moe", "w4a16", ("--pipeline-parallel-size", 2, *EAGER)),
        ("mixtral", "w4a16", EAGER),
        ("ernie4_5_moe", "w4a16", EAGER),
    ],
)
def test_a_float_checkpoint_is_quantized_at_load(tiny, family, scheme, flags):
    source = tiny(family, size=128)
    settings = ("--additional-config", json.dumps({"moeq": scheme})) if scheme else ()
    with in_fp32(source, *AT_LOAD, *settings, *flags) as client:
        assert_agrees(served_by(client), source, source, scheme or "w4afp8")


@pytest.mark.parametrize(
    "family", ["gpt_oss", "qwen2_moe", "granitemoeshared", "dots1", "exaone_moe"]
)
def test_other_families(family, tmp_path):
    random_model(family).bfloat16().save_pretrained(source := tmp_path / "float")
    save_tokenizer(source)
    folder = quantized(source, "--scheme", "w4a16")
    with in_fp32(folder, *EAGER) as client:
        assert_agrees(served_by(client), source, folder)


def test_qwen3_5_in_bf16_which_its_linear_attention_needs(tmp_path):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    random_model("qwen3_5_moe_text", **heads).bfloat16().save_pretrained(
        source := tmp_path / "float"
    )
    save_tokenizer(source)
    folder = quantized(source, "--scheme", "w4a16")
    with serving(folder, *EAGER) as client:
        assert_agrees(served_by(client), source, folder)


def test_another_format_runs_compiled_with_a_float_projection(tiny):
    source = tiny("qwen3_moe")
    flags = ("--scheme", "w4a16", "--dense", "w4a16", "--ignore", "re:.*k_proj")
    folder = quantized(source, "--format", "compressed-tensors", *flags)
    with in_fp32(folder, *AT_LOAD) as client:
        assert_agrees(served_by(client), source, folder)


def test_a_float_checkpoint_is_left_alone_without_the_flag(tiny):
    source = tiny("qwen3_moe")
    with in_fp32(source, *EAGER) as client:
        assert (served_by(client) - expected_of(source)).abs().median() < 0.02


def test_a_damaged_float_tensor_stops_the_server(tiny, tmp_path):
    folder = edited(quantized(tiny("qwen3_moe")), tmp_path / "damaged")
    head = moeq.load_model(folder).lm_head.weight.detach().view(torch.uint8).numpy().tobytes()
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[data.index(head)] ^= 1
    (folder / "model.safetensors").write_bytes(data)
    with pytest.raises(StartError, match=r"lm_head\.weight: damaged"), serving(folder, *EAGER):
        pass


def test_an_unknown_version_is_refused_at_the_start(tiny, at_start):
    at_start(
        "import importlib.metadata as m; known = m.version\n"
        "m.version = lambda name: '0.37.0' if name == 'vllm' else known(name)"
    )
    with (
        pytest.raises(StartError, match=r"found vllm 0\.37\.0, expected 0\.36"),
        serving(quantized(tiny("qwen3_moe")), *EAGER),
    ):
        pass


def test_lora_is_refused_at_the_start(tiny):
    folder = quantized(tiny("qwen3_moe"))
    with (
        pytest.raises(StartError, match="found LoRA, which"),
        serving(folder, "--enable-lora", *EAGER),
    ):
        pass


@pytest.mark.hub
def test_the_trained_granite_answers(granite):
    with serving(granite, *AT_LOAD, *EAGER) as client:
        assert_knows_the_capital_of_france(client)
