"""Runs a float model on text one layer at a time, and gathers what each expert is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from moeq import _core
from moeq._calibration.declared import Call
from moeq._calibration.float_expert import FloatExpert, routed_to
from moeq._calibration.streamed import BATCH_TOKENS, Run, StreamedModel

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


class ExpertInputs:
    def __init__(self, model: StreamedModel, windows: torch.Tensor) -> None:
        self.device = model.device
        self._model = model
        self._text_tokens = windows.numel()
        self._turns = self._take_turns(windows)

    def _take_turns(self, windows: torch.Tensor) -> Iterator[tuple[Call, int, torch.Tensor]]:
        """Gives each expert, with the sum of its layer's outputs that it is to add to."""
        batches = [*windows.split(max(1, BATCH_TOKENS // windows.shape[1]))]
        # A chat's own tokens give inputs that no plain text does, and static scales must hold them.
        if (greeting := self._model.greeting()).numel():
            batches.append(greeting)
        run = Run(self._model, batches)
        call = run.go_on()
        while call:
            if not (call.x.isfinite().all() and call.weights.isfinite().all()):
                raise _core.Error(
                    f"{self._model.folder}: found NaN or Inf in the input of layer {call.layer}'s "
                    "experts while calibrating, expected finite values"
                )
            y = torch.zeros_like(call.x)
            for expert in range(self._model.checkpoint.num_experts):
                yield call, expert, y
            call = run.go_on(y)

    def hessians(
        self, index: int, expert: int, weights: list[torch.Tensor], observe: Observer
    ) -> Hessians:
        """Takes every expert in order, with its gate, up and down.

        `observe` is shown the rows that count, of the expert's input and of down's, and whether
        they are the greeting's, which are no part of the Hessians.
        """
        layer, in_turn, y = next(self._turns)
        if (turn := [layer.layer, in_turn]) != [index, expert]:
            raise RuntimeError(f"found the turn of {turn}, expected that of {[index, expert]}")
        floats = FloatExpert(self._model.checkpoint.expert_block(index, expert), weights)
        of_input, of_hidden = (w.new_zeros(w.shape[1], w.shape[1]) for w in weights[1:])

        def add(
            tokens: torch.Tensor, factors: torch.Tensor, is_greeting: bool = False
        ) -> tuple[torch.Tensor, torch.Tensor]:
            x, factors = floats.weigh(layer.x[tokens], factors)
            hidden = floats.activate(*floats.factors(x))
            observe(x, hidden, is_greeting)
            if not is_greeting:
                _add_squares(of_input, x * factors)
                _add_squares(of_hidden, hidden * factors)
            return hidden, factors

        def run(tokens: torch.Tensor, factors: torch.Tensor, is_greeting: bool = False) -> None:
            hidden, factors = add(tokens, factors, is_greeting)
            y.index_add_(0, tokens, floats.output(hidden).mul_(factors))

        text = self._text_tokens
        tokens, factors = routed_to(expert, layer.ids[text:], layer.weights[text:])
        if len(tokens):
            run(tokens + text, factors, is_greeting=True)
        tokens, factors = routed_to(expert, layer.ids[:text], layer.weights[:text])
        for first in range(0, len(tokens), BATCH_TOKENS):
            run(tokens[first : first + BATCH_TOKENS], factors[first : first + BATCH_TOKENS])
        seen = len(tokens)
        if seen < MIN_TOKENS:
            count = min(_BORROWED_TOKENS, text)
            worth = min(MIN_TOKENS, count)
            borrowed = torch.arange(count, device=self.device) * text // count
            add(borrowed, (layer.weights[:text].float().square().mean() * worth / count).sqrt())
            seen += worth
        return Hessians(_steadied(of_input, seen), _steadied(of_hidden, seen), len(tokens))
