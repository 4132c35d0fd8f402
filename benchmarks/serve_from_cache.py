"""Runs `TunedMoE` from each cache in a folder, on random weights, and compares it with the plain reference.

python benchmarks/serve_from_cache.py tuned
"""

import argparse
import statistics

import torch

from moe_autotune import StaleCacheError, TacticCache
from moe_autotune.cache.folder import cache_paths
from moe_autotune.core.units import format_bytes, format_latency, format_tokens
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.measure.timing import sample_us
from moe_autotune.runtime import TunedMoE


def serve(cache: TacticCache, sizes: list[int]) -> None:
    problem, device = cache.problem, torch.device(cache.environment.device.kind)
    weights, rank = synthetic_weights(problem, device), problem.ep_ranks[0]
    layer = TunedMoE(cache, *weights, ep_rank=rank)
    print(f"{layer}, in a workspace of {format_bytes(layer.workspace.nbytes)}")
    for tokens in sizes:
        batch = synthetic_batch(problem, tokens, device)
        if reason := mismatch(
            problem, layer(*batch), reference_moe(problem, weights, batch, problem.first_expert(rank))
        ):
            raise SystemExit(f"Wrong result at {tokens} tokens: {reason}")
        latency_us = statistics.median(sample_us(lambda batch=batch: layer(*batch), device, 5))
        timing = f"{format_tokens(tokens):>13} {format_latency(latency_us):>10}"
        print(f"{timing}  matches the reference  {cache.lookup(tokens)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 50, 500])
    options = parser.parse_args()
    for path in cache_paths(options.folder):
        try:
            serve(TacticCache.load(path), options.tokens)
        except StaleCacheError as error:
            print(f"Passing over {path.name}. {error}")


if __name__ == "__main__":
    main()
