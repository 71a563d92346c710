"""`lm_eval --model moeq`: the harness's model for transformers, loaded by moeq."""

from pathlib import Path
from typing import Any

from lm_eval.models.huggingface import HFLM

from moeq._hf.loading import load_model
from moeq._hf.pretrained import load_tokenizer
from moeq._hub import Place
from moeq._sources import find_checkpoint, whole_model
from moeq._torch.devices import default_device


class MoeqLM(HFLM):
    def __init__(
        self,
        pretrained: str,
        device: str | None = None,
        quantization: str | None = None,
        backend: str = "auto",
        dtype: str | None = None,
        **settings: Any,
    ) -> None:
        folder = find_checkpoint(pretrained, Place.take_from(settings), whole_model(quantization))
        own: dict[str, Any] = {"dtype": dtype} if dtype else {}
        model = load_model(folder, device or default_device(), quantization, backend, **own)
        super().__init__(model, **for_harness(folder) | settings)


def for_harness(folder: Path) -> dict[str, Any]:
    return {"backend": "causal", "tokenizer": load_tokenizer(folder)}
