"""The quantization method "moeq". It imports little, since every vLLM loads it."""

from typing import Any, Self

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from moeq._engines.placing import Placer
from moeq._engines.served import ServedCheckpoint, complete_config, require_version


@register_quantization_config("moeq")
class MoeqConfig(QuantizationConfig):
    """The core reads config.json itself, so this holds nothing until a worker builds the model."""

    def __init__(self) -> None:
        super().__init__()
        require_version("vllm", "0.36")
        # While a model is being built.
        self._checkpoint: ServedCheckpoint | None = None
        self._placer: Placer | None = None
        self._experts: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checkpoint": None, "_placer": None, "_experts": []}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Other formats stay with vLLM, unless the user asks."""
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

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        complete_config(hf_config)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from moeq._engines.vllm import methods

        self._checkpoint = self._checkpoint or methods.open_checkpoint()
        self._placer = self._placer or methods.make_placer()
        method = methods.method_for(self._checkpoint, self._placer, layer, prefix)
        if isinstance(method, methods.ExpertsMethod):
            self._experts.append(method)
        return method

    def get_checkpoint_weight_mapper(self) -> Any:
        """The outermost loader gets the core's tensors in place of those that vLLM would read."""
        from vllm.model_executor.models.utils import WeightsMapper

        checkpoint, self._checkpoint, self._placer = self._checkpoint, None, None
        while self._experts:
            self._experts.pop().take_routing()
        if checkpoint is None:
            return WeightsMapper()
        return WeightsMapper(weights_transforms=[lambda _: checkpoint.float_tensors()])
