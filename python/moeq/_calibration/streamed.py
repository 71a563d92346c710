"""Runs a checkpoint of any size in fp32, holding one layer's dense weights and one expert.

It computes what the checkpoint declares: the core dequantizes the weights and quantizes the
activations, and PyTorch's BLAS multiplies them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch.func import functional_call
from torch.nn.functional import silu

from moeq import _core
from moeq._calibration.text import Sample, read_windows, require_known_tokens
from moeq._hf.chat import greeting_tokens
from moeq._hf.pretrained import (
    build_config,
    find_experts,
    load_tokenizer,
    require_optional,
    wrong_shape,
)
from moeq._torch.tensors import read_tensor

# The tokens of one call of a layer, which bound the memory of attention.
BATCH_TOKENS = 8192

_TIED = ("model.embed_tokens.weight", "lm_head.weight")


def dequantize(matrix: _core.Matrix, device: torch.device) -> torch.Tensor:
    weights = torch.empty(matrix.rows, matrix.columns, dtype=torch.float32)
    matrix.dequantize(weights)
    return weights.to(device)


def host_copy(values: torch.Tensor) -> torch.Tensor:
    """For the core to change in place."""
    return values.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _product(matrix: _core.Matrix, x: torch.Tensor) -> torch.Tensor:
    if matrix.changes_inputs:
        rows = host_copy(x)
        matrix.simulate_inputs(rows.view(-1, matrix.columns))
        x = rows.to(x.device)
    return x @ dequantize(matrix, x.device).T


def routed_to(
    expert: int, ids: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens that chose an expert, and their routing weights as a column."""
    chosen = ids == expert
    tokens = chosen.any(dim=1).nonzero()[:, 0]
    return tokens, (weights * chosen).sum(dim=1, keepdim=True)[tokens].float()


def declared_experts(
    checkpoint: _core.Model, layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    y = torch.zeros_like(x)
    for expert in range(checkpoint.num_experts):
        tokens, factors = routed_to(expert, ids, weights)
        if len(tokens):
            gate, up, down = checkpoint.expert_block(layer, expert).matrices
            rows = x[tokens]
            hidden = silu(_product(gate, rows)) * _product(up, rows)
            y.index_add_(0, tokens, _product(down, hidden).mul_(factors))
    return y


class _Experts(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.run: Callable[..., torch.Tensor]

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self.run(x, ids, weights)


class _Linear(torch.nn.Module):
    def __init__(self, open_block: Callable[[], _core.Block], bias: Any) -> None:
        super().__init__()
        self._open_block = open_block
        self.bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = _product(self._open_block().matrices[0], x)
        return y if self.bias is None else y + self.bias


@dataclass
class Batch:
    """Some windows on their way through the layers."""

    hidden: torch.Tensor
    arguments: list[dict[str, Any]]  # For each layer: the mask, the positions and so on.


class StreamedModel:
    def __init__(self, folder: Path, device: torch.device, *, as_stored: bool) -> None:
        """`as_stored` leaves in float what the checkpoint's settings would quantize at load."""
        self.folder, self.device = folder, device
        self.checkpoint = _core.Model(folder, None)
        self.checkpoint.require_architecture("calibration and `eval`")
        if as_stored:
            self.checkpoint.keep_as_stored()
        inventory = self.checkpoint.inventory()
        self._stored_names = {_core.common_name(name): name for name in inventory.tensors}

        self.config = build_config(self.checkpoint, None)
        with init_empty_weights(include_buffers=False):
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=torch.float32)
        model.base_model.rotary_emb.to(device)
        self._model = model.eval()
        self.layers = len(model.base_model.layers)
        self._experts = {layer: _Experts() for layer in find_experts(model)}
        for layer, name in find_experts(model).items():
            model.set_submodule(name, self._experts[layer])
        modules = dict(model.named_modules())
        for name in inventory.linears:
            plain = modules.get(name)
            if not isinstance(plain, torch.nn.Linear):
                raise _core.Error(f"{folder}: {name}: the model has no such linear layer")
            opener = partial(self.checkpoint.linear_block, name)
            block = opener()
            if (shape := (block.matrices[0].rows, block.matrices[0].columns)) != plain.weight.shape:
                raise wrong_shape(folder, name, shape, plain.weight.shape)
            model.set_submodule(name, _Linear(opener, plain.bias))

    def _read(self, name: str, shape: torch.Size) -> torch.Tensor:
        stored = self._stored_names.get(_core.common_name(name))
        # As in transformers: either stands in for the other, but one that is stored is used.
        if stored is None and name in _TIED and self.config.tie_word_embeddings:
            stored = next(filter(None, map(self._stored_names.get, _TIED)), None)
        if stored is None:
            require_optional(self.folder, name, self._stored_names)
            return torch.zeros(shape, device=self.device)
        tensor = read_tensor(self.checkpoint, stored)
        if tensor.shape != shape:
            raise wrong_shape(self.folder, stored, tensor.shape, shape)
        return tensor.to(self.device).float()

    def _load(self, name: str) -> Callable[..., Any]:
        """The module as a function, whose weights last as long as it does."""
        module = self._model.get_submodule(name)
        weights = {k: self._read(f"{name}.{k}", v.shape) for k, v in module.state_dict().items()}
        return lambda *args, **kwargs: functional_call(module, weights, args, kwargs)

    def windows(self, text: Path | Sample, length: int, max_tokens: int) -> torch.Tensor:
        length = min(length, self.config.max_position_embeddings)
        return read_windows(self.folder, text, length, max_tokens)

    def greeting(self) -> torch.Tensor:
        """One window of a short chat, which is empty if the model has no chat template."""
        tokens = greeting_tokens(self.folder, load_tokenizer(self.folder))
        return torch.tensor([tokens[: self.config.max_position_embeddings]], dtype=torch.int64)

    def embed(self, windows: torch.Tensor) -> list[Batch]:
        require_known_tokens(self.folder, windows, self.config.vocab_size)
        embed_tokens = self._load("model.embed_tokens")
        parts = windows.to(self.device).split(max(1, BATCH_TOKENS // windows.shape[1]))
        return [self._enter(embed_tokens(part)) for part in parts]

    def _enter(self, embeddings: torch.Tensor) -> Batch:
        """Only transformers knows what a family's layers are called with, so it is overheard."""
        base, arguments = self._model.base_model, []

        def overhear(hidden: torch.Tensor, **kwargs: Any) -> torch.Tensor:
            arguments.append(kwargs)
            return hidden

        skipped = [*base.layers, base.norm]
        for module in skipped:
            module.forward = overhear
        try:
            hidden = base(inputs_embeds=embeddings, use_cache=False)[0]
        finally:
            for module in skipped:
                del module.forward
        return Batch(hidden, arguments)

    def layer(
        self, index: int, experts: Callable[..., torch.Tensor] | None = None
    ) -> Callable[[Batch], torch.Tensor]:
        """Gives a batch's next hidden states. `experts` stands in for the layer's routed ones."""
        run = self._load(f"model.layers.{index}")

        def forward(batch: Batch) -> torch.Tensor:
            if index in self._experts:
                declared = partial(declared_experts, self.checkpoint, index)
                self._experts[index].run = experts or declared
            hidden: torch.Tensor = run(batch.hidden, **batch.arguments[index])
            return hidden

        return forward

    def head(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """Gives the logits of the last layer's hidden states."""
        norm, lm_head = self._load("model.norm"), self._load("lm_head")
        divisor = self.config.logits_scaling if self.config.model_type == "granitemoe" else 1
        return lambda hidden: lm_head(norm(hidden)) / divisor
