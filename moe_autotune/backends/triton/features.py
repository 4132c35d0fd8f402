"""A case for each feature and precision of the kernels, to check them on a device."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from moe_autotune.backends.triton.compiler import cannot_build
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.device import Device
from moe_autotune.core.formats.rounding import E4M3_MAX, group_amax, spread, to_e4m3
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.core.tactic import Tactic, Value
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.kernels.triton.schedule import input_group
from moe_autotune.kernels.weights import Batch, ExpertWeights, QuantizedBatch

_PROBLEM = Problem(num_experts=6, top_k=3, hidden_size=256, intermediate_size=256, ep_size=2)
_TILING = {"block_m": 64, "block_n": 128, "warps": 8, "stages": 2, "group_m": 1}
# With every route on one expert, these fill two row tiles and start a third; or fill one and start a second.
_UNSORTED_TOKENS = 11
_SORTED_TOKENS = 23
_PADDING_ROWS = 3
# The looping form of a case. Its depth outlasts any pipeline, and its tiles fill a large GPU several times over.
_EXTRA_DEPTH = 768
_LOOPING_TOKENS = (1500, 42)  # the second is as many as go without the sort, or with split-K
_LOOPING_STAGES = (4, 3, 2)
_LOOPING_SMS = 2

_PRECISIONS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8": {"precision": "fp8"},
    "fp8 per channel": {"precision": "fp8", "per_channel": True},
    "fp8_block": {"precision": "fp8_block"},
}
_RAGGED = {"hidden_size": 200, "intermediate_size": 136, "has_bias": True}
_NARROW = {"hidden_size": 208, "intermediate_size": 80}  # ragged, in rows that TMA can store
_SPLIT = {"has_bias": True}
_LATE: dict[str, Value] = {"pdl": True, "late_wait": True}
_CLAMPED = Activation(alpha=1.702, beta=1.0, limit=1.5)

# By name: changes to the problem, and to the tactic. A tiling's field stands for both GEMMs' parameters.
_FEATURES: dict[str, tuple[dict[str, Any], dict[str, Value]]] = {
    **{name: (shape, {}) for name, shape in _PRECISIONS.items()},
    **{f"{name}, no sort": (shape, {"sort": False, "block_n": 64}) for name, shape in _PRECISIONS.items()},
    **{
        f"{name}, ragged, bias": ({**shape, **_RAGGED}, {"block_m": 32, "block_n": 64})
        for name, shape in _PRECISIONS.items()
    },
    "fp16, odd sizes": (
        {"precision": "fp16", "hidden_size": 67, "intermediate_size": 35},
        {"block_n": 32, "block_k": 32},
    ),
    "geglu": ({"activation": Activation("geglu")}, {}),
    "geglu_tanh": ({"activation": Activation("geglu_tanh")}, {}),
    "relu2": ({"activation": Activation("relu2", gated=False)}, {}),
    "clamped swiglu": ({"activation": _CLAMPED}, {}),
    "swap-AB": ({}, {"swap_ab": True, "block_m": 16}),
    "TMA": ({}, {"tma": True}),
    "persistent, grouped": ({}, {"persistent": 1, "group_m": 4}),
    "strided": ({}, {"strided": True, "block_m": 32}),
    "PDL": ({}, {"pdl": True}),
    "fp8, exact sums": (_PRECISIONS["fp8"], {"fast_accumulate": False}),
    "fp8 per channel, one tile wide": ({**_PRECISIONS["fp8 per channel"], "intermediate_size": 96}, {}),
    "fp8_block, TMA, persistent": (_PRECISIONS["fp8_block"], {"tma": True, "persistent": 1}),
    "fp8_block, no sort, swap-AB, TMA, PDL, separate quantization": (
        _PRECISIONS["fp8_block"],
        {"sort": False, "block_n": 64, "swap_ab": True, "tma": True, "pdl": True, "inline_quantize": False},
    ),
    "fp8_block, scales ahead": (_PRECISIONS["fp8_block"], {"scales_ahead": True}),
    "no sort, split-K, bias, late wait": (_SPLIT, {"sort": False, "split_k": 2, **_LATE}),
    "fp8_block, split-K, strided, late wait": (
        {**_SPLIT, **_PRECISIONS["fp8_block"]},
        {"block_m": 16, "split_k": 2, "strided": True, **_LATE},
    ),
    "late wait": (_NARROW, _LATE),
    "fp8_block, subtiles, persistent": ({**_NARROW, **_PRECISIONS["fp8_block"]}, {"persistent": 1, "subtiles": 2}),
    "TMA stores, subtiles, unflattened": (
        _NARROW,
        {"tma_store": True, "subtiles": 4, "persistent": 1, "flatten": False},
    ),
    "fp8, TMA stores": ({**_NARROW, **_PRECISIONS["fp8"]}, {"tma_store": True}),
    "TMA stores, persistent": (_NARROW, {"tma_store": True, "subtiles": 2, "persistent": 1}),
    "specialised warps": ({}, {"warp_specialize": True, "tma": True, "down_persistent": 1}),
}
# The features that are checked once more, on hidden states that are FP8 already.
_WITH_QUANTIZED_HIDDEN = ("fp8_block", "fp8", "fp8 per channel, no sort")


class FeatureCase(NamedTuple):
    name: str
    space: TritonSpace
    tactic: Tactic
    tokens: int
    skipped: str | None  # why the device cannot run it
    quantized_hidden: bool = False


def feature_cases(device: Device) -> list[FeatureCase]:
    """Every case, those that the device cannot run included."""
    cases = {name: _case(name, device, *changes) for name, changes in _FEATURES.items()}
    quantized = [
        cases[name]._replace(name=f"{name}, FP8 hidden states", quantized_hidden=True)
        for name in _WITH_QUANTIZED_HIDDEN
    ]
    return [*cases.values(), *quantized]


def looping_case(case: FeatureCase) -> FeatureCase:
    """The case with full pipelines, and with several tiles for each program that loops.

    Only there does one tile's store overlap the next one's loads, which is where a miscompile is likeliest.
    """
    if case.skipped:
        return case
    problem = case.space.problem
    is_one_tile_wide = problem.per_channel and problem.intermediate_size < _TILING["block_n"]
    deeper = dataclasses.replace(
        problem,
        hidden_size=problem.hidden_size + _EXTRA_DEPTH,
        intermediate_size=problem.intermediate_size + (0 if is_one_tile_wide else _EXTRA_DEPTH),
    )
    space = TritonSpace(deeper, dataclasses.replace(case.space.device, sm_count=_LOOPING_SMS))
    for tokens, stages in itertools.product(_LOOPING_TOKENS, _LOOPING_STAGES):
        tactic = case.tactic.changed({"up_stages": stages, "down_stages": stages})
        if not (reason := space.rejects(tactic, tokens)):
            break
    return FeatureCase(f"{case.name}, looping", space, tactic, tokens, reason, case.quantized_hidden)


def awkward_batches(problem: Problem, tokens: int, device: torch.device) -> dict[str, Batch]:
    """Routings that a kernel could get wrong, for the last of the problem's ranks."""
    batch, first = synthetic_batch(problem, tokens, device), problem.first_expert(problem.ep_ranks[-1])
    gaps = batch.topk_ids.masked_fill(batch.topk_ids == first + 1, -1)
    too_large = batch.topk_ids.long().masked_fill(gaps < 0, 2**32 + first)  # its low half is a local expert's id
    return {
        "an empty expert and ids of -1": batch._replace(topk_ids=gaps),
        "every route on one expert": batch._replace(topk_ids=torch.full_like(gaps, first + 1)),
        "no local route": batch._replace(topk_ids=torch.full_like(gaps, first - 1)),
        "int64 ids and 16-bit weights": Batch(batch.hidden, too_large, batch.topk_weights.to(batch.hidden.dtype)),
    }


