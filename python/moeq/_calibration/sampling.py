"""`--calibration self`: text that the model writes itself."""

from pathlib import Path
from typing import Any

import torch
import transformers

from moeq import _core
from moeq._calibration.text import start_tokens
from moeq._hf.chat import opening_tokens
from moeq._hf.loading import build_quietly
from moeq._hf.pretrained import load_tokenizer, within_context
from moeq._hf.quantizer import Loading
from moeq._progress import progress_bar
from moeq._sources import parse_quantization
from moeq._torch.devices import kernels_device

_WINDOW = 256
_BATCH = 64
# Byte-pair vocabularies list their tokens by frequency, after the single bytes.
_COMMON_TOKENS = 8192


def _load(folder: Path, device: torch.device) -> Any:
    """Writing reads every weight for every token, so the model must be in memory, and small."""
    checkpoint = _core.Model(folder, None)
    if checkpoint.is_float:
        checkpoint = _core.Model(folder, parse_quantization("w4afp8"))
    settings = {"generation_config": transformers.GenerationConfig()}
    return build_quietly(Loading(folder, checkpoint, checkpoint.inventory()), device, **settings)


def _openings(folder: Path, count: int, vocabulary: int) -> list[torch.Tensor]:
    """A random first token keeps the texts apart. Half start a user's turn, if there are chats."""
    tokenizer = load_tokenizer(folder)
    special = set(tokenizer.all_special_ids)
    common = [t for t in range(min(_COMMON_TOKENS, len(tokenizer), vocabulary)) if t not in special]
    firsts = torch.tensor(common)[torch.randint(len(common), (count, 1))]
    starts = [start_tokens(tokenizer)]
    if chat := opening_tokens(folder, tokenizer):
        starts.append(chat)
    return [
        torch.cat([part.new_tensor(start).expand(len(part), -1), part], dim=1)
        for start, part in zip(starts, firsts.tensor_split(len(starts)), strict=True)
        if len(part)
    ]


@torch.no_grad()
def sample_windows(folder: Path, tokens: int, device: torch.device) -> torch.Tensor:
    """[windows, length], drawn with a fixed seed. A text runs on past its end into the next."""
    device = kernels_device(device)
    model = _load(folder, device)
    config = model.config.get_text_config()
    length = within_context(config, min(_WINDOW, tokens))
    windows: list[torch.Tensor] = []
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        openings = _openings(folder, tokens // length, config.vocab_size)
        batches = [batch for opening in openings for batch in opening.split(_BATCH)]
        with progress_bar("Writing text") as report:
            for batch in batches:
                report(len(windows), len(batches))
                # A long system prompt leaves half of the window.
                prompt = batch[:, -max(1, length // 2) :].to(device)
                text = model.generate(
                    prompt,
                    attention_mask=torch.ones_like(prompt),
                    max_new_tokens=max(1, length - prompt.shape[1]),
                    do_sample=True,
                    top_k=200,
                    eos_token_id=None,
                )
                windows.append(text[:, :length].cpu())
    return torch.cat(windows)
