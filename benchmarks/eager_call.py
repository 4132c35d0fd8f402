"""The host's time in one eager layer call: `TunedMoE` beside vLLM's `fused_experts`, where that is installed.

    python benchmarks/eager_call.py
    REHEARSE_VALUES=0 tests/rehearsal/rehearse python benchmarks/eager_call.py    # without a GPU

It never waits for a kernel, so it says nothing of their speed. A real driver adds its own time for each launch.
"""

import argparse
import functools
import importlib.util
import math
import sys
import timeit
from collections.abc import Callable

import torch
from kernel_cases import MODELS, add_case_options

from moe_autotune import Problem, TacticCache
from moe_autotune.backends import make_space
from moe_autotune.cache import BackendResult, Winner
from moe_autotune.core.environment import current_environment
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.tactic import Params
from moe_autotune.kernels.weights import Batch, ExpertWeights, Projection, gemm_sizes, projection_layout
from moe_autotune.runtime import TunedMoE

GPU = torch.device("cuda", 0)
CALLS_PER_LOOP = 20  # too few to fill the driver's queue

Call = Callable[[], object]


def blank_weights(problem: Problem) -> ExpertWeights:
    layouts = [projection_layout(problem, *sizes) for sizes in gemm_sizes(problem).values()]
    tensors = [
        {name: torch.empty(shape, dtype=dtype, device=GPU) for name, (shape, dtype) in layout.items()}
        for layout in layouts
    ]
    return ExpertWeights(*(Projection(**each) for each in tensors))


def routed_batch(problem: Problem, tokens: int) -> Batch:
    hidden = torch.zeros(tokens, problem.hidden_size, dtype=torch.bfloat16)
    weights, ids = torch.rand(tokens, problem.num_experts).topk(problem.top_k)
    return Batch(hidden.to(GPU), ids.int().to(GPU), weights.to(GPU))


def our_layer(problem: Problem, weights: ExpertWeights, tokens: int, changes: Params) -> TunedMoE | None:
    """With those changes to the default tactic, if this GPU can run that. The cache is never saved."""
    here = current_environment(GPU)
    space = make_space("triton", problem, here.device)
    tactic = space.default(tokens).changed(changes)
    if space.rejects(tactic, tokens):
        return None
    winner = Winner(tokens=tokens, params=tactic.params, latency_us=1, default_params={}, default_latency_us=1)
    backends = {"triton": BackendResult(winners=(winner,), piece_tokens=tokens)}
    cache = TacticCache(problem=problem, environment=here, recommended="triton", backends=backends)
    return TunedMoE(cache, *weights, ep_rank=0)


def vllm_call(problem: Problem, weights: ExpertWeights, batch: Batch) -> Call:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    options: dict[str, object] = {"global_num_experts": problem.num_experts}
    if problem.ep_size > 1:
        experts = torch.arange(problem.num_experts, dtype=torch.int32)
        options["expert_map"] = experts.masked_fill(experts >= problem.num_local_experts, -1).to(GPU)
    if problem.precision.quantized:
        scales = weights.gate_up.scale, weights.down.scale
        options["quant_config"] = fp8_w8a8_moe_quant_config(*scales, block_shape=[FP8_BLOCK, FP8_BLOCK])
    matrices = weights.gate_up.weight, weights.down.weight
    return functools.partial(fused_experts, batch.hidden, *matrices, batch.topk_weights, batch.topk_ids, **options)


def contenders(problem: Problem, weights: ExpertWeights, tokens: int) -> dict[str, Call]:
    batch = routed_batch(problem, tokens)
    as_from_topk = Batch(batch.hidden, batch.topk_ids.long(), batch.topk_weights.bfloat16())
    variants = {
        "TunedMoE": ({}, batch),
        "with TMA": ({"up_tma": True, "down_tma": True}, batch),
        "int64 ids, bf16 weights": ({}, as_from_topk),
    }
    calls: dict[str, Call] = {}
    for name, (changes, inputs) in variants.items():
        if layer := our_layer(problem, weights, tokens, changes):
            calls[name] = functools.partial(layer, *inputs)
    if importlib.util.find_spec("vllm"):
        calls["vLLM"] = vllm_call(problem, weights, batch)
    return calls


def host_times_us(calls: dict[str, Call], loops: int) -> dict[str, float]:
    """Each contender's best loop. They take turns, so that a busy machine slows all alike."""
    best_s = dict.fromkeys(calls, math.inf)
    for _ in range(loops):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            best_s[name] = min(best_s[name], timeit.timeit(call, number=CALLS_PER_LOOP))
    return {name: 1e6 * seconds / CALLS_PER_LOOP for name, seconds in best_s.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_case_options(parser, tokens=[1, 64])
    parser.add_argument("--loops", type=int, default=200)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device. Without one, run it under tests/rehearsal/rehearse: see --help.")
    print(f"Microseconds of host time per call, launching on: {torch.cuda.get_device_name(GPU)}")
    for model in options.models:
        weights = blank_weights(MODELS[model])
        for tokens in options.tokens:
            times_us = host_times_us(contenders(MODELS[model], weights, tokens), options.loops)
            print(f"{model} at {tokens}:", "; ".join(f"{name} {us:.1f}" for name, us in times_us.items()))


if __name__ == "__main__":
    main()
