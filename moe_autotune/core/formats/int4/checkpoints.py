"""One expert's int4 matrix as AWQ and GPTQ checkpoints hold it, with the same real values.

Each function takes the codec's `weight`, int32 [N, K/8], and `scale` [N, groups]. N must be a multiple of 8. The
scales keep their type, which a loader converts.
"""

import torch
from torch import Tensor

from moe_autotune.core.formats.int4.codec import NIBBLES_PER_WORD, ZERO_POINT, pack_nibbles, unpack_nibbles

_AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # the column that each nibble of a word holds


def to_awq(weight: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """`qweight` [K, N/8], `qzeros` [groups, N/8] and `scales` [groups, N]."""
    by_input = unpack_nibbles(weight).T
    words = by_input.unflatten(1, (-1, NIBBLES_PER_WORD))
    shuffled = words[..., _AWQ_COLUMNS].flatten(1)
    return {"qweight": pack_nibbles(shuffled), "qzeros": _zeros(scale, ZERO_POINT), "scales": scale.T.contiguous()}


def to_gptq(weight: Tensor, scale: Tensor, group_size: int) -> dict[str, Tensor]:
    """`qweight` [K/8, N], `qzeros` [groups, N/8], `scales` [groups, N] and `g_idx` [K], without `desc_act`."""
    depth = weight.shape[1] * NIBBLES_PER_WORD
    inputs = torch.arange(depth, dtype=torch.int32, device=weight.device)
    return {
        "qweight": weight.T.contiguous(),
        "qzeros": _zeros(scale, ZERO_POINT - 1),  # GPTQ stores each zero point less one
        "scales": scale.T.contiguous(),
        "g_idx": inputs // (group_size if group_size > 0 else depth),
    }


def _zeros(scale: Tensor, nibble: int) -> Tensor:
    return pack_nibbles(torch.full(scale.T.shape, nibble, device=scale.device))
