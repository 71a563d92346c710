"""`moeq eval`: how far a quantized model's predictions are from its source's."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from moeq import _core
from moeq._calibration.streamed import BATCH_TOKENS, StreamedModel
from moeq._progress import progress_bar

Figures = dict[str, float]

# Of logits at a time, which keeps the copies that comparing makes small.
_ROWS = 64


@torch.no_grad()
def streamed_logits(
    model: StreamedModel, windows: torch.Tensor, advance: Callable[[int], None] = lambda _: None
) -> Iterator[torch.Tensor]:
    """The logits of each window. `advance` is told of the tokens that have passed a layer."""
    for part in windows.split(max(1, BATCH_TOKENS // windows.shape[1])):
        (batch,) = model.embed(part)
        for index in range(model.layers):
            batch.hidden = model.layer(index)(batch)
            advance(part.numel())
        yield from map(model.head(), batch.hidden)


def compare(
    windows: torch.Tensor, logits: Iterable[torch.Tensor], source_logits: Iterable[torch.Tensor]
) -> torch.Tensor:
    """[windows, predictions, 4]: the loss, the source's loss, KL divergence and agreement."""
    measures = []
    for window, *both in zip(windows, logits, source_logits, strict=True):
        parts = (values.split(_ROWS) for values in (window[1:], both[0][:-1], both[1][:-1]))
        measures.append(torch.cat([_compare_rows(*rows) for rows in zip(*parts, strict=True)]))
    return torch.stack(measures)


def _compare_rows(
    targets: torch.Tensor, logits: torch.Tensor, source_logits: torch.Tensor
) -> torch.Tensor:
    found, expected = logits.log_softmax(dim=1), source_logits.log_softmax(dim=1)
    rows = torch.arange(len(targets))
    measures = (
        -found[rows, targets],
        -expected[rows, targets],
        (expected - found).mul_(expected.exp()).sum(dim=1),
        found.argmax(dim=1) == expected.argmax(dim=1),
    )
    return torch.stack([values.cpu().double() for values in measures], dim=1)


def summarize(measures: torch.Tensor) -> Figures:
    loss, source_loss, kl, agreement = measures.flatten(0, 1).T
    return {
        "perplexity": float(loss.mean().exp()),
        "source_perplexity": float(source_loss.mean().exp()),
        "kl": float(kl.mean()),
        "top1_agreement": float(agreement.mean()),
        # The standard error of the perplexities' ratio, as a share of it.
        "ratio_error": float((loss - source_loss).std(correction=0)) / math.sqrt(len(loss)),
        "tokens": len(loss),
    }


def evaluate(
    folder: Path, source: Path, text_file: Path, *, tokens: int, window: int, device: torch.device
) -> Figures:
    model = StreamedModel(folder, device, as_stored=False)
    original = StreamedModel(source, device, as_stored=True)
    for key in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers"):
        if (found := getattr(model.config, key)) != (expected := getattr(original.config, key)):
            raise _core.Error(
                f"{folder / 'config.json'}: {key}: found {found}, "
                f"expected {expected} as in {source}"
            )
    windows = original.windows(text_file, window, tokens)
    if windows.shape[1] < 2:
        raise _core.Error(f"{text_file}: found windows of one token, expected at least two")

    total, done = 2 * windows.numel() * model.layers, 0
    with progress_bar("Evaluating") as report:

        def advance(count: int) -> None:
            nonlocal done
            done += count
            report(done, total)

        both = (streamed_logits(each, windows, advance) for each in (model, original))
        figures = summarize(compare(windows, *both))
    for name, key in ((source, "source_perplexity"), (folder, "perplexity"), (folder, "kl")):
        if not math.isfinite(figures[key]):
            raise _core.Error(f"{name}: found a {key} of {figures[key]}, expected a finite one")
    return figures
