"""What load_model makes of a text, against which every engine is held."""

import moeq
import torch
from helpers import cli

TOKENS = torch.randint(3, 96, (100,), generator=torch.Generator().manual_seed(0))


def quantized(source, *flags):
    cli("quantize", source, target := source.with_name("quantized"), *flags)
    return target


def expected_of(folder, quantization=None):
    model = moeq.load_model(folder, quantization=quantization, dtype=torch.float32)
    with torch.no_grad():
        return (
            model(TOKENS[None]).logits[0, :-1].log_softmax(dim=1).gather(1, TOKENS[1:, None])[:, 0]
        )


def assert_agrees(served, source, folder, quantization=None):
    """Roundings differ, and may tip a routing tie. Yet it must be far nearer to the quantized
    model than the float one is. A wrong shard, or vLLM's own float experts, would not be.
    """
    expected = expected_of(folder, quantization)
    distance = (served - expected).abs()
    loss = (expected_of(source) - expected).abs()
    print(f"median {distance.median():.4f}, mean {distance.mean():.4f}, loss {loss.median():.4f}")
    assert distance.median() < loss.median() / 3
    assert distance.mean() < loss.mean() / 2


def assert_answers_as_load_model(client, folder):
    messages = [{"role": "user", "content": "5 6 7"}]
    answer = client.chat.completions.create(
        model="model", messages=messages, max_tokens=3, temperature=0
    )
    model = moeq.load_model(folder, dtype=torch.float32)
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, do_sample=False)[0, 3:]
    assert answer.choices[0].message.content.split() == [*map(str, expected.tolist())]


def assert_knows_the_capital_of_france(client):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = client.chat.completions.create(
        model="model", messages=messages, max_tokens=12, temperature=0
    )
    assert "Paris" in answer.choices[0].message.content
