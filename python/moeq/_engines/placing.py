"""Whether one rank's experts lie on its GPU, or on the host behind a cache."""

import torch

from moeq import _core
from moeq._parallel.shards import read_experts
from moeq._torch import offload
from moeq._torch.offload import Offload


class Placer:
    """The engine first announces all layers, then loads its floats, and then asks for each."""

    def __init__(self, asked: Offload, share_of_gpu: float, ranks_on_host: int) -> None:
        self.asked = asked
        self.sources: dict[int, _core.LayerSource] = {}
        self.unread_bytes = 0  # Of the quantized linear layers that are still to come.
        self._share_of_gpu = share_of_gpu
        # The ranks pin at the same time, and each would count on the same free memory.
        self._pinnable = offload.pinnable_bytes() // ranks_on_host
        self._cached: dict[int, torch.nn.Module] | None = None

    def experts(self, layer: int, top_k: int, device: torch.device) -> torch.nn.Module:
        if self._cached is None:
            self._cached = self._read_cached(top_k, device)
        if layer in self._cached:
            return self._cached[layer]
        return read_experts(self.sources[layer], device, False)

    def _read_cached(self, top_k: int, device: torch.device) -> dict[int, torch.nn.Module]:
        if (free := offload.free_bytes(device)) is None:
            self.asked.refuse("the CPU back end")
            return {}
        loaded, usable = 0, free
        if device.type == "cuda":
            loaded = torch.cuda.memory_allocated(device)
            allowed = self._share_of_gpu * torch.cuda.mem_get_info(device)[1]
            usable = min(loaded + free, int(allowed))
        layers, sources = zip(*sorted(self.sources.items()), strict=True)
        layouts, dense = [source.layout for source in sources], loaded + self.unread_bytes
        # A server wants more of a KV cache than one conversation does.
        size = self.asked.cache_bytes(layouts, top_k, dense, usable, reserve=usable // 4)
        if size is None:
            return {}
        return dict(
            zip(layers, self.asked.read(sources, size, device, self._pinnable), strict=True)
        )
