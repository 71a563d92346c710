"""What only a GPU can show: graphs, streams, large offsets, and a model of real size."""

import moeq
import pytest
import torch
import transformers
from helpers import random_experts, random_inputs, worst_row

pytestmark = pytest.mark.gpu


def test_a_graph_of_a_new_token_count_replays_other_routings():
    experts = moeq.quantize_experts(*random_experts(16, 512, 256), device="cuda")
    static = random_inputs(37, 512, 16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(experts(*static), *static[1:])
    for skew in (1, 4, 100):
        x, ids, weights = random_inputs(37, 512, 16, device="cuda")
        for target, source in zip(static, (x, ids // skew, weights), strict=True):
            target.copy_(source)
        graph.replay()
        assert torch.equal(y, experts(experts(*static), *static[1:]))


def test_calls_are_ordered_on_the_callers_streams():
    experts = moeq.quantize_experts(*random_experts(16, 512, 256), device="cuda")
    x, ids, weights = random_inputs(300, 512, 16, device="cuda")
    expected = experts(x, ids, weights)
    torch.cuda.synchronize()
    outputs = []
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            late = torch.zeros_like(x)
            torch.cuda._sleep(50_000_000)
            outputs += [experts(late.copy_(x), ids, weights) for _ in range(10)]
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected) for y in outputs)


@pytest.mark.parametrize("scheme", ["w4afp8", "w8a8", "w4a16", "fp8-block"])
def test_fp32_gives_the_16_bit_result_before_its_rounding(scheme):
    experts = moeq.quantize_experts(*random_experts(3, 203, 96), scheme, "cuda")
    x, ids, weights = random_inputs(333, 203, 3, top_k=1, device="cuda")
    ids[5] = -1
    wide, narrow = experts(x.float(), ids, weights), experts(x, ids, weights)
    if scheme in ("w4a16", "fp8-block"):
        assert torch.equal(wide.bfloat16(), narrow)
    else:
        # Down's output is rounded before the token's scale is applied, and again after it.
        torch.testing.assert_close(narrow.float(), wide, rtol=2**-7, atol=0)


@pytest.mark.parametrize("scheme", ["w4afp8", "w8a8", "w4a16", "fp8-block"])
def test_large_calls_repeat_bit_for_bit(scheme):
    """A stage that is refilled too early spoils a few values in one of many such calls."""
    experts = moeq.quantize_experts(*random_experts(8, 4096, 1536), scheme, "cuda")
    inputs = random_inputs(16384, 4096, 8, top_k=4, device="cuda")
    first = experts(*inputs)
    assert all(torch.equal(experts(*inputs), first) for _ in range(200))


def test_a_tensor_on_another_device_is_named():
    experts = moeq.quantize_experts(*random_experts(4, 128, 128), device="cuda")
    x, ids, weights = random_inputs(3, 128, 4, device="cuda")
    with pytest.raises(moeq.Error, match="topk_ids: found it on cpu, expected cuda:0"):
        experts(x, ids.cpu(), weights)
    with pytest.raises(moeq.Error, match="x: found it on cuda:0, expected cpu"):
        experts.cpu()(x, ids, weights)


@pytest.mark.parametrize("scheme", ["w4afp8", "w4a16"])
def test_offsets_past_two_to_the_31(scheme):
    weights = random_experts(8, 7168, 128)
    x = torch.randn(38_000, 7168, dtype=torch.bfloat16, device="cuda")
    x[0] = x[-1]
    ids = torch.arange(8, device="cuda").repeat(38_000, 1)
    factors = torch.full(ids.shape, 0.125, device="cuda")
    y = moeq.quantize_experts(*weights, scheme, "cuda")(x, ids, factors)
    assert torch.equal(y[0], y[-1])
    reference = moeq.quantize_experts(*weights, scheme, "cuda", backend="reference")
    assert worst_row(y[::1999], reference(x[::1999], ids[::1999], factors[::1999])) < 0.03


def test_a_model_with_layers_of_qwen3_30bs_size_generates(tmp_path):
    # These are the configuration class's defaults.
    config = transformers.Qwen3MoeConfig(num_hidden_layers=2, vocab_size=4096)
    assert (config.hidden_size, config.moe_intermediate_size, config.num_experts) == (
        2048,
        768,
        128,
    )
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
            tmp_path
        )
    model = moeq.load_model(tmp_path, "cuda", quantization="w4afp8")

    calls = []
    experts = model.model.layers[1].mlp.experts
    experts.register_forward_hook(lambda _, inputs, y: calls.append((inputs, y)))
    prompt = torch.randint(4096, (2, 20), device="cuda")
    assert model.generate(prompt, max_new_tokens=8, do_sample=False).shape == (2, 28)

    assert len(calls) == 8
    reference = moeq.load_experts(tmp_path, 1, quantization="w4afp8", backend="reference")
    assert torch.equal(reference.blocks, experts.blocks.cpu())
    for inputs, y in calls:
        assert worst_row(y, reference(*(tensor.cpu() for tensor in inputs))) < 0.03
