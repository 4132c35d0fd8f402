"""What a transformers experts module computes, and its weights in the order that our kernels read.

Our kernels read [experts, rows, K] with the gate rows first. A parameter stored otherwise is rearranged and put in
the original's place, so that there is never a second copy; hooks undo that wherever the order could be seen.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.problem import Activation
from moe_autotune.kernels.reference import activate
from moe_autotune.kernels.weights import DTYPES, ExpertWeights, Projection

_INTERLEAVED = "_moe_autotune_interleaved"  # set on a module while its gate rows come first against its will


class Gate(NamedTuple):
    activation: Activation
    interleaved: bool  # gate and up alternate, as in gpt-oss


def tensor_names(module: Any) -> tuple[str, ...]:
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return (*names, *(f"{name}_bias" for name in names if module.has_bias))


def find_precision(module: Any) -> Precision | None:
    """Which of our precisions the weights have, if any. Of FP8's many forms, that is DeepSeek's and Qwen's."""
    down = module.down_proj
    if down.dtype is not torch.float8_e4m3fn:
        return next((precision for precision, dtype in DTYPES.items() if dtype is down.dtype), None)
    in_blocks = (
        tuple(getattr(module, "block_size", None) or ()) == (FP8_BLOCK, FP8_BLOCK)
        and module.activation_scheme == "dynamic"
        and module.down_proj_scale_inv.dtype is torch.float32
        and not any(size % FP8_BLOCK for size in down.shape[1:])
    )
    return Precision.FP8_BLOCK if in_blocks else None


def find_gate(module: Any) -> Gate | None:
    """Which of our activations the module computes, if any. Models define gates in code, so we try each on it."""
    down = module.down_proj
    width = down.shape[1 if module.is_transposed else 2] * (2 if module.has_gate else 1)
    # Sizes from 0.01 to 10,000, so that the curve near zero and any clamp both show.
    generator, shape = torch.Generator().manual_seed(0), (math.ceil(4096 / width), width)
    signs = torch.randint(2, shape, generator=generator, device="cpu") * 2 - 1
    probe = signs * 10 ** (6 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 2)
    with torch.no_grad():
        actual = (module._apply_gate if module.has_gate else module.act_fn)(probe.to(down.device, copy=True)).cpu()
    for activation in _likely_activations(module):
        orders = (False, True) if activation.gated else (False,)
        for interleaved in orders:
            expected = activate(activation, _gate_first(probe) if interleaved else probe)
            # An error in the gate's own value is magnified by the up value that it multiplies.
            allowed = 1e-5 * (expected.abs() + 1) + 1e-6 * _up_size(probe, activation.gated, interleaved)
            if actual.shape == expected.shape and ((actual - expected).abs() <= allowed).all():
                return Gate(activation, interleaved)
    return None


def _up_size(probe: Tensor, gated: bool, interleaved: bool) -> Tensor:
    return (probe[:, 1::2] if interleaved else probe.chunk(2, 1)[1]).abs() if gated else probe.abs()


def _likely_activations(module: Any) -> list[Activation]:
    if not module.has_gate:
        return [Activation("relu2", gated=False)]

    def numbers(word: str) -> list[float]:
        values = [value for name, value in vars(module).items() if word in name and type(value) in (int, float)]
        return [value for value in values if 0 < value < math.inf]

    constants = itertools.product([1.0, *numbers("alpha")], (0.0, 1.0), [*numbers("limit"), None])
    swiglus = [Activation(alpha=alpha, beta=beta, limit=limit) for alpha, beta, limit in constants]
    return [*swiglus, Activation("geglu"), Activation("geglu_tanh")]


def kernel_weights(module: Any, interleaved: bool) -> ExpertWeights:
    """The module's own memory as our kernels take it, after rearranging its parameters where they need it."""
    up_name, down_name, *bias_names = tensor_names(module)
    up, down = getattr(module, up_name), getattr(module, down_name)
    biases = [getattr(module, name).detach().to(down.dtype) for name in bias_names] or [None, None]
    if interleaved and not _gate_comes_first(module):
        up.data = _as_stored(module, _gate_first(_as_rows(module, up)))
        setattr(module, _INTERLEAVED, up.stride())
    for parameter in (up, down):
        if not (rows := _as_rows(module, parameter)).is_contiguous():
            parameter.data = _as_stored(module, rows.contiguous())  # the same values, under other strides
    if interleaved and biases[0] is not None:
        biases[0] = _gate_first(biases[0])  # a copy, of one value per row
    # Despite their name, these multiply the stored values.
    scales = [getattr(module, f"{name}_scale_inv", None) for name in (up_name, down_name)]
    return ExpertWeights(
        Projection(_as_rows(module, up), scales[0], bias=biases[0]),
        Projection(_as_rows(module, down), scales[1], bias=biases[1]),
    )


def needs_rearranging(module: Any, interleaved: bool) -> bool:
    weights = [getattr(module, name) for name in tensor_names(module)[:2]]
    return interleaved or not all(_as_rows(module, weight).is_contiguous() for weight in weights)


def restore_order(module: Any) -> None:
    """Interleave the gate rows again, for code that expects the checkpoint's order."""
    if _gate_comes_first(module):
        with torch.inference_mode(False):
            module.gate_up_proj.data = _interleaved(module, module.gate_up_proj)
    vars(module).pop(_INTERLEAVED, None)


def correct_state_dict(module: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """Give a state dict the checkpoint's order and strides. Its copies go to the CPU, since a GPU may be full."""
    for name in tensor_names(module)[:2]:
        if name == "gate_up_proj" and _gate_comes_first(module):
            state[prefix + name] = _interleaved(module, state[prefix + name].cpu())
        elif not state[prefix + name].is_contiguous():
            state[prefix + name] = state[prefix + name].cpu().contiguous()


def _gate_comes_first(module: Any) -> bool:
    # Moving or copying the model keeps our strides, but weights assigned since then come with their own.
    return hasattr(module, _INTERLEAVED) and getattr(module, _INTERLEAVED) == module.gate_up_proj.stride()


def _gate_first(values: Tensor) -> Tensor:
    return values.unflatten(1, (-1, 2)).transpose(1, 2).contiguous().flatten(1, 2)


def _interleaved(module: Any, gate_up: Tensor) -> Tensor:
    rows = _as_rows(module, gate_up).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return _as_stored(module, rows).contiguous()


def _as_rows(module: Any, weight: Tensor) -> Tensor:
    return weight.detach().mT if module.is_transposed else weight.detach()


_as_stored = _as_rows  # a transpose is its own inverse
