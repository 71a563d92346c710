"""A real SGLang on the CPU, against load_model. scripts/engines/test sets it up."""

import json
import sys

import pytest
import server
import torch
from comparison import (
    TOKENS,
    assert_agrees,
    assert_answers_as_load_model,
    assert_knows_the_capital_of_france,
    quantized,
)

TENSOR_PARALLEL = ("--tp", 2)
EXPERT_PARALLEL = (*TENSOR_PARALLEL, "--ep-size", 2)
AT_LOAD = ("--quantization", "moeq")
# Its balancer waits for a GPU and frees its cache, whatever the device.
WITHOUT_GPU = "import torch; torch.cuda.synchronize = torch.cuda.empty_cache = lambda *_: None"
# Its PyTorch attention cannot run the other form, which it would choose for a prompt.
ABSORBED_ATTENTION = """
import wrapt

@wrapt.when_imported("sglang.srt.models.deepseek_v2")
def absorb(module):
    method = module.AttnForwardMethod.MLA
    module.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: method
"""


@pytest.fixture(autouse=True)
def one_core_for_each_rank(request, monkeypatch):
    flags = getattr(request.node, "callspec", None) and request.node.callspec.params.get("flags")
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|1" if flags else "0")


def serving(folder, *flags):
    small = ("--max-total-tokens", 2048, "--context-length", 128, "--skip-server-warmup")
    plain = ("--device", "cpu", "--attention-backend", "torch_native", "--disable-overlap-schedule")
    launch = (sys.executable, "-m", "sglang.launch_server", "--model-path", folder)
    return server.serving(*launch, *small, *plain, *flags)


def in_fp32(folder, *flags):
    return serving(folder, "--dtype", "float32", *flags)


def served_by(client):
    answer = client.completions.create(
        model="model", prompt=TOKENS.tolist(), max_tokens=1, echo=True, logprobs=1
    )
    return torch.tensor(answer.choices[0].logprobs.token_logprobs[1 : len(TOKENS)])


def test_a_packed_checkpoint_needs_no_flag(tiny):
    source = tiny("qwen3_moe")
    folder = quantized(source, "--dense", "w4a16")
    with in_fp32(folder) as client:
        assert_agrees(served_by(client), source, folder)
        assert_answers_as_load_model(client, folder)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("glm4_moe", TENSOR_PARALLEL),
        ("glm4_moe", EXPERT_PARALLEL),
        ("granitemoe", TENSOR_PARALLEL),
        ("qwen3_moe", EXPERT_PARALLEL),
        ("qwen3_moe", ("--pp-size", 2)),
    ],
)
def test_two_ranks_with_quantized_dense_layers(tiny, family, flags):
    source = tiny(family, num_key_value_heads=2)  # On a CPU it would pad a single one.
    folder = quantized(source, "--scheme", "w4a16", "--dense", "w4a16-asym")
    with in_fp32(folder, *flags) as client:
        assert_agrees(served_by(client), source, folder)


@pytest.mark.parametrize("shared", [0, 1])
def test_the_top_k_and_a_shared_expert_are_moeqs(tiny, at_start, routed_choices, shared):
    at_start(ABSORBED_ATTENTION)
    source = tiny("deepseek_v3", n_group=3, topk_group=2, routed_scaling_factor=2.5)
    folder = quantized(source, "--scheme", "w4a16", *["--dense", "w4a16"] * shared)
    with in_fp32(folder, *["--enforce-shared-experts-fusion"] * shared) as client:
        assert_agrees(served_by(client), source, folder)
    assert routed_choices() == {shared}


def test_deepseek_absorbs_a_quantized_projection(tiny, at_start):
    at_start(ABSORBED_ATTENTION)
    source = tiny("deepseek_v3")
    folder = quantized(source, "--scheme", "w4a16", "--dense", "w4a16-asym")
    with in_fp32(folder) as client:
        assert_agrees(served_by(client), source, folder)


@pytest.mark.parametrize("flags", [EXPERT_PARALLEL])
def test_outputs_hold_while_its_balancer_moves_experts_of_two_schemes(tiny, flags, at_start):
    at_start(WITHOUT_GPU)
    source = tiny("qwen3_moe")
    folder = quantized(source, "--scheme", "w4a16", "--ignore", r"re:.*experts\.2\.")
    balancing = ("--enable-eplb", "--ep-num-redundant-experts", 2, "--disable-radix-cache")
    often = ("--eplb-rebalance-num-iterations", 2, "--expert-distribution-recorder-buffer-size", 2)
    with in_fp32(folder, *flags, *balancing, *often) as client:
        for _ in range(6):
            assert_agrees(served_by(client), source, folder)
        assert "rebalance end" in client.log.read_text()


def test_lora_is_refused_at_the_start(tiny):
    lora = ("--enable-lora", "--max-lora-rank", 8, "--lora-target-modules", "all")
    with (
        pytest.raises(server.StartError, match="found LoRA, which"),
        serving(quantized(tiny("qwen3_moe")), *lora),
    ):
        pass


def test_a_float_checkpoint_is_quantized_at_load(tiny):
    source = tiny("glm4_moe")
    settings = ("--json-model-override-args", json.dumps({"moeq": "w4a16"}))
    with in_fp32(source, *AT_LOAD, *settings) as client:
        assert_agrees(served_by(client), source, source, "w4a16")


@pytest.mark.hub
def test_the_trained_granite_answers(granite):
    with serving(granite, *AT_LOAD) as client:
        assert_knows_the_capital_of_france(client)
