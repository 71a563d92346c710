"""What `moeq generate` and `moeq chat` share: a loaded model that prints its answer as it goes."""

import argparse
import os
import secrets
import threading
from typing import Any

import torch
import torch.distributed as dist
import transformers

from moeq import _core
from moeq._calibration.text import require_known_tokens
from moeq._cli.options import place_of
from moeq._hf.chat import Message, encode_conversation
from moeq._hf.loading import load_model
from moeq._hf.pretrained import load_tokenizer
from moeq._parallel.ranks import ExpertParallel
from moeq._sources import find_checkpoint, whole_model
from moeq._terminal import prose

_FIRST_ROUND = 1024


class _Streamer(transformers.TextStreamer):
    def end(self) -> None:
        """Of one round. The next begins with all the text so far."""
        self.next_tokens_are_prompt = True

    def close(self) -> None:
        super().end()

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(prose(text), stream_end)


def has_ended(model: Any, tokens: torch.Tensor) -> bool:
    eos = model.generation_config.eos_token_id
    return bool((tokens[-1] == tokens.new_tensor([] if eos is None else eos)).any())


@torch.inference_mode()
def continue_text(
    model: Any,
    tokenizer: Any,
    prompt: torch.Tensor,
    most: int,
    first_round: int,
    *,
    prints: bool,
    **settings: Any,
) -> torch.Tensor:
    """In rounds that double, each with a cache of its own. Gives the new tokens."""
    streamer = _Streamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    text, count, length = prompt, 0, first_round
    while count < most:
        wanted = min(most, count + length)
        text = model.generate(
            text,
            attention_mask=torch.ones_like(text),
            max_new_tokens=wanted - count,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            streamer=streamer if prints else None,
            **settings,
        )
        count, length = text.shape[1] - prompt.shape[1], 2 * length
        if count < wanted or has_ended(model, text[0]):
            break
    if prints:
        streamer.close()
    return text[0, prompt.shape[1] :]


def _sampling(options: argparse.Namespace, otherwise: dict[str, Any]) -> dict[str, Any]:
    if options.temperature == 0:
        return {"do_sample": False}
    given = {key: getattr(options, key) for key in ("temperature", "top_p", "top_k")}
    given = {key: value for key, value in given.items() if value is not None}
    return {"do_sample": True, **given} if given else otherwise


def has_several_ranks() -> bool:
    return dist.is_torchelastic_launched() and os.environ["WORLD_SIZE"] != "1"


def _seed_all_ranks(seed: int | None) -> None:
    """They must draw the same tokens."""
    shared = [secrets.randbits(32) if seed is None else seed]
    if dist.is_initialized():
        dist.broadcast_object_list(shared)
    torch.manual_seed(shared[0])


class Answerer:
    def __init__(
        self,
        options: argparse.Namespace,
        device: torch.device,
        parallel: ExpertParallel | None = None,
        *,
        is_greedy: bool,
    ) -> None:
        """`is_greedy` holds where the options say nothing of sampling."""
        judge = whole_model(options.quantization)
        self.folder = find_checkpoint(options.source, place_of(options), judge)
        is_one_gpu = device.type == "cuda" and parallel is None
        self._decoding = options.decoding or ("graph" if is_one_gpu else "eager")
        self.model = load_model(
            self.folder,
            device,
            options.quantization,
            parallel=parallel,
            decoding=self._decoding,
            gpu_memory=options.gpu_memory,
            cpu_assist=options.cpu_assist,
            fuse_shared_experts=is_one_gpu,
        )
        self.tokenizer = load_tokenizer(self.folder)
        self.prints = parallel is None or dist.get_rank() == 0
        self._settings = _sampling(options, {"do_sample": False} if is_greedy else {})
        self._system = [] if options.system is None else [Message("system", options.system)]
        _seed_all_ranks(options.seed)

    def encode(self, messages: list[Message]) -> torch.Tensor:
        return self._checked(
            encode_conversation(self.folder, self.tokenizer, self._system + messages)
        )

    def encode_raw(self, text: str) -> torch.Tensor:
        return self._checked(self.tokenizer(text, return_tensors="pt")["input_ids"])

    def _checked(self, tokens: torch.Tensor) -> torch.Tensor:
        if tokens.numel() == 0:
            raise _core.Error("--prompt: found no tokens, expected some text")
        require_known_tokens(self.folder, tokens, self.model.config.get_text_config().vocab_size)
        return tokens.to(self.model.device)

    def answer(
        self, prompt: torch.Tensor, most: int, stop: threading.Event | None = None
    ) -> torch.Tensor:
        """With `stop` it is one of many answers, and ends early if that is set."""
        settings = dict(self._settings)
        if stop is not None:
            settings["stopping_criteria"] = transformers.StoppingCriteriaList(
                [lambda text, _, **__: text.new_full((1,), stop.is_set(), dtype=torch.bool)]
            )
        # A compiled layer is for one length of the cache, so that should seldom change.
        is_static = self.model.generation_config.cache_implementation == "static"
        if stop is not None and is_static and self._decoding == "compile":
            settings["max_cache_len"] = 1 << (prompt.shape[1] + most - 1).bit_length()
        # Each step reads the whole of a static cache.
        first_round = _FIRST_ROUND if self._decoding == "graph" else most
        return continue_text(
            self.model, self.tokenizer, prompt, most, first_round, prints=self.prints, **settings
        )
