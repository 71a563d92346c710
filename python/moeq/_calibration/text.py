"""Samples a file of text or records, and cuts the windows that calibration and evaluation run."""

import hashlib
import heapq
import io
import json
import os
import random
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TextIO

from moeq import _core
from moeq._calibration.json_stream import JsonStream
from moeq._calibration.records import Passage, is_message, passage_of
from moeq._hf.chat import conversation_text

if TYPE_CHECKING:
    import torch

# Tokenizing takes a hundred times a text's size in memory, so a longer text is sampled first.
_MAX_CHARACTERS = 2**22
_CHARACTERS_PER_TOKEN = 16
_EXCERPTS = 64
_CHUNK = 2**18

_RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson")
_RECORD_START = re.compile(r'(\s*\[){0,2}\s*\{\s*"')


@dataclass
class Sample:
    """All that is used of a file. It is read once, so later changes to the file do not count."""

    path: Path
    passages: list[tuple[int, Passage]]  # With their lines.
    is_plain: bool

    def digest(self) -> str:
        contents = [vars(passage) for _, passage in self.passages]
        return hashlib.sha256(json.dumps([self.is_plain, contents]).encode()).hexdigest()


def character_limit(max_tokens: int) -> int:
    return max(_MAX_CHARACTERS, _CHARACTERS_PER_TOKEN * max_tokens)


@contextmanager
def _open_unchanging(path: Path) -> Iterator[TextIO]:
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)

        def state() -> tuple[int, int, int]:
            stat = os.fstat(file.fileno())
            return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

        before = state()
        try:
            yield stack.enter_context(io.TextIOWrapper(file, "utf-8-sig"))
        except UnicodeDecodeError:
            raise _core.Error(f"{path}: found another encoding, expected UTF-8 text") from None
        if state() != before:
            raise _core.Error(
                f"{path}: found that it changed while it was read, expected no change"
            )


def _excerpts(file: TextIO, limit: int) -> str:
    """The whole text, or so many characters from evenly spaced places."""
    size = sum(map(len, iter(partial(file.read, _CHUNK), "")))
    file.seek(0)
    if size <= limit:
        return file.read(size)
    excerpts, position = [], 0
    for start in (index * size // _EXCERPTS for index in range(_EXCERPTS)):
        for skipped in range(position, start, _CHUNK):
            file.read(min(_CHUNK, start - skipped))
        excerpts.append(file.read(limit // _EXCERPTS))
        position = start + limit // _EXCERPTS
    return "\n".join(excerpts)


def _draw_records(path: Path, file: TextIO, limit: int) -> list[tuple[int, Passage]]:
    """All of them, or enough for the limit. Every n-th would miss a source that takes turns."""
    lots, size = random.Random(0), 0
    drawn: list[tuple[float, int, int, int, Passage]] = []
    for index, (line, record) in enumerate(JsonStream(path, file).records(is_message)):
        try:
            passage = passage_of(record)
        except _core.Error as error:
            raise _core.Error(f"{path}: line {line}: {error}") from None
        if not passage.text:
            continue
        # Messages bring more than their words, and even the shortest text takes memory.
        cost = len(repr(passage)) if passage.messages else len(passage.text) + _CHARACTERS_PER_TOKEN
        heapq.heappush(drawn, (lots.random(), index, cost, line, passage))
        size += cost
        while size - drawn[0][2] >= limit:
            size -= heapq.heappop(drawn)[2]
    return [(line, passage) for *_, line, passage in sorted(drawn, key=lambda entry: entry[1])]


def read_sample(path: Path, max_tokens: int) -> Sample:
    limit = character_limit(max_tokens)
    with _open_unchanging(path) as file:
        has_records = path.suffix.lower() in _RECORD_SUFFIXES or _RECORD_START.match(
            file.read(4096)
        )
        file.seek(0)
        if has_records:
            return Sample(path, _draw_records(path, file, limit), is_plain=False)
        return Sample(path, [(1, Passage(_excerpts(file, limit)))], is_plain=True)


def text_of(sample: Sample, line: int, passage: Passage, folder: Path, tokenizer: Any) -> str:
    try:
        text = passage.text
        if passage.messages:
            tools = passage.tools or None
            # Tables hold the tools' schemas as a string.
            tools = (json.loads(tools) or None) if isinstance(tools, str) else tools
            text = conversation_text(folder, tokenizer, passage.messages, tools)
        text.encode()  # JSON can escape half of a surrogate pair, which no tokenizer takes.
    except ValueError as error:
        raise _core.Error(f"{sample.path}: line {line}: {error}") from None
    return text


def start_tokens(tokenizer: Any) -> list[int]:
    """A model that was trained with a start token behaves oddly without one, and with two."""
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def read_windows(folder: Path, text: Path | Sample, length: int, max_tokens: int) -> "torch.Tensor":
    """[windows, length] tokens, evenly spread over the file. A shorter text is one window."""
    # Only here, since `quantize` takes its sample before PyTorch is needed.
    import torch

    from moeq._hf.pretrained import load_tokenizer

    sample = text if isinstance(text, Sample) else read_sample(text, max_tokens)
    tokenizer = load_tokenizer(folder)
    whole = "\n".join(text_of(sample, *each, folder, tokenizer) for each in sample.passages)
    if not sample.is_plain:
        whole = _excerpts(io.StringIO(whole), character_limit(max_tokens))
    tokens = tokenizer(whole, add_special_tokens=False, verbose=False)["input_ids"]
    start = start_tokens(tokenizer)
    if start and tokens[:1] == start and sample.passages[0][1].messages:
        del tokens[0]
    if not whole.strip() or not tokens:
        raise _core.Error(f"{sample.path}: found no text, expected some")
    length = max(1, min(min(length, max_tokens) - len(start), len(tokens)))
    available = len(tokens) // length
    count = max(1, min(available, max_tokens // (len(start) + length)))
    firsts = (index * available // count * length for index in range(count))
    return torch.tensor([start + tokens[first : first + length] for first in firsts])


def require_known_tokens(folder: Path, tokens: "torch.Tensor", vocabulary: int) -> None:
    if (largest := int(tokens.max())) >= vocabulary:
        raise _core.Error(
            f"{folder}: found the token {largest} in the text, expected tokens below the "
            f"model's vocab_size of {vocabulary}"
        )
