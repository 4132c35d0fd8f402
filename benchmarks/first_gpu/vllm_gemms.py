"""vLLM's two Triton GEMMs, run from its source where vLLM itself cannot be installed.

Its sort, activation, quantization and sum are C++. PyTorch does that work here, outside the timing, so the figure is
a lower bound on vLLM's layer.
"""

import ast
import functools
import json
import os
import re
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.formats.rounding import E4M3_MAX, group_amax, spread, to_e4m3
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div
from moe_autotune.kernels.reference import activate
from moe_autotune.kernels.synthetic import synthetic_batch
from moe_autotune.kernels.weights import Batch, ExpertWeights, Projection
from moe_autotune.measure.accuracy import CheckPool
from moe_autotune.measure.routing import Routing, routing_turns
from moe_autotune.measure.timing import Call, make_stopwatch
from moe_autotune.measure.trial import WrongResultError

_FUNCTIONS = {
    "utils.py": ("enable_swap_ab",),
    "fused_moe.py": (
        *("write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel"),
        *("get_config_file_name", "get_moe_configs", "get_default_config"),
    ),
}
_UNSORTED_SPARSITY = 4  # with at least this many experts for each route, vLLM skips its sort
_ROUNDS = 5


def vllm_folder(given: Path) -> Path:
    """The folder `fused_moe` in a checkout of vLLM, in its package or in site-packages, or that folder itself."""
    inner = Path("model_executor/layers/fused_moe")
    for folder in (given, given / inner, given / "vllm" / inner):
        if all((folder / name).is_file() for name in _FUNCTIONS):
            return folder.resolve()
    raise InputError(
        f"--vllm: {given} holds no {inner}/fused_moe.py. Name the folder of vLLM's source, or of its unzipped wheel."
    )


def load_functions(folder: Path, device: Device) -> SimpleNamespace:
    """Those functions of vLLM's, with what they ask of the rest of it answered for a default server on that GPU."""
    platform = SimpleNamespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_device_capability=lambda arch: arch == device.arch,
        is_device_capability_family=lambda arch: arch // 10 == device.arch // 10,
    )
    names: dict[str, Any] = {
        **{"functools": functools, "json": json, "os": os, "torch": torch, "triton": triton, "tl": tl, "Any": Any},
        **dict.fromkeys(("logger", "warn_if_moe_use_td_ineffective", "set_triton_allocator"), mock.Mock()),
        "__name__": "vllm_gemms",
        "__file__": str(folder / "fused_moe.py"),
        "current_platform": platform,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None),
        "get_device_name_as_file_name": lambda: re.sub(r"[\s/]+", "_", device.name),
        "resolve_moe_use_td": lambda: False,
    }
    for file, wanted in _FUNCTIONS.items():
        module = ast.parse((folder / file).read_text(encoding="utf-8"))
        module.body = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name in wanted]
        exec(compile(module, folder / file, "exec"), names)  # under the file's name, where Triton reads the source
        if missing := set(wanted) - names.keys():
            raise InputError(f"{folder / file} has no {min(missing)}. Use the source of vLLM 0.35.")
    return SimpleNamespace(**names)


class Tiles(NamedTuple):
    """What vLLM's sort gives its GEMMs."""

    routes: Tensor | None  # by expert, each expert's padded to whole tiles
    experts: Tensor  # of each tile
    padded_routes: Tensor


class VllmGemms:
    """For the problem's first rank."""

    def __init__(self, vllm: SimpleNamespace, problem: Problem, weights: ExpertWeights) -> None:
        self._vllm, self._problem, self._weights = vllm, problem, weights
        self._block = [FP8_BLOCK] * 2 if problem.format.block_scaled else None

    def run(self, batch: Batch) -> tuple[Tensor, Call]:
        """The layer's output, and a call that repeats its two GEMMs."""
        problem, (tokens, top_k) = self._problem, batch.topk_ids.shape
        config = self._config(tokens)
        tiles = self._tiles(batch.topk_ids, config["BLOCK_SIZE_M"])
        sums = batch.hidden.new_zeros(tokens, top_k, problem.up_size)
        up = self._gemm(batch.hidden, self._weights.gate_up, sums, None, tiles, config)
        up()
        activations = activate(problem.activation, sums.flatten(0, 1).float()).to(sums.dtype)
        results = batch.hidden.new_zeros(tokens, top_k, problem.hidden_size)
        down = self._gemm(activations, self._weights.down, results, batch.topk_weights, tiles, config)
        down()
        return results.sum(1), lambda: (up(), down())

    def _config(self, tokens: int) -> dict[str, int]:
        problem = self._problem
        shape = problem.num_local_experts, problem.intermediate_size
        dtype = "fp8_w8a8" if self._block else None
        if table := self._vllm.get_moe_configs(*shape, dtype, *(self._block or ())):
            return table[min(table, key=lambda row: abs(row - tokens))]
        return self._vllm.get_default_config(tokens, *shape, problem.hidden_size, problem.top_k, dtype, self._block)

    def _tiles(self, ids: Tensor, height: int) -> Tiles:
        problem, ids = self._problem, ids.flatten()
        count = len(ids)
        if problem.ep_size == 1 and count * _UNSORTED_SPARSITY <= problem.num_experts:
            return Tiles(None, ids.clone(), ids.new_full((1,), count * height))
        room = count + min(count, problem.num_experts) * (height - 1)
        routes, experts = ids.new_full((room,), count), ids.new_full((ceil_div(room, height),), -1)
        tile = 0
        for expert in range(problem.num_local_experts):
            own = torch.where(ids == expert)[0]
            end = tile + ceil_div(len(own), height)
            routes[tile * height :][: len(own)] = own
            experts[tile:end] = expert
            tile = end
        return Tiles(routes, experts, ids.new_full((1,), tile * height))

    def _gemm(
        self, inputs: Tensor, weights: Projection, out: Tensor, shares: Tensor | None, tiles: Tiles, config: Any
    ) -> Call:
        scales = None
        if self._block:
            scales = group_amax(inputs.float(), FP8_BLOCK) / E4M3_MAX
            inputs = to_e4m3(inputs.float() / spread(scales, FP8_BLOCK, inputs.shape[1]))
        return functools.partial(
            self._vllm.invoke_fused_moe_triton_kernel,
            *(inputs, weights.weight, out, scales, weights.scale, shares, *tiles),
            mul_routed_weight=shares is not None,
            top_k=self._problem.top_k if shares is None else 1,
            config=config,
            compute_type=getattr(tl, str(out.dtype).removeprefix("torch.")),
            use_fp8_w8a8=bool(self._block),
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=self._block,
        )


def time_gemms(gemms: VllmGemms, problem: Problem, pool: CheckPool, tokens: int, device: torch.device) -> float:
    """As `Meter` times a layer: in a graph, with a cold L2, on the same routings."""
    batch, stopwatch = synthetic_batch(problem, tokens, device), make_stopwatch(device)
    samples_us = []
    for ids in routing_turns(problem, Routing(), tokens, seed=0):
        _, call = gemms.run(batch._replace(topk_ids=ids.to(device)))
        replay = stopwatch.capture(call)
        samples_us += [stopwatch.time_us(replay) for _ in range(_ROUNDS)]
    rows = pool.fill(batch, draw=0)
    if reason := pool.mismatch(gemms.run(batch)[0], rows):
        raise WrongResultError(f"vLLM's GEMMs at {tokens:,} tokens: {reason}")
    return statistics.median(samples_us)
