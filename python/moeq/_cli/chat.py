"""`moeq chat`."""

import argparse
import importlib
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from moeq import _core
from moeq._cli import values
from moeq._cli.answering import Answerer, has_ended, has_several_ranks
from moeq._hf.chat import Message
from moeq._hf.pretrained import within_context
from moeq._terminal import warn
from moeq._torch.devices import given_or_default

_GREETING = (
    "/clear forgets the conversation, and /exit or Ctrl-D ends it. Ctrl-C stops an answer. "
    "A line that ends in \\ goes on."
)


def _messages(is_typed: bool) -> Iterator[str]:
    lines: list[str] = []
    with suppress(EOFError):
        while True:
            line = input(("... " if lines else ">>> ") if is_typed else "").removesuffix("\r")
            lines.append(line.removesuffix("\\").removeprefix("\ufeff"))
            if not line.endswith("\\"):
                yield "\n".join(lines)
                lines.clear()
    yield "\n".join(lines)


@contextmanager
def _stopped_by_ctrl_c(is_typed: bool) -> Iterator[threading.Event]:
    stop, before = threading.Event(), signal.getsignal(signal.SIGINT)
    if is_typed:
        signal.signal(signal.SIGINT, lambda *_: stop.set())
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, before)


class _Conversation:
    def __init__(self, answerer: Answerer, most: int) -> None:
        self._answerer, self._most = answerer, most
        self._context = within_context(answerer.model.config.get_text_config(), sys.maxsize)
        self.history: list[Message] = []

    def _prompt_for(self, question: Message) -> torch.Tensor:
        """Forgets the oldest turns, until there is room for a fair answer."""
        longest = self._context - min(self._most, self._context // 4)
        for forgotten in range(0, len(self.history) + 1, 2):
            prompt = self._answerer.encode([*self.history[forgotten:], question])
            if prompt.shape[1] <= longest:
                break
        if prompt.shape[1] >= self._context:
            raise _core.Error(
                f"found a message of {prompt.shape[1]} tokens, expected fewer than the model's "
                f"context of {self._context}"
            )
        if forgotten:
            warn(f"forgot {forgotten} old messages, to stay within {self._context} tokens")
            del self.history[:forgotten]
        return prompt

    def answer(self, text: str, is_typed: bool) -> None:
        answerer, question = self._answerer, Message("user", values.utf8(text))
        prompt = self._prompt_for(question)
        most = min(self._most, self._context - prompt.shape[1])
        with _stopped_by_ctrl_c(is_typed) as stop:
            tokens = answerer.answer(prompt, most, stop)
        if len(tokens) == most and not has_ended(answerer.model, tokens):
            warn(f"the answer was cut off after {most} tokens")
        words: Any = answerer.tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        self.history += [question, Message("assistant", words)]


def chat(options: argparse.Namespace) -> None:
    if has_several_ranks():
        raise _core.Error("found several ranks, expected one: they cannot share the terminal")
    answerer = Answerer(options, given_or_default(options.device), is_greedy=False)
    answerer.encode([Message("user", "Hello!")])  # A missing template is refused before a question.
    conversation = _Conversation(answerer, options.max_new_tokens)
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):  # It gives input() editing keys. Some builds of Python lack it.
            importlib.import_module("readline")
        print(_GREETING, file=sys.stderr)
    for text in _messages(is_typed):
        if text.strip() == "/exit":
            return
        try:
            if text.strip() == "/clear":
                conversation.history.clear()
            elif text.strip():
                conversation.answer(text, is_typed)
        except (_core.Error, argparse.ArgumentTypeError) as error:
            # A person can try again. A script must learn that an answer is missing.
            if not is_typed:
                raise _core.Error(f"standard input: {error}") from None
            warn(error)
