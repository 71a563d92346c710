"""Quantizes a model's routed experts with AutoRound, for accuracy.py."""

import tempfile
from pathlib import Path

import torch
import transformers
from auto_round import AutoRound

# The steps for each layer in the recipe that AutoRound recommends for 4 bits.
_STEPS = 200
# That recipe has 8 windows in a step, with which one core needs four hours.
_BATCH = 2


def tune(source: Path, target: Path, windows: torch.Tensor) -> None:
    """To int4 in groups of 128, with zero points."""
    with tempfile.TemporaryDirectory(dir=target.parent) as parent:
        AutoRound(
            transformers.AutoModelForCausalLM.from_pretrained(source),
            transformers.AutoTokenizer.from_pretrained(source),
            scheme="W4A16",
            sym=False,
            ignore_layers="self_attn,router",
            dataset=[{"input_ids": window[None]} for window in windows],
            nsamples=windows.shape[0],
            seqlen=windows.shape[1],
            iters=_STEPS,
            batch_size=_BATCH,
            # It would keep the step of the least loss, which is that of the easiest windows.
            not_use_best_mse=True,
            device_map="cpu",
            enable_torch_compile=True,
        ).quantize_and_save(parent, format="auto_round")
        (written,) = Path(parent).iterdir()
        written.rename(target)
