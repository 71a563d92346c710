"""Decoding inside vLLM, with its default torch.compile and CUDA graphs, on moeq and on its own.

The model has Qwen3-30B-A3B's size and random weights. The engines run in turn, and the largest
takes 62 GB of GPU memory. The work folder needs 20 GB.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import moeq
import torch
import transformers
from moeq._cli import main as command
from safetensors import safe_open
from safetensors.torch import load_file, save_file

BATCHES, PROMPT, STEPS, CHECKED_STEPS = (1, 32), 128, 256, 32
SIZES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
}
INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    "config_groups": {
        "experts": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128},
        }
    },
}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}

Decoded = tuple[list[int], list[float]]  # All tokens, and the log-probabilities of the new ones.
_engine: Any = None  # In each engine's process.


def randomize(model: torch.nn.Module) -> None:
    """Tokens must differ enough to spread over the experts, and the experts must count."""
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            # Codes of -7 to 7. With -8 they would have a mean, which makes all tokens alike.
            codes = parameter.data.view(torch.uint8).random_(1, 16)
            codes += torch.empty_like(codes).random_(1, 16) << 4
        elif "scale" in name:
            parameter.data.fill_(0.02 / 4.32)  # That is their deviation.
        elif "norm" in name:
            parameter.data.fill_(1)
        else:
            parameter.data.normal_(std=1 if "embed" in name else 0.002 if "attn" in name else 0.02)


def write_source(work: Path) -> None:
    config = transformers.Qwen3MoeConfig(**SIZES, num_hidden_layers=1)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.save_pretrained(work / "source")
    del model
    torch.cuda.empty_cache()


def write_packed(source: Path, work: Path, layers: int, flags: list[str]) -> Path:
    """Every layer is a copy of the source's one, in a file of its own."""
    work.mkdir()
    if command(["quantize", str(source), str(work / "layer"), *flags]):
        raise SystemExit(1)
    with safe_open(work / "layer" / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    tensors = load_file(work / "layer" / "model.safetensors")
    settings = json.loads((work / "layer" / "config.json").read_text())
    settings["num_hidden_layers"] = layers
    packing = settings["quantization_config"]
    packing["experts"] = {str(layer): packing["experts"]["0"] for layer in range(layers)}
    packing["linears"] = {
        name.replace(".layers.0.", f".layers.{layer}."): kind
        for name, kind in packing["linears"].items()
        for layer in range(layers)
    }

    folder = work / "packed"
    files: dict[str, str] = {}
    folder.mkdir()
    for layer in range(layers):
        names = {
            name.replace(".layers.0.", f".layers.{layer}."): name
            for name, tensor in tensors.items()
            if layer == 0 or (".layers." in name and tensor.numel())
        }
        checksums = {f"crc32c:{new}": metadata[f"crc32c:{old}"] for new, old in names.items()}
        path = folder / f"model-{layer}.safetensors"
        save_file({new: tensors[old] for new, old in names.items()}, path, checksums)
        files |= dict.fromkeys(names, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(settings))
    shutil.rmtree(work / "layer")
    return folder


def start(folder: Path, is_packed: bool, moe_backend: str = "auto") -> None:
    from vllm import LLM

    global _engine
    _engine = LLM(
        str(folder),
        load_format="auto" if is_packed else "dummy",
        skip_tokenizer_init=True,
        moe_backend=moe_backend,
        max_model_len=512,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=max(BATCHES) * PROMPT,
        kv_cache_memory_bytes=2 << 30,
        gpu_memory_utilization=0.1,
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": [*BATCHES]},
    )
    if not is_packed:
        _engine.apply_model(randomize)


def _generate(batch: int, steps: int, **settings: Any) -> Any:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": p} for p in torch.randint(9, 150000, (batch, PROMPT)).tolist()]
    greedy = SamplingParams(
        max_tokens=steps, ignore_eos=True, temperature=0, detokenize=False, **settings
    )
    return _engine.generate(prompts, greedy, use_tqdm=False)


def tokens_per_second(batch: int) -> float:
    """From the difference of a long answer and a short one, so that the prompt does not count."""

    def seconds(steps: int) -> float:
        begin = time.perf_counter()
        _generate(batch, steps)
        return time.perf_counter() - begin

    short, long = (min(seconds(steps) for _ in range(3)) for steps in (8, 8 + STEPS))
    return batch * STEPS / (long - short)


def decode(batch: int) -> Decoded:
    request = _generate(batch, CHECKED_STEPS, logprobs=0)[-1]
    [answer] = request.outputs
    chosen = [row[t].logprob for row, t in zip(answer.logprobs, answer.token_ids, strict=True)]
    return [*request.prompt_token_ids, *answer.token_ids], chosen


@torch.no_grad()
def distance(model: Any, decoded: Decoded) -> float:
    tokens = torch.tensor(decoded[0], device="cuda")
    rows = model(tokens[None]).logits[0, PROMPT - 1 : -1].float().log_softmax(dim=1)
    expected = rows.gather(1, tokens[PROMPT:, None])[:, 0].cpu()
    return float((expected - torch.tensor(decoded[1])).abs().median())


def check(folder: Path, answers: list[Decoded]) -> None:
    """Against load_model. The same without the experts shows that the check could fail."""
    model = moeq.load_model(folder, device="cuda")
    found = max(distance(model, answer) for answer in answers)
    for layer in model.model.layers:
        layer.mlp.experts.blocks.zero_()
    without = min(distance(model, answer) for answer in answers)
    print(
        f"Log-probabilities are {found:.3f} from load_model's, and {without:.3f} without experts."
    )
    if not found < without / 10:
        raise SystemExit(1)


def time_engine(engine: ProcessPoolExecutor) -> list[float]:
    return [engine.submit(tokens_per_second, batch).result() for batch in BATCHES]


def run_engine(folder: Path, is_packed: bool, moe_backend: str = "auto") -> list[float]:
    """In a process of its own, whose end frees the GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as engine:
        engine.submit(start, folder, is_packed, moe_backend).result()
        rates = time_engine(engine)
        answers = [engine.submit(decode, batch).result() for batch in BATCHES if is_packed]
    if answers:
        check(folder, answers)
        torch.cuda.empty_cache()
    return rates


def run_engines(work: Path, options: argparse.Namespace) -> Iterator[tuple[str, list[float]]]:
    config = transformers.Qwen3MoeConfig(**SIZES, num_hidden_layers=options.layers)
    config.save_pretrained(work / "bf16")
    yield "vLLM, bf16", run_engine(work / "bf16", False)
    config.quantization_config = INT4_EXPERTS
    config.save_pretrained(work / "int4")
    for backend in options.own:
        yield f"vLLM, int4 on {backend}", run_engine(work / "int4", False, backend)
    write_source(work)
    plain: dict[str, list[str]] = {"moeq, W4AFP8": []}
    dense = {f"moeq, with dense layers in {name}": ["--dense", name] for name in options.dense}
    for name, flags in (plain | dense).items():
        folder = write_packed(work / "source", work / "moeq", options.layers, flags)
        yield name, run_engine(folder, True)
        shutil.rmtree(work / "moeq")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--dense", nargs="+", default=[], help="schemes for the dense layers too")
    parser.add_argument("--own", nargs="+", default=[], help="vLLM's back ends for int4 experts")
    parser.add_argument("--layers", type=int, default=48)
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    print(f"{torch.cuda.get_device_name()}, tokens/s at the batch sizes {BATCHES}")
    with tempfile.TemporaryDirectory(dir=options.work) as work:
        first: list[float] = []
        for name, rates in run_engines(Path(work), options):
            first = first or rates
            cells = (f"{r:,.0f} ({r / base:.2f}x)" for r, base in zip(rates, first, strict=True))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
