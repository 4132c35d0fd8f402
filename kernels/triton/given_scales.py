"""The scales that an engine hands over with FP8 hidden states. `QuantizedBatch` lists their shapes."""

import torch

from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div
from moe_autotune.kernels.triton.schedule import input_group


def scale_strides(problem: Problem, scale: torch.Tensor, tokens: int) -> tuple[int, int]:
    """From token to token and from group to group. Raises `InputError` for a scale that the kernels would misread."""
    group = input_group(problem, problem.hidden_size)
    groups = ceil_div(problem.hidden_size, group) if group else 1
    if scale.dtype is torch.float32:
        shape = scale.shape
        if groups == 1 and scale.numel() == 1:
            return 0, 0
        if group and shape[1:] == (groups,) and shape[0] >= tokens:
            return scale.stride(0), scale.stride(1)
        if group and groups == 1 and len(shape) == 1 and shape[0] >= tokens:
            return scale.stride(0), 0
    wanted = f"[{tokens}, {groups}]" if group else "with one value"
    raise InputError(
        f"hidden_scale is {scale.dtype} {list(scale.shape)}, but must be torch.float32 {wanted} for {problem}."
    )
