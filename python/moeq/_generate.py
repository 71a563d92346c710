"""`moeq generate`."""

import sys
import time
from typing import Any

import torch
import transformers

from moeq import _core
from moeq._modules import default_device
from moeq._sources import find_checkpoint
from moeq._transformers import load_model, load_tokenizer


def _encode(tokenizer: Any, prompt: str, raw: bool) -> Any:
    if raw or tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )


def generate(
    source: str,
    prompt: str,
    *,
    device: str | None,
    quantization: str | None,
    max_new_tokens: int,
    raw: bool,
) -> None:
    """Prints the greedy continuation as it is made."""
    folder = find_checkpoint(source)
    model = load_model(folder, device or default_device(), quantization)
    tokenizer = load_tokenizer(folder)
    inputs = _encode(tokenizer, prompt, raw).to(model.device)
    if inputs["input_ids"].numel() == 0:
        raise _core.Error("--prompt: found no tokens, expected some text")

    streamer = transformers.TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    start = time.perf_counter()
    with torch.inference_mode():
        output = model.generate(
            **inputs, max_new_tokens=max_new_tokens, do_sample=False, streamer=streamer
        )
    seconds = time.perf_counter() - start
    count = output.shape[1] - inputs["input_ids"].shape[1]
    print(f"[{count} tokens in {seconds:.1f} s on {model.device}]", file=sys.stderr)