def as_an_engine_quantizes(problem: Problem, weights: ExpertWeights, batch: Batch) -> QuantizedBatch:
    """Rounded as the reference rounds it, and laid out as SGLang has it: with padding, and scales by column."""
    hidden = torch.nn.functional.pad(batch.hidden.float(), (0, 0, 0, _PADDING_ROWS))
    if group := input_group(problem, problem.hidden_size):
        scale = group_amax(hidden, group) / E4M3_MAX
        scale = scale.T.contiguous().T
        divisors = spread(scale, group, problem.hidden_size)
    else:
        assert weights.gate_up.input_scale is not None
        scale = divisors = weights.gate_up.input_scale.clone()
    return QuantizedBatch(to_e4m3(hidden / divisors), batch.topk_ids, batch.topk_weights, scale)


def check_case(case: FeatureCase, device: torch.device, replays: int = 0) -> str | None:
    """How the kernels' result differs from the reference's or from that of `replays` replays of a graph, or None."""
    problem, runner = case.space.problem, TritonRunner(case.space, device)
    weights, first_expert = synthetic_weights(problem, device), problem.first_expert(problem.ep_ranks[-1])
    for name, batch in awkward_batches(problem, case.tokens, device).items():
        out = torch.full_like(batch.hidden, torch.nan)
        workspace = torch.full((runner.workspace_bytes(case.tokens),), 0xFF, dtype=torch.uint8, device=device)
        given = as_an_engine_quantizes(problem, weights, batch) if case.quantized_hidden else batch
        call = functools.partial(runner.run, case.tactic, runner.pack(weights), given, out, workspace, first_expert)
        call()
        if reason := mismatch(problem, out, reference_moe(problem, weights, batch, first_expert)):
            return f"with {name}, {reason}"
        if replays and (count := _differing_replays(call, out, workspace, replays)):
            return f"with {name}, {count} of {replays} replays differ from the first run"
    return None


