"""Times a whole MoE block of GLM-4's family: its router, its experts and its shared expert.

The shared expert runs after the others as in transformers, beside them on another stream as in
vLLM, or among them.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import moeq
import torch
import transformers
from moeq._bench.timing import time_calls

GPU = torch.device("cuda")
# Hidden size, expert size and top k.
MODELS = {"glm-4.5-air": (4096, 1408, 8), "qwen3-next-80b": (2048, 512, 10)}
BOUND = 2 * 0.04  # Each side may be as far from the reference as docs/schemes.md says for FP8.
DENSE = {"bf16": None, "w4afp8": "w4afp8"}


def write_source(folder: Path, hidden: int, size: int, top_k: int) -> None:
    config = transformers.Glm4MoeConfig(
        vocab_size=256,
        hidden_size=hidden,
        moe_intermediate_size=size,
        n_routed_experts=128,
        num_experts_per_tok=top_k,
        num_hidden_layers=1,
        first_k_dense_replace=0,
        num_attention_heads=8,
        num_mtp_layers=0,
    )
    with GPU:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def beside(block: Any, stream: torch.cuda.Stream, x: torch.Tensor) -> torch.Tensor:
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        shared: torch.Tensor = block.shared_experts(x)
    _, weights, ids = block.gate(x)
    routed: torch.Tensor = block.experts(x[0], ids, weights)
    torch.cuda.current_stream().wait_stream(stream)
    return shared + routed


@torch.no_grad()
def row(own: Any, fused: Any, tokens: int) -> list[float]:
    shape = 16 if tokens <= 16 else 2, 1, tokens, own.experts.hidden_size
    inputs = torch.randn(shape, device=GPU, dtype=torch.bfloat16)
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    ways = own, partial(beside, own, stream), fused
    timings = [time_calls([partial(way, x) for x in inputs], GPU) for way in ways]
    expected = timings[0].output.float()
    for timing in timings[1:]:
        worst = ((timing.output - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
        if not worst < BOUND:
            raise SystemExit(f"{tokens} tokens: a row is {worst:.3f} from the family's block")
    return [timing.microseconds for timing in timings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 8192])
    options = parser.parse_args()
    print("| Model | Shared expert | Tokens | After | Beside | Among |\n|---|---|--:|--:|--:|--:|")
    for name, sizes in MODELS.items():
        with tempfile.TemporaryDirectory(dir=options.work) as work:
            write_source(source := Path(work, "source"), *sizes)
            for scheme, dense in DENSE.items():
                moeq.quantize(source, folder := Path(work, scheme), dense=dense)
                own, fused = (
                    moeq.load_model(folder, GPU, fuse_shared_experts=fuses).model.layers[0].mlp
                    for fuses in (False, True)
                )
                for tokens in options.tokens:
                    times = " | ".join(f"{each:,.1f}" for each in row(own, fused, tokens))
                    print(f"| {name} | {scheme} | {tokens} | {times} |", flush=True)


if __name__ == "__main__":
    main()
