"""The quantization method "moeq". It imports little, since every SGLang loads it."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from sglang.srt.layers.quantization.base_config import QuantizationConfig

from moeq._engines.served import ServedCheckpoint, complete_config, refuse, require_version

Weights = Iterable[tuple[str, torch.Tensor]]


class MoeqConfig(QuantizationConfig):
    """The core reads config.json itself, so this holds nothing until a worker builds the model."""

    def __init__(self) -> None:
        super().__init__()
        require_version("sglang", "1.0")
        self.checkpoint: ServedCheckpoint | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None) -> str | None:
        """Other formats stay with SGLang, unless the user asks."""
        return "moeq" if user_quant == "moeq" else None

    def get_name(self) -> str:
        return "moeq"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        """The core refuses a GPU itself, and says which it needs."""
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        from moeq._engines.sglang import methods

        self.checkpoint = self.checkpoint or methods.open_checkpoint()
        return methods.can_fuse_shared_expert(self.checkpoint)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from moeq._engines.sglang import methods

        self.checkpoint = self.checkpoint or methods.open_checkpoint()
        return methods.method_for(self.checkpoint, layer, prefix)


def prepare(model_config: Any, *ignored: Any, **named: Any) -> None:
    """Before SGLang builds a model."""
    if model_config.quantization == "moeq":
        refuse({"a quantized draft model": model_config.is_draft_model})
        complete_config(model_config.hf_config)


def give_float_tensors(
    original: Callable[..., Weights], loader: Any, model_config: Any, model: torch.nn.Module
) -> Weights:
    """The core's tensors, in place of those that SGLang would read."""
    if model_config.quantization == "moeq":
        from moeq._engines.sglang.routing import take_over

        take_over(model)
        for module in model.modules():
            config = getattr(module, "quant_config", None)
            if isinstance(config, MoeqConfig) and config.checkpoint is not None:
                return config.checkpoint.float_tensors()
    return original(loader, model_config, model)
