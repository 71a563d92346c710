"""Cuts the windows that `moeq eval` runs, and marks the tokens that count."""

import operator
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from moeq import _core
from moeq._calibration.records import Passage
from moeq._calibration.text import Sample, read_windows, start_tokens, text_of
from moeq._hf.pretrained import load_tokenizer

_WRITTEN_BY_THE_MODEL = ("content", "reasoning_content", "reasoning", "thinking")
_PLACEHOLDER = "\ue000"


@dataclass
class Window:
    tokens: torch.Tensor
    is_scored: torch.Tensor  # For each token but the first.


def whole(tokens: torch.Tensor) -> Window:
    return Window(tokens, torch.ones(len(tokens) - 1, dtype=torch.bool))


def common_start(first: Any, second: Any) -> int:
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


def _conversation(sample: Sample, line: int, chat: Passage, folder: Path, tokenizer: Any) -> Window:
    """An answer is what changes when its message does, and the token that ends its turn.

    Few templates mark their answers, and many lay out a turn differently once another follows.
    """

    def tokens_of(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    text = text_of(sample, line, chat, folder, tokenizer)
    tokens, messages = tokens_of(text), chat.messages or []
    is_answer = torch.zeros(len(tokens), dtype=torch.bool)
    for index, message in enumerate(messages):
        keys = [key for key in _WRITTEN_BY_THE_MODEL if message.get(key)]
        if message["role"] != "assistant" or not keys:
            continue
        changed = [*messages[:index], message | dict.fromkeys(keys, _PLACEHOLDER)]
        other = replace(chat, messages=changed + messages[index + 1 :])
        without = text_of(sample, line, other, folder, tokenizer)
        start = common_start(text, without)
        end = len(text) - common_start(text[::-1], without[::-1])
        if start < end:
            first = common_start(tokens, tokens_of(text[:start]))
            is_answer[first : len(tokens_of(text[:end])) + 1] = True
    start_token = start_tokens(tokenizer)
    if start_token and tokens[:1] != start_token:
        return Window(torch.tensor(start_token + tokens), is_answer)
    return Window(torch.tensor(tokens), is_answer[1:])


def _chat_windows(folder: Path, chats: Sample, length: int, max_tokens: int) -> Iterator[Window]:
    tokenizer = load_tokenizer(folder)
    for line, chat in random.Random(0).sample(chats.passages, len(chats.passages)):
        window = _conversation(chats, line, chat, folder, tokenizer)
        scored = window.is_scored[: min(length, max_tokens) - 1].nonzero()
        if len(scored):
            predictions = int(scored[-1]) + 1
            yield Window(window.tokens[: predictions + 1], window.is_scored[:predictions])
            max_tokens -= predictions + 1
        if max_tokens < 2 or (not len(scored) and window.is_scored[: length - 1].any()):
            return


def scored_windows(folder: Path, sample: Sample, length: int, max_tokens: int) -> list[Window]:
    """Each conversation is a window, of which the answers count. Of other text, all does."""
    chats, texts = (
        replace(sample, passages=[p for p in sample.passages if bool(p[1].messages) == is_chat])
        for is_chat in (True, False)
    )
    sizes = [sum(len(passage.text) for _, passage in part.passages) for part in (chats, texts)]
    windows: list[Window] = []
    if chats.passages:
        windows += _chat_windows(folder, chats, length, max(2, max_tokens * sizes[0] // sum(sizes)))
        if not windows:
            raise _core.Error(
                f"{sample.path}: found no answer of an assistant within the first "
                f"{min(length, max_tokens)} tokens of a conversation, expected some to score"
            )
        max_tokens -= sum(len(window.tokens) for window in windows)
    if not windows or (texts.passages and max_tokens > 1):
        windows += map(whole, read_windows(folder, texts, length, max_tokens))
    if not any(window.is_scored.any() for window in windows):
        raise _core.Error(f"{sample.path}: found windows of one token, expected at least two")
    return windows