def _differing_replays(call: Callable[[], None], out: torch.Tensor, workspace: torch.Tensor, replays: int) -> int:
    """A race that spoils too few values for the reference's tolerance still changes some bits."""
    first = out.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    differing = torch.zeros((), dtype=torch.int64, device=out.device)
    for _ in range(replays):
        out.fill_(torch.nan)
        workspace.fill_(0xFF)
        graph.replay()
        differing += (out != first).any()
    return int(differing)


def _case(name: str, device: Device, shape: dict[str, Any], changes: dict[str, Value]) -> FeatureCase:
    space = TritonSpace(dataclasses.replace(_PROBLEM, **shape), device)
    sort = changes.get("sort", True)
    tokens = _SORTED_TOKENS if sort else _UNSORTED_TOKENS
    if reason := space.unsupported():
        return FeatureCase(name, space, Tactic(space.name, {}), tokens, reason)
    wanted = {**_TILING, "block_m": 64 if sort else 16, "sort": sort, "inline_quantize": not sort}
    wanted |= {"block_k": 128 // space.gemms[0].item_bytes, "fast_accumulate": True, "strided": False, **changes}
    fields = {key: key.removeprefix("up_").removeprefix("down_") for key in space.parameter_names()}
    for_both = {key: wanted[field] for key, field in fields.items() if field in wanted}
    for_one = {key: wanted[key] for key in fields if key in wanted}
    tactic = space.default(tokens).changed({**for_both, **for_one})
    if missing := [field for field in changes if field not in {*fields, *fields.values()}]:
        return FeatureCase(name, space, tactic, tokens, f"has no {missing[0]} on sm_{device.arch}")
    return FeatureCase(
        name, space, tactic, tokens, space.rejects(tactic, tokens) or cannot_build(space.schedule(tactic))
    )
