"""The activations of `problem.Activation`, on float32 tiles."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_TANH_FACTOR = tl.constexpr(2 * math.sqrt(2 / math.pi))


class ActivationSpec(NamedTuple):
    name: str
    alpha: float
    beta: float
    limit: float  # 0 for none


@triton.jit
def activate(gate, up, ACTIVATION: tl.constexpr):
    """The ungated relu2 reads only `gate`."""
    if ACTIVATION.name == "relu2":
        result = tl.maximum(gate, 0.0) * gate
    elif ACTIVATION.name == "geglu":
        result = 0.5 * gate * (1 + tl.erf(gate * _SQRT_HALF)) * up
    elif ACTIVATION.name == "geglu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2x)
        result = gate * tl.sigmoid((gate + 0.044715 * gate * gate * gate) * _TANH_FACTOR) * up
    else:
        if ACTIVATION.limit > 0:
            gate = tl.minimum(gate, ACTIVATION.limit)
            up = tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit)
        if ACTIVATION.beta != 0:
            up += ACTIVATION.beta
        result = gate * tl.sigmoid(ACTIVATION.alpha * gate) * up
    return result
