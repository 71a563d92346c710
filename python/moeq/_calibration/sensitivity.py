"""What an error in each expert's weights costs the model's predictions.

With g the gradient of the log-likelihood of tokens that the model draws itself, a small change dy
of a matrix's output adds (g . dy)^2 / 2 to the KL divergence, on average. Rounding changes each
weight at random, by a share e of its row's root mean square s. So an input x adds

    e^2 |x|^2 sum(s[n]^2 g[n]^2) / 2

That sees what no weight shows: the huge values with which a few experts make the attention sink.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from moeq import _core
from moeq._calibration.declared import Call, run_experts
from moeq._calibration.float_expert import FloatExpert, routed_to
from moeq._calibration.streamed import StreamedModel
from moeq._hf.pretrained import find_experts
from moeq._progress import progress_bar

PROBE = Path(__file__).with_name("probe.txt")
_WINDOW = 512
_MOST_TOKENS = 4096
_BATCH_TOKENS = 2048  # Their logits and gradients are held at once.


def _cost(weight: torch.Tensor, x: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return x.square().sum(dim=1) @ gradient.square() @ weight.square().mean(dim=1) / 2


class _Meter:
    def __init__(self, model: StreamedModel, advance: Callable[[], None]) -> None:
        self.model, self.advance = model, advance
        shape = model.checkpoint.num_experts, 3
        self.costs = {n: torch.zeros(shape).double() for n in model.checkpoint.sparse_layers}

    def backward(self, call: Call, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Adds to the layer's costs, and gives the gradients of x and of the routing weights."""
        of_x, of_weights = torch.zeros_like(call.x), torch.zeros_like(call.weights)
        for index, costs in enumerate(self.costs[call.layer]):
            tokens, weights = routed_to(index, call.ids, call.weights)
            if not len(tokens):
                continue
            block = self.model.checkpoint.expert_block(call.layer, index)
            expert, x = FloatExpert.read(block, call.x.device), call.x[tokens]
            with torch.enable_grad():
                rows, factors = expert.weigh(x.requires_grad_(), weights.requires_grad_())
                gate, up = expert.factors(rows)
                hidden = expert.activate(gate, up)
                y = expert.output(hidden)
                *products, to_x, to_weights = torch.autograd.grad(
                    y * factors, (gate, up, y, x, weights), gradient[tokens]
                )
            matrices = expert.gate, expert.up, expert.down
            added = torch.stack([*map(_cost, matrices, (rows, rows, hidden), products)]).cpu()
            costs += added * torch.tensor([block.has_gate, 1, 1])
            of_x.index_add_(0, tokens, to_x)
            of_weights.index_add_(
                0, tokens, (to_weights * (call.ids[tokens] == index)).to(of_weights)
            )
        self.advance()
        return of_x, of_weights


class _MeteredExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, meter: _Meter, layer: int, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.meter, ctx.layer = meter, layer
        ctx.save_for_backward(*inputs)
        meter.model.stand_ins.let_go()
        call = Call(layer, *(tensor.detach() for tensor in inputs))
        return run_experts(meter.model.checkpoint, call, as_floats=True)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call = Call(ctx.layer, *(tensor.detach() for tensor in ctx.saved_tensors))
        of_x, of_weights = ctx.meter.backward(call, gradient)
        return None, None, of_x, None, of_weights


@contextmanager
def _with_gradients(model: Any) -> Iterator[None]:
    """Only each layer's input is kept, and the layer is run again when its gradient comes."""
    path = next(iter(find_experts(model).values())).rpartition("layers.")[0] + "layers"
    layers = model.get_submodule(path)
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    hook = model.get_input_embeddings().register_forward_hook(
        lambda *call: call[-1].detach().requires_grad_().clone()
    )
    try:
        with torch.enable_grad():
            yield
    finally:
        hook.remove()
        for layer in layers:
            del layer.forward


def _drawn_gradient(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Of the loss by the logits, for tokens drawn from them."""
    shares = logits.detach().softmax(dim=-1).flatten(0, -2)
    lots = torch.rand(len(shares), 1, generator=generator).to(shares.device)
    drawn = torch.searchsorted(shares.cumsum(dim=1), lots).clamp_(max=shares.shape[1] - 1)
    return shares.scatter_add_(1, drawn, -torch.ones_like(lots)).view(logits.shape)


def measure(model: StreamedModel, batches: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """For each layer, [experts, 3]: a token's KL divergence, over e^2, from gate, up and down."""
    generator, layers = torch.Generator().manual_seed(0), model.checkpoint.sparse_layers
    steps = iter(range(1, len(batches) * len(layers) + 1))
    with progress_bar("Weighing the experts") as report, _with_gradients(model.model):
        meter = _Meter(model, lambda: report(next(steps), len(batches) * len(layers)))
        model.stand_ins.run_experts = lambda call: _MeteredExperts.apply(
            meter, call.layer, call.x, call.ids, call.weights
        )
        for batch in batches:
            logits = model.forward(batch)
            logits.backward(_drawn_gradient(logits, generator))
    model.stand_ins.let_go()
    tokens = sum(batch.numel() for batch in batches)
    if not all(costs.isfinite().all() for costs in meter.costs.values()):
        raise _core.Error(f"{model.folder}: found NaN or Inf in its gradients, expected none")
    return {layer: costs / tokens for layer, costs in meter.costs.items()}


def sensitivities(model: StreamedModel, windows: torch.Tensor | None) -> dict[int, torch.Tensor]:
    """On some of these windows, or without them on a short text of moeq's own."""
    if windows is None:
        windows = model.windows(PROBE, _WINDOW, _BATCH_TOKENS)
    count = max(1, min(len(windows), _MOST_TOKENS // windows.shape[1]))
    spread = windows[torch.arange(count) * len(windows) // count]
    return measure(model, spread.split(max(1, _BATCH_TOKENS // windows.shape[1])))
