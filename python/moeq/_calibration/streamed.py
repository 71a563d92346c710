"""Runs a checkpoint of any size and family in fp32, reading each weight once for all batches.

Each batch goes through transformers' own model, in a coroutine that stops at every layer's experts.
When all have stopped there, whoever drives them computes those experts for all their tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from greenlet import getcurrent, greenlet

from moeq import _core
from moeq._calibration.declared import Call, run_experts
from moeq._calibration.stand_ins import StandIns
from moeq._calibration.text import Sample, read_windows, require_known_tokens
from moeq._hf.chat import greeting_tokens
from moeq._hf.loading import build_quietly
from moeq._hf.pretrained import load_tokenizer, within_context
from moeq._hf.quantizer import Loading

# The tokens of one call of a layer, which bound the memory of attention.
BATCH_TOKENS = 8192


class _Lane(greenlet):
    """One batch's way through the model."""


def _stop(call: Call | None) -> Any:
    """At experts, or with None at the output head. It returns what the driver answers."""
    lane = getcurrent()
    return lane.parent.switch(call) if isinstance(lane, _Lane) and lane.parent else None


class StreamedModel:
    def __init__(self, folder: Path, device: torch.device, *, as_stored: bool) -> None:
        """`as_stored` leaves in float what the checkpoint's settings would quantize at load."""
        self.folder, self.device = folder, device
        self.checkpoint = _core.Model(folder, None)
        if as_stored:
            self.checkpoint.keep_as_stored()
        self.stand_ins = StandIns(folder, self.checkpoint, device)
        inventory = self.checkpoint.inventory()
        self.model = build_quietly(
            Loading(folder, self.checkpoint, inventory, stand_ins=self.stand_ins),
            device,
            dtype=torch.float32,
            generation_config=transformers.GenerationConfig(),
        )
        self.stand_ins.is_built = True
        self.config = self.model.config.get_text_config()
        for config in (self.model.config, self.config):
            for key in ("output_router_logits", "output_hidden_states", "output_attentions"):
                if getattr(config, key, False):
                    setattr(config, key, False)
        self.model.get_output_embeddings().register_forward_pre_hook(lambda *_: _stop(None))

    def longest(self, length: int) -> int:
        return within_context(self.config, length)

    def windows(self, text: Path | Sample, length: int, max_tokens: int) -> torch.Tensor:
        return read_windows(self.folder, text, self.longest(length), max_tokens)

    def greeting(self) -> torch.Tensor:
        """One window of a short chat, which is empty if the model has no chat template."""
        tokens = greeting_tokens(self.folder, load_tokenizer(self.folder))
        return torch.tensor([tokens[: self.longest(len(tokens))]], dtype=torch.int64)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        require_known_tokens(self.folder, batch, self.config.vocab_size)
        logits: torch.Tensor = self.model(input_ids=batch.to(self.device), use_cache=False).logits
        return logits

    def experts(self, call: Call) -> torch.Tensor:
        return run_experts(self.checkpoint, call)

    def logits(
        self, batches: Sequence[torch.Tensor], advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[torch.Tensor]:
        """Those of each batch. `advance` is told of the tokens that have passed a layer."""
        run = Run(self, batches)
        call = run.go_on()
        while call:
            call = run.go_on(self.experts(call))
            advance(sum(batch.numel() for batch in batches))
        yield from run.logits()


class Run:
    def __init__(self, model: StreamedModel, batches: Sequence[torch.Tensor]) -> None:
        self._stand_ins = model.stand_ins
        self._stand_ins.run_experts = _stop
        self._lanes = [_Lane(partial(model.forward, batch)) for batch in batches]
        self._tokens: list[int] = []

    def go_on(self, y: torch.Tensor | None = None) -> Call | None:
        """Takes the output of the last call. Gives the next call, or None if there is no other."""
        if y is None:
            calls = [lane.switch() for lane in self._lanes]
        else:
            parts = zip(self._lanes, y.split(self._tokens), strict=True)
            calls = [lane.switch(part) for lane, part in parts]
        self._stand_ins.let_go()
        if calls[0] is None:
            return None
        self._tokens = [len(call.x) for call in calls]
        inputs = zip(*((call.x, call.ids, call.weights) for call in calls), strict=True)
        return Call(calls[0].layer, *map(torch.cat, inputs))

    def logits(self) -> Iterator[torch.Tensor]:
        """One batch at a time, since they are large."""
        for lane in self._lanes:
            yield lane.switch(None)
        self._stand_ins.let_go()
