"""Runs a float model on text one layer at a time, and gathers what each expert is given."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch.nn.functional import silu

from moeq import _core
from moeq._calibration.streamed import BATCH_TOKENS, Batch, StreamedModel, routed_to

# With fewer tokens, an expert's own say too little about what is to come. It is then shown some of
# the layer's as well, which together count as this many.
MIN_TOKENS = 128
_BORROWED_TOKENS = 1024

Observer = Callable[[torch.Tensor, torch.Tensor, bool], None]


@dataclass
class Hessians:
    """Estimates of x x', with each token weighted by the square of its routing weight.

    An error in an expert's output reaches the model multiplied by that weight.
    """

    of_input: torch.Tensor
    of_hidden: torch.Tensor
    tokens: int


class _StopLayerError(Exception):
    pass


def _add_squares(total: torch.Tensor, rows: torch.Tensor) -> None:
    """total += rows' rows. PyTorch has no symmetric product, so the lower blocks are mirrored."""
    size = len(total)
    step = max(256, -(-size // 8))
    for first in range(0, size, step):
        end = first + step
        total[first:end, first:].addmm_(rows[:, first:end].T, rows[:, first:])
        total[end:, first:end] = total[first:end, end:].T


def _steadied(sums: torch.Tensor, tokens: int) -> torch.Tensor:
    """Draws sums of x x' towards independent inputs of equal size, the more the fewer the tokens.

    Rounding moves its errors to where the inputs seem small. In a sample many directions are small
    by chance, and trusting those loses more on other text than plain rounding does. The constants
    lie in a flat minimum of the error on held-out tokens.
    """
    energy = sums.diagonal()
    if not energy.any():
        return torch.eye(len(sums), device=sums.device)
    sums /= energy.mean()
    energy += (0.25 + len(sums) / tokens) * (energy + 1) / 2
    return sums


@dataclass
class _Layer:
    """The input and routing of one layer's experts, and the sum of their outputs so far."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    y: torch.Tensor


class ExpertInputs:
    def __init__(self, model: StreamedModel, windows: torch.Tensor) -> None:
        self.device = model.device
        self._model = model
        self._text_tokens = windows.numel()
        self._turns = self._take_turns(windows)

    def _experts_input(self, index: int, batches: list[Batch]) -> _Layer:
        calls = []

        def overhear(*inputs: torch.Tensor) -> torch.Tensor:
            calls.append(inputs)
            raise _StopLayerError

        run = self._model.layer(index, overhear)
        for batch in batches:
            with suppress(_StopLayerError):
                run(batch)
        x, ids, weights = (torch.cat(parts) for parts in zip(*calls, strict=True))
        if not (x.isfinite().all() and weights.isfinite().all()):
            raise _core.Error(
                f"{self._model.folder}: found NaN or Inf in the input of layer {index}'s experts "
                "while calibrating, expected finite values"
            )
        return _Layer(x, ids, weights, torch.zeros_like(x))

    def _finish(self, index: int, batches: list[Batch], y: torch.Tensor | None) -> None:
        sizes = [batch.hidden.shape[:-1].numel() for batch in batches]
        outputs = iter(() if y is None else y.split(sizes))
        run = self._model.layer(index, lambda *_: next(outputs))
        for batch in batches:
            batch.hidden = run(batch)

    def _take_turns(self, windows: torch.Tensor) -> Iterator[tuple[int, int, _Layer]]:
        """A layer runs up to its experts, and again with their output once all had their turn."""
        checkpoint, batches = self._model.checkpoint, self._model.embed(windows)
        # A chat's own tokens give inputs that no plain text does, and static scales must hold them.
        if (greeting := self._model.greeting()).numel():
            batches += self._model.embed(greeting)
        for index in range(self._model.layers):
            if index not in checkpoint.sparse_layers:
                self._finish(index, batches, None)
                continue
            layer = self._experts_input(index, batches)
            for expert in range(checkpoint.num_experts):
                yield index, expert, layer
            self._finish(index, batches, layer.y)

    def hessians(
        self, index: int, expert: int, weights: list[torch.Tensor], observe: Observer
    ) -> Hessians:
        """Takes every expert in order, with its gate, up and down.

        `observe` is shown the rows that count, of the expert's input and of down's, and whether
        they are the greeting's, which are no part of the Hessians.
        """
        *turn, layer = next(self._turns)
        if turn != [index, expert]:
            raise RuntimeError(f"found the turn of {turn}, expected that of {[index, expert]}")
        gate, up, down = weights
        of_input, of_hidden = (w.new_zeros(w.shape[1], w.shape[1]) for w in (gate, down))

        def add(
            tokens: torch.Tensor, factors: torch.Tensor, is_greeting: bool = False
        ) -> torch.Tensor:
            x = layer.x[tokens]
            hidden = silu(x @ gate.T).mul_(x @ up.T)
            observe(x, hidden, is_greeting)
            hidden.mul_(factors)
            if not is_greeting:
                _add_squares(of_input, x.mul_(factors))
                _add_squares(of_hidden, hidden)
            return hidden

        text = self._text_tokens
        tokens, factors = routed_to(expert, layer.ids[text:], layer.weights[text:])
        if len(tokens):
            tokens += text
            layer.y.index_add_(0, tokens, add(tokens, factors, is_greeting=True) @ down.T)
        tokens, factors = routed_to(expert, layer.ids[:text], layer.weights[:text])
        for first in range(0, len(tokens), BATCH_TOKENS):
            part = slice(first, first + BATCH_TOKENS)
            layer.y.index_add_(0, tokens[part], add(tokens[part], factors[part]) @ down.T)
        seen = len(tokens)
        if seen < MIN_TOKENS:
            count = min(_BORROWED_TOKENS, text)
            worth = min(MIN_TOKENS, count)
            borrowed = torch.arange(count, device=self.device) * text // count
            add(borrowed, (layer.weights[:text].float().square().mean() * worth / count).sqrt())
            seen += worth
        return Hessians(_steadied(of_input, seen), _steadied(of_hidden, seen), len(tokens))
