"""`moeq eval`: how far quantized models' predictions are from their source's."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from moeq import _core
from moeq._calibration.scored_windows import Window, scored_windows
from moeq._calibration.streamed import StreamedModel
from moeq._calibration.text import Sample
from moeq._progress import progress_bar

Figures = dict[str, float]

# The weights are read once for so many, whose hidden states are held meanwhile.
PASS_TOKENS = 16384
# Of logits at a time, which keeps the copies that comparing makes small.
_ROWS = 64
# Neighbouring predictions are hard or easy together, so errors are taken over runs of them.
_RUN = 64


def _passes(windows: Sequence[Window]) -> Iterator[list[torch.Tensor]]:
    batches: list[torch.Tensor] = []
    tokens = 0
    for window in windows:
        if batches and tokens + len(window.tokens) > PASS_TOKENS:
            yield batches
            batches, tokens = [], 0
        batches.append(window.tokens[None])
        tokens += len(window.tokens)
    yield batches


def streamed_logits(
    model: StreamedModel, windows: Sequence[Window], advance: Callable[[int], None] = lambda _: None
) -> Iterator[torch.Tensor]:
    """The logits of each window. `advance` is told of the tokens that have passed a layer."""
    for batches in _passes(windows):
        yield from (logits[0] for logits in model.logits(batches, advance))


def compare(window: Window, logits: torch.Tensor, source_logits: torch.Tensor) -> torch.Tensor:
    """[scored predictions, 4]: the loss, the source's loss, KL divergence and agreement."""
    parts = window.is_scored.nonzero()[:, 0].split(_ROWS)
    return torch.cat(
        [
            _compare_rows(window.tokens[rows + 1], logits[rows], source_logits[rows])
            for rows in parts
        ]
    )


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


def _error_of_mean(values: torch.Tensor) -> float:
    runs = (values - values.mean()).split(max(1, min(_RUN, len(values) // 16)))
    return float(torch.stack([run.sum() for run in runs]).norm()) / len(values)


def summarize(measures: torch.Tensor) -> Figures:
    loss, source_loss, kl, agreement = measures.T
    return {
        "perplexity": float(loss.mean().exp()),
        "source_perplexity": float(source_loss.mean().exp()),
        "kl": float(kl.mean()),
        "kl_error": _error_of_mean(kl),
        "kl_p99": float(kl.kthvalue(math.ceil(0.99 * len(kl))).values),
        "top1_agreement": float(agreement.mean()),
        # The standard error of the perplexities' ratio, as a share of it.
        "ratio_error": float((loss - source_loss).std(correction=0)) / math.sqrt(len(loss)),
        "tokens": len(loss),
    }


def _require_comparable(model: StreamedModel, source: StreamedModel) -> None:
    for key in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers"):
        if (found := getattr(model.config, key)) != (expected := getattr(source.config, key)):
            raise _core.Error(
                f"{model.folder / 'config.json'}: {key}: found {found}, "
                f"expected {expected} as in {source.folder}"
            )


def evaluate(
    folders: Sequence[Path],
    source: Path,
    text: Sample,
    *,
    tokens: int,
    window: int,
    device: torch.device,
) -> list[Figures]:
    models = [StreamedModel(folder, device, as_stored=False) for folder in folders]
    original = StreamedModel(source, device, as_stored=True)
    for model in models:
        _require_comparable(model, original)
    windows = scored_windows(source, text, original.longest(window), tokens)

    layers = sum(len(model.checkpoint.sparse_layers) for model in (original, *models))
    total, done = layers * sum(len(each.tokens) for each in windows), 0
    measures: list[list[torch.Tensor]] = [[] for _ in models]
    with progress_bar("Evaluating") as report:

        def advance(count: int) -> None:
            nonlocal done
            done += count
            report(done, total)

        streams = [streamed_logits(model, windows, advance) for model in models]
        for each, expected in zip(
            windows, streamed_logits(original, windows, advance), strict=True
        ):
            for own, stream in zip(measures, streams, strict=True):
                own.append(compare(each, next(stream), expected))
    results = [summarize(torch.cat(own)) for own in measures]
    for folder, figures in zip(folders, results, strict=True):
        for name, key in ((source, "source_perplexity"), (folder, "perplexity"), (folder, "kl")):
            if not math.isfinite(figures[key]):
                raise _core.Error(f"{name}: found a {key} of {figures[key]}, expected a finite one")
    return results
