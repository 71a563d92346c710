"""The quantization method "moeq". It imports little, since every vLLM loads it."""

from collections.abc import Iterable, Iterator
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Self

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from moeq import _core

if TYPE_CHECKING:
    from moeq._engines.vllm.methods import Loading

# Its interfaces change from one minor version to the next, and not always with an error.
_KNOWN_VERSION = "0.36"

Weights = Iterable[tuple[str, torch.Tensor]]


@register_quantization_config("moeq")
class MoeqConfig(QuantizationConfig):
    """The core reads config.json itself, so this holds nothing until a worker builds the model."""

    def __init__(self) -> None:
        super().__init__()
        if not (found := version("vllm")).startswith(f"{_KNOWN_VERSION}."):
            raise _core.Error(f"found vLLM {found}, expected {_KNOWN_VERSION} for moeq's plugin")
        self._loading: Loading | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loading": None}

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
        """A config that transformers wrote lacks these, and vLLM would then route as in V2."""
        if getattr(hf_config, "model_type", None) == "deepseek_v3":
            for key, value in {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}.items():
                setattr(hf_config, key, getattr(hf_config, key, value))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from moeq._engines.vllm.methods import Loading

        if self._loading is None or self._loading.has_given_floats:
            self._loading = Loading()
        return self._loading.method_for(layer, prefix)

    def get_checkpoint_weight_mapper(self) -> Any:
        """The outermost loader gets the core's tensors in place of those that vLLM would read."""
        from vllm.model_executor.models.utils import WeightsMapper

        loading = self._loading
        if loading is None or loading.has_given_floats:
            return WeightsMapper()
        loading.has_given_floats = True

        def replace(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
            return loading.float_tensors()

        return WeightsMapper(weights_transforms=[replace])
