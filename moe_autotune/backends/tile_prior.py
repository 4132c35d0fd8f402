"""The prior: how likely each Triton configuration is to win, before anything is timed.

Two networks of one small hidden layer give the chance of each tile, and then of the other parameters given the tile.
Their weights, in tile_prior.json, are fitted by benchmarks/derive_tile_prior.py to the tuned tables that the
contributors to vLLM 0.35 and SGLang 1.0.1 published (Apache-2.0).
"""

import functools
import itertools
import json
import math
import operator
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from moe_autotune.core.device import Device, Family
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import KIB

WEIGHTS_PATH = Path(__file__).with_suffix(".json")

# The tile's parameters come first. Together they span the search space of vLLM's tuning script.
CHOICES = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
TILE_PARAMETERS = 3
TILES = tuple(itertools.product(*list(CHOICES.values())[:TILE_PARAMETERS]))
SCHEDULES = tuple(itertools.product(*list(CHOICES.values())[TILE_PARAMETERS:]))
_SMALL_SHARED_BYTES = 128 * KIB
_LOAD_KNOTS = (1, 3, 4, 5, 6, 7, 9)

Features = Mapping[str, float]
Chances = dict[tuple[int, ...], float]  # the likeliest first


class Case(NamedTuple):
    """What the prior knows of a call."""

    rows_per_expert: float
    num_local_experts: int
    intermediate_size: int
    precision: Precision
    device: Device


class Network(NamedTuple):
    """A layer of tanh units, then a softmax."""

    hidden: Mapping[str, Sequence[float]]  # for each feature, its weight in each unit
    output: Sequence[Sequence[float]]  # for each choice, a weight for each unit and then a bias

    def chances(self, features: Features) -> list[float]:
        terms = ([value * weight for weight in self.hidden[name]] for name, value in features.items() if value)
        units = [*(math.tanh(sum(column)) for column in zip(*terms, strict=True)), 1.0]
        odds = [math.exp(sum(map(operator.mul, units, row))) for row in self.output]
        total = sum(odds)
        return [odd / total for odd in odds]


class Prior(NamedTuple):
    tile: Network  # over `TILES`
    schedule: Network  # over `SCHEDULES`

    @classmethod
    def load(cls, path: Path) -> "Prior":
        record = json.loads(path.read_text(encoding="utf-8"))
        return cls(*(Network(**record[name]) for name in cls._fields))

    def tile_chances(self, case: Case) -> Chances:
        return _likeliest_first(dict(zip(TILES, self.tile.chances(case_features(case)), strict=True)))

    def config_chances(self, case: Case) -> Chances:
        features = case_features(case)
        joint: Chances = {}
        for tile, chance in self.tile_chances(case).items():
            shares = self.schedule.chances({**features, **tile_features(tile)})
            joint |= {tile + schedule: chance * share for schedule, share in zip(SCHEDULES, shares, strict=True)}
        return _likeliest_first(joint)


def tile_scores(problem: Problem, device: Device, tokens: int) -> Chances:
    """Each (BLOCK_M, BLOCK_N, BLOCK_K) with its chance of winning, the likeliest first."""
    return _shipped_prior().tile_chances(case_of(problem, device, tokens))


def config_scores(problem: Problem, device: Device, tokens: int) -> Chances:
    """As `tile_scores`, for a value of every parameter in `CHOICES`."""
    return _shipped_prior().config_chances(case_of(problem, device, tokens))


def case_of(problem: Problem, device: Device, tokens: int) -> Case:
    rows = tokens * problem.top_k / problem.num_experts
    return Case(rows, problem.num_local_experts, problem.intermediate_size, problem.precision, device)


def case_features(case: Case) -> Features:
    # Clamped to the range of the published tables, beyond which a linear term would say too much.
    load = _clamped_log2(case.rows_per_expert, -6, 11)
    width = _clamped_log2(case.intermediate_size, 6, 14)
    active = _clamped_log2(min(case.rows_per_expert, 1) * case.num_local_experts, 0, 9)
    few_stages_fit = case.device.shared_bytes < _SMALL_SHARED_BYTES
    return {
        "constant": 1.0,
        **{f"load>{knot}": min(max(load - knot, 0.0), 2.0) / 2 for knot in _LOAD_KNOTS},
        "load": load / 4,
        "width": (width - 10) / 2,
        "experts": (_clamped_log2(case.num_local_experts, 0, 9) - 5) / 2,
        "narrow": max(9 - width, 0.0),
        "underfilled": max(14 - width - active, 0.0) / 2,  # too few weight columns in use to occupy every SM
        "ragged_64": float(case.intermediate_size % 128 != 0),
        "ragged_128": float(case.intermediate_size % 256 != 0),
        "fp8": float(case.precision.facts.is_fp8),
        "block_scales": float(case.precision.facts.block_scaled),
        "fp8_busy": case.precision.facts.is_fp8 * _busy(case),
        "block_scales_busy": case.precision.facts.block_scaled * _busy(case),
        "ampere": float(case.device.family is Family.AMPERE and not few_stages_fit),
        "blackwell": float(case.device.family is Family.BLACKWELL),
        "h20": float(bool(re.search(r"H20(?!\d)", case.device.name))),  # Hopper's bandwidth, with far less arithmetic
        "small_shared_memory": float(few_stages_fit),
    }


def tile_features(tile: Sequence[int]) -> Features:
    sides = list(CHOICES.items())[:TILE_PARAMETERS]
    return {
        f"{name}={choice}": float(choice == side)
        for (name, choices), side in zip(sides, tile, strict=True)
        for choice in choices
    }


def _busy(case: Case) -> float:
    """From 0 where reading the weights takes the time, to 1 where arithmetic does."""
    return (_clamped_log2(case.rows_per_expert, 4, 7) - 4) / 3


def _clamped_log2(value: float, low: float, high: float) -> float:
    return min(max(math.log2(value), low), high)


def _likeliest_first(chances: Chances) -> Chances:
    return dict(sorted(chances.items(), key=lambda item: -item[1]))


@functools.cache
def _shipped_prior() -> Prior:
    return Prior.load(WEIGHTS_PATH)
