"""`moeq generate`."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from moeq import _core
from moeq._cli.answering import Answerer, has_several_ranks
from moeq._hf.chat import Message
from moeq._parallel.ranks import ExpertParallel
from moeq._torch.cached import hit_rate
from moeq._torch.devices import check_device, given_or_default


@contextmanager
def _join_ranks(device: str | None) -> Iterator[tuple[torch.device, ExpertParallel | None]]:
    """Under torchrun, each process takes its own GPU and a share of the experts."""
    target = given_or_default(device)
    if not has_several_ranks():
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


def generate(options: argparse.Namespace) -> None:
    if options.raw and options.system is not None:
        options.parser.error("--system needs the chat template, which --raw leaves out")
    with _join_ranks(options.device) as (device, parallel):
        answerer = Answerer(options, device, parallel, is_greedy=True)
        has_template = answerer.tokenizer.chat_template is not None
        if options.raw or (not has_template and options.system is None):
            prompt = answerer.encode_raw(options.prompt)
        else:
            prompt = answerer.encode([Message("user", options.prompt)])
        start = time.perf_counter()
        count = len(answerer.answer(prompt, options.max_new_tokens))
        seconds = time.perf_counter() - start
        place = device if parallel is None else f"{dist.get_world_size()} x {device.type}"
        hits = "" if (rate := hit_rate(answerer.model)) is None else f", cache hit rate {rate:.0%}"
        if answerer.prints:
            print(f"[{count} tokens in {seconds:.1f} s on {place}{hits}]", file=sys.stderr)
