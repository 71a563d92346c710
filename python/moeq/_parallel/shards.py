"""One tensor-parallel rank's part of a layer."""

from collections.abc import Sequence

import torch

from moeq import _core
from moeq._torch.modules import EmptyShard, Experts

Shard = tuple[int, int]  # (rank, ranks)


def parse_shard(shard: object) -> Shard:
    match shard:
        case None:
            return 0, 1
        case (int(rank), int(ranks)) if 0 <= rank < ranks < 2**31:
            return rank, ranks
    raise _core.Error(f"shard: found {shard!r}, expected (rank, ranks), with a rank below ranks")


def own_part(
    source: _core.LayerSource, shard: Shard, subset: Sequence[int] | None
) -> _core.LayerSource | None:
    # The cuts are those of the whole layer, so that they are the same for every subset.
    own = source if shard[1] == 1 else source.shard(*shard)
    return own if own is None or subset is None else own.subset([*subset])


def read_experts(
    source: _core.LayerSource,
    device: torch.device,
    reference: bool,
    shard: Shard = (0, 1),
    subset: Sequence[int] | None = None,
) -> Experts | EmptyShard:
    if (own := own_part(source, shard, subset)) is None:
        return EmptyShard((source if subset is None else source.subset([*subset])).layout, device)
    return Experts(own.layout, device, reference)._read(own)
