"""The prior: how likely each Triton configuration is to win, before anything is timed.

Each parameter is a logistic regression on the problem and on the parameters chosen before it. The weights, in
tile_prior.json, are fitted by benchmarks/derive_tile_prior.py to the tuned tables that the contributors to vLLM 0.35
and SGLang 1.0.1 published (Apache-2.0).
"""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from moe_autotune.device import Device
from moe_autotune.problem import Precision, Problem

WEIGHTS_PATH = Path(__file__).with_suffix(".json")

# In the order that they are chosen. Together they span the search space of vLLM's tuning script.
CHOICES = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
TILE_PARAMETERS = 3
_LOAD_KNOTS = (1, 3, 4, 5, 6, 7, 9)

Features = Mapping[str, float]
Weights = Mapping[str, Mapping[str, Sequence[float]]]  # by parameter, then by feature: one weight per choice


class Case(NamedTuple):
    """What the prior knows of a call."""

    rows_per_expert: float
    num_local_experts: int
    intermediate_size: int
    precision: Precision
    arch: int


def tile_scores(problem: Problem, device: Device, tokens: int) -> dict[tuple[int, ...], float]:
    """Each (BLOCK_M, BLOCK_N, BLOCK_K) with its chance of winning, the likeliest first."""
    return chances(_weights(), case_of(problem, device, tokens), TILE_PARAMETERS)


def config_scores(problem: Problem, device: Device, tokens: int) -> dict[tuple[int, ...], float]:
    """As `tile_scores`, for a value of every parameter in `CHOICES`."""
    return chances(_weights(), case_of(problem, device, tokens), len(CHOICES))


def case_of(problem: Problem, device: Device, tokens: int) -> Case:
    rows = tokens * problem.top_k / problem.num_experts
    return Case(rows, problem.num_local_experts, problem.intermediate_size, problem.precision, device.arch)


def chances(weights: Weights, case: Case, parameters: int) -> dict[tuple[int, ...], float]:
    """The joint chance of each combination of the first `parameters` of `CHOICES`, the likeliest first."""
    features = case_features(case)
    joint: dict[tuple[int, ...], float] = {(): 1.0}
    for name, choices in list(CHOICES.items())[:parameters]:
        base = _logits(weights[name], features, [0.0] * len(choices))
        longer = {}
        for chosen, chance in joint.items():
            odds = [math.exp(logit) for logit in _logits(weights[name], chosen_features(case, chosen), base)]
            scale = chance / sum(odds)
            longer.update({(*chosen, choice): scale * odd for choice, odd in zip(choices, odds, strict=True)})
        joint = longer
    return dict(sorted(joint.items(), key=lambda item: -item[1]))


def case_features(case: Case) -> Features:
    # Clamped to the range of the published tables, beyond which a linear term would say too much.
    load = _clamped_log2(case.rows_per_expert, -6, 11)
    width = _clamped_log2(case.intermediate_size, 6, 14)
    active = _clamped_log2(min(case.rows_per_expert, 1) * case.num_local_experts, 0, 9)
    return {
        "constant": 1.0,
        **{f"load>{knot}": min(max(load - knot, 0.0), 2.0) / 2 for knot in _LOAD_KNOTS},
        "load": load / 4,
        "width": (width - 10) / 2,
        "narrow": max(9 - width, 0.0),
        "underfilled": max(14 - width - active, 0.0) / 2,  # too few weight columns in use to occupy every SM
        "ragged_64": float(case.intermediate_size % 128 != 0),
        "ragged_128": float(case.intermediate_size % 256 != 0),
        "fp8": float(case.precision.quantized),
        "block_scales": float(case.precision is Precision.FP8_BLOCK),
        "fp8_busy": case.precision.quantized * _busy(case),
        "block_scales_busy": (case.precision is Precision.FP8_BLOCK) * _busy(case),
        "ampere": float(case.arch in (80, 87)),
        "blackwell": float(100 <= case.arch < 120),
        "small_shared_memory": float(case.arch in (86, 89) or case.arch >= 120),
    }


def chosen_features(case: Case, chosen: Sequence[int]) -> Features:
    features = {f"{name}={value}": 1.0 for name, value in zip(CHOICES, chosen, strict=False) if name != "GROUP_SIZE_M"}
    if len(chosen) > 1:
        features["busy_by_N"] = _busy(case) * (math.log2(chosen[1]) - 7)
    return features


def _busy(case: Case) -> float:
    """From 0 where reading the weights takes the time, to 1 where arithmetic does."""
    return (_clamped_log2(case.rows_per_expert, 4, 7) - 4) / 3


def _clamped_log2(value: float, low: float, high: float) -> float:
    return min(max(math.log2(value), low), high)


def _logits(weights: Mapping[str, Sequence[float]], features: Features, start: list[float]) -> list[float]:
    for name, value in features.items():
        if name in weights:
            start = [logit + value * weight for logit, weight in zip(start, weights[name], strict=True)]
    return start


@functools.cache
def _weights() -> Weights:
    return json.loads(WEIGHTS_PATH.read_text(encoding="utf-8"))["weights"]
