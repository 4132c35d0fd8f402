"""Seeded, valid weights and batches for any problem."""

import torch

from moe_autotune.core.formats.rounding import spread
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div
from moe_autotune.kernels.weights import (
    Batch,
    ExpertWeights,
    Projection,
    codec_of,
    gemm_sizes,
    hidden_dtype,
    projection_layout,
)

# What calibration would find as the largest input of each GEMM. Round numbers would put many bf16 inputs exactly
# halfway between two quantized values, where dividing by a scale and multiplying by its inverse disagree.
_INPUT_AMAX = {"gate_up": 5.9371, "down": 79.313}


def synthetic_weights(problem: Problem, device: torch.device | str = "cpu", seed: int = 0) -> ExpertWeights:
    """Weights that keep unit-variance inputs near unit size, made one expert at a time to bound memory."""
    generator = torch.Generator(device).manual_seed(seed)
    codec = codec_of(problem)
    projections = []
    for gemm, (rows, depth) in gemm_sizes(problem).items():
        layout = projection_layout(problem, rows, depth)
        tensors = {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in layout.items()}
        for expert in range(problem.num_local_experts):
            for name, tensor in codec.synthesize(_matrix(rows, depth, generator), generator).items():
                tensors[name][expert] = tensor
        if "input_scale" in tensors:
            tensors["input_scale"].fill_(codec.calibrated_scale(_INPUT_AMAX[gemm]))
        if "bias" in tensors:
            tensors["bias"].normal_(std=0.5, generator=generator)
        projections.append(Projection(**tensors))
    return ExpertWeights(*projections)


def synthetic_batch(problem: Problem, tokens: int, device: torch.device | str = "cpu", seed: int = 0) -> Batch:
    """Unit-variance hidden states, routed uniformly over the global experts."""
    generator = torch.Generator(device).manual_seed(seed + 1)
    hidden = torch.randn(tokens, problem.hidden_size, generator=generator, device=device)
    logits, ids = torch.randn(tokens, problem.num_experts, generator=generator, device=device).topk(problem.top_k)
    return Batch(hidden.to(hidden_dtype(problem)), ids.int(), logits.softmax(-1))


def _matrix(rows: int, depth: int, generator: torch.Generator) -> torch.Tensor:
    # Tiles differ in size by up to 3x, so that a scale read from the wrong place changes the result.
    device, tile = generator.device, 64
    gains = torch.rand(ceil_div(rows, tile), ceil_div(depth, tile), generator=generator, device=device) + 0.5
    matrix = torch.empty(rows, depth, device=device).uniform_(-(3**0.5), 3**0.5, generator=generator)
    return matrix.mul_(spread(spread(gains / depth**0.5, tile, depth), tile, rows, 0))
