"""`moeq generate`."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from moeq import _core
from moeq._calibration.text import require_known_tokens
from moeq._hf.chat import encode_question
from moeq._hf.loading import load_model
from moeq._hf.pretrained import load_tokenizer
from moeq._parallel.ranks import ExpertParallel
from moeq._sources import find_checkpoint
from moeq._terminal import prose
from moeq._torch.devices import check_device, default_device

_FIRST_ROUND = 1024


class _Streamer(transformers.TextStreamer):
    def end(self) -> None:
        """Of one round. The next begins with all the text so far."""
        self.next_tokens_are_prompt = True

    def close(self) -> None:
        super().end()

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(prose(text), stream_end)


def _encode(folder: Path, tokenizer: Any, prompt: str, raw: bool, vocabulary: int) -> Any:
    if raw or tokenizer.chat_template is None:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    else:
        inputs = encode_question(folder, tokenizer, prompt)
    if inputs["input_ids"].numel() == 0:
        raise _core.Error("--prompt: found no tokens, expected some text")
    require_known_tokens(folder, inputs["input_ids"], vocabulary)
    return inputs["input_ids"]


@contextmanager
def _join_ranks(device: str | None) -> Iterator[tuple[torch.device, ExpertParallel | None]]:
    """Under torchrun, each process takes its own GPU and a share of the experts."""
    target = default_device() if device is None else check_device(device)
    if not dist.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
        yield target, None
        return
    if target.type == "cuda":
        if device not in (None, "cuda"):
            raise _core.Error(f"--device: found {device}, expected cpu or cuda under torchrun")
        target = check_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(target)
    dist.init_process_group("nccl" if target.type == "cuda" else "gloo")
    yield target, ExpertParallel()
    # Not after an error, when it could wait for ranks that are waiting for this one.
    dist.destroy_process_group()


@torch.inference_mode()
def continue_text(
    model: Any, tokenizer: Any, prompt: torch.Tensor, most: int, first_round: int, *, prints: bool
) -> int:
    """In rounds that double, each with a cache of its own. Gives the number of new tokens."""
    streamer = _Streamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    eos = model.generation_config.eos_token_id
    ends = torch.tensor([] if eos is None else eos, device=prompt.device)
    text, count, length = prompt, 0, first_round
    while count < most:
        wanted = min(most, count + length)
        text = model.generate(
            text,
            attention_mask=torch.ones_like(text),
            max_new_tokens=wanted - count,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            streamer=streamer if prints else None,
        )
        count, length = text.shape[1] - prompt.shape[1], 2 * length
        if count < wanted or (text[0, -1] == ends).any():
            break
    if prints:
        streamer.close()
    return count


def generate(
    source: str,
    prompt: str,
    *,
    device: str | None,
    quantization: str | None,
    max_new_tokens: int,
    raw: bool,
    decoding: str | None,
) -> None:
    """Prints the greedy continuation as it is made."""
    folder = find_checkpoint(source)
    with _join_ranks(device) as (target, parallel):
        decoding = decoding or ("graph" if target.type == "cuda" and parallel is None else "eager")
        model = load_model(folder, target, quantization, parallel=parallel, decoding=decoding)
        tokenizer = load_tokenizer(folder)
        vocabulary = model.config.get_text_config().vocab_size
        tokens = _encode(folder, tokenizer, prompt, raw, vocabulary).to(model.device)

        prints = parallel is None or dist.get_rank() == 0
        # Each step reads the whole of a static cache. A compiled layer is for one length of it.
        first_round = _FIRST_ROUND if decoding == "graph" else max_new_tokens
        start = time.perf_counter()
        count = continue_text(model, tokenizer, tokens, max_new_tokens, first_round, prints=prints)
        seconds = time.perf_counter() - start
        place = model.device if parallel is None else f"{dist.get_world_size()} x {target.type}"
        if prints:
            print(f"[{count} tokens in {seconds:.1f} s on {place}]", file=sys.stderr)
