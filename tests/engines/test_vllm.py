"""A real vLLM on the CPU, against load_model. scripts/engines/test sets it up."""

import json

import moeq
import pytest
import torch
from helpers import cli, edited
from huggingface_hub import snapshot_download
from tiny_models import save_tiny_model, save_tokenizer
from vllm_server import StartError, serving

TOKENS = torch.randint(3, 96, (100,), generator=torch.Generator().manual_seed(0))
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
EAGER = ("--enforce-eager",)
TENSOR_PARALLEL = ("--tensor-parallel-size", 2, *EAGER)
EXPERT_PARALLEL = ("--enable-expert-parallel", *TENSOR_PARALLEL)
AT_LOAD = ("--quantization", "moeq")


@pytest.fixture
def tiny(tmp_path):
    def make(family, size=384, **options):
        folder = tmp_path / family
        sizes = {"hidden": 256, "size": size, "intermediate_size": 256, "num_attention_heads": 4}
        if family in ("granitemoe", "mixtral"):
            del sizes["intermediate_size"]
        if family in ("qwen3_moe", "glm4_moe"):
            sizes["head_dim"] = 64
        save_tiny_model(folder, family, max_position_embeddings=128, **sizes | options)
        save_tokenizer(folder, chat_template=TEMPLATE)
        return folder

    return make


def quantized(source, *flags):
    cli("quantize", source, target := source.with_name("quantized"), *flags)
    return target


def expected_of(folder, quantization=None):
    model = moeq.load_model(folder, quantization=quantization, dtype=torch.float32)
    with torch.no_grad():
        return (
            model(TOKENS[None]).logits[0, :-1].log_softmax(dim=1).gather(1, TOKENS[1:, None])[:, 0]
        )


def served_by(client):
    answer = client.completions.create(
        model="model", prompt=TOKENS.tolist(), max_tokens=1, extra_body={"prompt_logprobs": 0}
    )
    rows = answer.choices[0].prompt_logprobs[1:]
    return torch.tensor(
        [row[str(t)]["logprob"] for row, t in zip(rows, TOKENS[1:].tolist(), strict=True)]
    )


def assert_agrees(client, source, folder, quantization=None):
    """Roundings differ, and may tip a routing tie. Yet it must be far nearer to the quantized
    model than the float one is. A wrong shard, or vLLM's own float experts, would not be.
    """
    expected = expected_of(folder, quantization)
    distance = (served_by(client) - expected).abs()
    loss = (expected_of(source) - expected).abs()
    print(f"median {distance.median():.4f}, mean {distance.mean():.4f}, loss {loss.median():.4f}")
    assert distance.median() < loss.median() / 3
    assert distance.mean() < loss.mean() / 2


def in_fp32(folder, *flags):
    return serving(folder, "--dtype", "float32", *flags)


def test_a_packed_checkpoint_needs_no_flag(tiny):
    source = tiny("qwen3_moe")
    folder = quantized(source, "--dense", "w4a16")
    with in_fp32(folder, *EAGER) as client:
        assert_agrees(client, source, folder)
        messages = [{"role": "user", "content": "5 6 7"}]
        answer = client.chat.completions.create(
            model="model", messages=messages, max_tokens=3, temperature=0
        )
    model = moeq.load_model(folder, dtype=torch.float32)
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, do_sample=False)[0, 3:]
    assert answer.choices[0].message.content.split() == [*map(str, expected.tolist())]


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe", "granitemoe"])
@pytest.mark.parametrize("flags", [TENSOR_PARALLEL, EXPERT_PARALLEL], ids=["tp", "ep"])
def test_two_ranks_with_quantized_dense_layers(tiny, family, flags):
    """Three sections of hidden units make uneven shards, and the one key head is on both ranks."""
    source = tiny(family, attention_bias=family != "granitemoe")
    folder = quantized(source, "--scheme", "w4a16", "--dense", "w4a16-asym")
    with in_fp32(folder, *flags) as client:
        assert_agrees(client, source, folder)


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
        assert_agrees(client, source, source, scheme or "w4afp8")


def test_another_format_runs_compiled_with_a_float_projection(tiny):
    source = tiny("qwen3_moe")
    flags = ("--scheme", "w4a16", "--dense", "w4a16", "--ignore", "re:.*k_proj")
    folder = quantized(source, "--format", "compressed-tensors", *flags)
    with in_fp32(folder, *AT_LOAD) as client:
        assert_agrees(client, source, folder)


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


def test_lora_is_refused_at_the_start(tiny):
    folder = quantized(tiny("qwen3_moe"))
    with (
        pytest.raises(StartError, match="found LoRA, which"),
        serving(folder, "--enable-lora", *EAGER),
    ):
        pass


@pytest.mark.hub
def test_the_trained_granite_answers():
    folder = snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct")
    with serving(folder, *AT_LOAD, *EAGER) as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        answer = client.chat.completions.create(
            model="model", messages=messages, max_tokens=12, temperature=0
        )
    assert "Paris" in answer.choices[0].message.content
