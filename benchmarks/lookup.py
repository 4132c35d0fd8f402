"""What one call of a `TunedMoE` pays before its kernels run, beside FlashInfer's `AutoTuner`. Needs no GPU.

Our side is the whole of the layer's call, as a server makes it, with only the backend's `run` left out: checking the
batch and the weights, allocating the output, finding the tactic, and taking the locks.

FlashInfer's side is the two `choose_one` calls that `cutlass_fused_moe` makes, on entries loaded from a file, and
none of its other checks. Its own runner needs a GPU, so one with no options takes its place, which only
shortens the keys.

    python benchmarks/lookup.py CACHE
"""

import argparse
import json
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moe_autotune import TacticCache
from moe_autotune.backends import make_runner
from moe_autotune.cache.folder import cache_paths
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.runtime import TunedMoE

TOKENS, BUCKET, TACTIC = 100, 128, 7


def flashinfer_lookup(cache: TacticCache) -> Callable[[int], list[int]]:
    from flashinfer.autotuner import AutoTuner, DynamicTensorSpec, TunableRunner, TuningConfig
    from flashinfer.fused_moe.core import get_hybrid_num_tokens_buckets, make_hybrid_bucket_mapper

    class MoERunner(TunableRunner):
        def get_valid_tactics(self, *_: Any) -> list[int]:
            return [TACTIC]

        def forward(self, *_: Any, **__: Any) -> None:
            raise NotImplementedError("only looked up")

    experts, hidden = cache.problem.num_local_experts, cache.problem.hidden_size
    up, down = (experts, cache.problem.up_size, hidden), (experts, hidden, cache.problem.intermediate_size)
    rows, gate_up, down_weight = (torch.empty(shape, device="meta") for shape in ((TOKENS, hidden), up, down))
    spec = DynamicTensorSpec((0,), (0,), get_hybrid_num_tokens_buckets(8192), make_hybrid_bucket_mapper(8192))
    config, runners, tuner = TuningConfig(dynamic_tensor_specs=(spec,)), [MoERunner()], AutoTuner.get()
    operators = ("trtllm::fused_moe::gemm1", "trtllm::fused_moe::gemm2")
    shapes = ((BUCKET, hidden), up, (0,), down, (0,))
    entries = {str((name, "MoERunner", shapes, ())): ["MoERunner", TACTIC] for name in operators}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "entries.json").write_text(json.dumps(entries))
        tuner.load_configs(str(Path(folder, "entries.json")))

    def lookup(tokens: int) -> list[int]:
        inputs = [rows, gate_up, None, down_weight, None]
        return [tuner.choose_one(name, runners, config, inputs)[1] for name in operators]

    if lookup(TOKENS) != [TACTIC, TACTIC]:
        raise SystemExit("This FlashInfer forms its keys differently, so its lookups would only time a miss.")
    return lookup


def layer_call(cache: TacticCache) -> Callable[[int], object]:
    problem, device = cache.problem, cache.environment.device.kind
    layer = TunedMoE(cache, *synthetic_weights(problem, device), ep_rank=problem.ep_ranks[0])
    batch = synthetic_batch(problem, TOKENS, device)
    runner: Any = type(make_runner(cache.space(layer.backend), torch.device(device)))
    chosen = []
    runner.run = lambda _, tactic, *rest: chosen.append(tactic)
    layer(*batch)
    if chosen != [cache.lookup(TOKENS)]:
        raise SystemExit(f"Give a cache whose buckets reach {TOKENS} tokens, or this would time another path.")
    runner.run = lambda *_: None
    return lambda _: layer(*batch)


def latency_us(lookup: Callable[[int], object]) -> float:
    timer = timeit.Timer("lookup(tokens)", globals={"lookup": lookup, "tokens": TOKENS})
    count, _ = timer.autorange()
    return min(timer.repeat(7, count)) / count * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", help="a cache, or a folder that holds one")
    cache = TacticCache.load(cache_paths(parser.parse_args().cache)[0])
    ours_us = latency_us(layer_call(cache))
    print(f"TunedMoE, without its kernels  {ours_us:.1f} us, over {len(cache.buckets)} buckets")
    theirs_us = latency_us(flashinfer_lookup(cache))
    print(f"FlashInfer's two lookups       {theirs_us:.1f} us")


if __name__ == "__main__":
    main()
