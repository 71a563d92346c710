"""Tokens per second and memory of a whole random model, in bf16 and with W4AFP8 experts.

python benchmarks/whole_model.py RESULTS.json
"""

import argparse
import copy
import gc
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from moeq._bench.timing import release_cached_memory
from moeq._experts import quantize_experts
from moeq._hf.decoding import DECODINGS, decode_in_graphs
from moeq._hf.routers import adapt_routers
from moeq._torch.devices import check_device
from torch.nn.attention import SDPBackend, sdpa_kernel

_QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_TINY = _QWEN3_30B | {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 8,
    "num_experts": 16,
    "moe_intermediate_size": 128,
}

_DECODED_TOKENS = 24
_PREFILL_REPEATS = 3
# Not cuDNN, which makes a new plan for each length of the cache.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# 4-bit experts move the logits by a few percent, and wrong ones by about 20%.
_DISTANCE_BOUND = 0.12


def random_model(sizes: dict[str, Any], device: torch.device) -> Any:
    """All layers have copies of the same experts, so that one quantization serves them all."""
    config = transformers.Qwen3MoeConfig(**sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device).eval().requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    first_experts = model.model.layers[0].mlp.experts
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.fill_(1)
        elif ".experts." in name and ".layers.0." not in name:
            weight.copy_(first_experts.get_parameter(name.rpartition(".")[2]))
        elif "embed_tokens" in name:
            weight.normal_()
        else:
            # Undamped, attention makes all tokens alike, so that they choose the same experts, and
            # the experts amplify each rounding until the logits cannot be compared.
            damping = 2 * config.num_hidden_layers if "o_proj" in name or "down" in name else 1
            weight.normal_(std=(weight.shape[-1] * damping) ** -0.5)
    return model


def quantize(model: Any) -> None:
    plain = model.model.layers[0].mlp.experts
    experts = quantize_experts(plain.gate_up_proj.cpu(), plain.down_proj.cpu()).to(model.device)
    for layer in model.model.layers:
        layer.mlp.experts = copy.deepcopy(experts)
    adapt_routers(model)


def _last_logits(model: Any, tokens: torch.Tensor, cache: Any = None) -> torch.Tensor:
    logits: torch.Tensor = model(tokens, past_key_values=cache, logits_to_keep=1).logits
    return logits[:, 0]


# Each gives tokens per second, and may add other figures to `run`.


def _prefill(model: Any, prompts: torch.Tensor, run: dict[str, Any]) -> float:
    marks = []
    for _ in range(1 + _PREFILL_REPEATS):
        _last_logits(model, prompts).argmax().item()
        marks.append(time.perf_counter())
    return prompts.numel() / statistics.median(b - a for a, b in pairwise(marks))


class _Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then each token, on the CPU."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.marks.append(time.perf_counter())

    def end(self) -> None:
        pass


def _generate(decoding: str, model: Any, prompts: torch.Tensor, run: dict[str, Any]) -> float:
    """As `moeq generate` does. To decode, transformers takes the faster of its own experts."""
    if decoding != "eager":
        model = copy.copy(model)
        model.generation_config = copy.copy(model.generation_config)
        decode_in_graphs(model, compiles=decoding == "compile")
    stopwatch = _Stopwatch()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "decoding without")
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=_DECODED_TOKENS,
            do_sample=False,
            streamer=stopwatch,
        )
    steps = [b - a for a, b in pairwise(stopwatch.marks[1:])]
    run["seconds_to_start"] = sum(steps) - len(steps) * statistics.median(steps)
    return len(prompts) / statistics.median(steps)


@dataclass(frozen=True)
class _Task:
    name: str
    tokens_per_second: Callable[[Any, torch.Tensor, dict[str, Any]], float]
    prompts: torch.Tensor
    has_peer: bool = True


def _tasks(model: Any, prompt: int, context: int, batch_sizes: list[int]) -> list[_Task]:
    prompts = partial(torch.randint, model.config.vocab_size, device=model.device)
    tasks = [_Task(f"Prefill of {prompt} tokens", _prefill, prompts((1, prompt)))]
    for decoding in DECODINGS:
        compiles = decoding == "compile"
        for size in batch_sizes[:1] if compiles else batch_sizes:
            name, function = f"Decode, {decoding}, batch {size}", partial(_generate, decoding)
            tasks.append(_Task(name, function, prompts((size, context)), not compiles))
    return tasks


def _measure(model: Any, task: _Task, experts: str) -> dict[str, Any]:
    run: dict[str, Any] = {"task": task.name, "experts": experts}
    on_gpu = model.device.type == "cuda"
    gc.collect()
    if on_gpu:
        release_cached_memory()
        torch.cuda.reset_peak_memory_stats()
    try:
        run["tokens_per_second"] = task.tokens_per_second(model, task.prompts, run)
        run["peak_bytes"] = torch.cuda.max_memory_allocated() if on_gpu else None
    except RuntimeError as error:
        run["failure"] = " ".join(str(error).split())[:400]
    print(json.dumps(run), flush=True)
    return run


def _weight_bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def report(results: dict[str, Any]) -> str:
    def describe(run: dict[str, Any]) -> str:
        peak = f"{run['peak_bytes'] / 2**30:.1f}" if run["peak_bytes"] else "-"
        return f"{run['tokens_per_second']:,.1f} | {peak}"

    plain_size, size = (results["weight_bytes"][name] / 2**30 for name in ("bf16", "moeq"))
    lines = [
        f"{results['machine']}. Weights: {plain_size:.1f} GiB in bf16, {size:.1f} GiB with moeq. "
        f"Distance between their logits: {results['logit_distance']:.1%}.",
        "",
        "| Task | bf16, tokens/s | Peak GiB | moeq, tokens/s | Peak GiB | Ratio |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    timed = [run for run in results["runs"] if "failure" not in run]
    for ours in (run for run in timed if run["experts"] == "moeq"):
        theirs = [run for run in timed if run["task"] == ours["task"] and run is not ours]
        if not theirs:
            lines.append(f"| {ours['task']} | - | - | {describe(ours)} | - |")
            continue
        [plain] = theirs
        ratio = ours["tokens_per_second"] / plain["tokens_per_second"]
        cells = [ours["task"], describe(plain), describe(ours), f"{ratio:.2f}x"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, *(f"Failed: {failure}" for failure in _failures(results))])


def _failures(results: dict[str, Any]) -> list[str]:
    failed = [run for run in results["runs"] if "failure" in run]
    reasons = [f"{run['task']}, {run['experts']}: {run['failure']}" for run in failed]
    if not results["logit_distance"] <= _DISTANCE_BOUND:
        reasons.append(f"found logits that are not within {_DISTANCE_BOUND} of those in bf16")
    return reasons


@torch.no_grad()
@sdpa_kernel(_ATTENTION)
def compare(device: torch.device, tiny: bool, batch_sizes: list[int]) -> dict[str, Any]:
    torch.manual_seed(0)
    model = random_model(_TINY if tiny else _QWEN3_30B, device)
    model.set_experts_implementation("grouped_mm")
    tasks = _tasks(model, *((32, 8) if tiny else (4096, 512)), batch_sizes)

    plain_bytes, plain_logits = _weight_bytes(model), _last_logits(model, tasks[0].prompts).float()
    runs = [_measure(model, task, "bf16") for task in tasks if task.has_peer]
    quantize(model)
    logits = _last_logits(model, tasks[0].prompts)
    distance = float((logits - plain_logits).norm() / plain_logits.norm())
    runs += [_measure(model, task, "moeq") for task in tasks]
    return {
        "machine": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "weight_bytes": {"bf16": plain_bytes, "moeq": _weight_bytes(model)},
        "logit_distance": distance,
        "runs": runs,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16], help="for decoding")
    parser.add_argument("--tiny", action="store_true", help="a small model on the CPU, as a test")
    options = parser.parse_args()
    if min(options.batch) < 1:
        parser.error(f"--batch: found {min(options.batch)}, expected a positive integer")
    if not options.results.parent.is_dir():
        parser.error(f"found no folder {options.results.parent}")
    if not options.tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    results = compare(check_device("cpu" if options.tiny else "cuda"), options.tiny, options.batch)
    options.results.write_text(json.dumps(results, indent=1))
    print(f"\n{report(results)}")
    return 1 if _failures(results) else 0


if __name__ == "__main__":
    sys.exit(main())
