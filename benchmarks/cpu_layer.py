"""`TunedMoE` on a CPU beside transformers' eager experts, in pairs on the same weights and batches.

moe-autotune tune granite-3.0-1b-a400m --device cpu -o tuned
python benchmarks/cpu_layer.py tuned
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from moe_autotune import TacticCache
from moe_autotune.cache.folder import cache_paths
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.runtime import TunedMoE


def latency_ms(layer: Callable[..., object], *batch: torch.Tensor) -> float:
    start_s = time.perf_counter()
    layer(*batch)
    return (time.perf_counter() - start_s) * 1000


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", help="a CPU cache of a SwiGLU model without EP, or a folder that holds one")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512])
    parser.add_argument("--batches", type=int, default=31)
    options = parser.parse_args()
    cache = TacticCache.load(cache_paths(options.cache)[0])
    problem, weights = cache.problem, synthetic_weights(cache.problem)
    shape = {"hidden_size": problem.hidden_size, "moe_intermediate_size": problem.intermediate_size}
    eager = Qwen3MoeExperts(Qwen3MoeConfig(num_experts=problem.num_experts, experts_implementation="eager", **shape))
    # A copy, so that neither finds weights in the processor's cache that the other has just read.
    eager.gate_up_proj.data, eager.down_proj.data = (part.weight.clone() for part in weights)
    tuned, gains = TunedMoE(cache, *weights), []
    print(f"{cache.environment.device.name}, {torch.get_num_threads()} threads: {problem}")
    print("tokens  eager ms  tuned ms   gain  tactic")
    for tokens in options.tokens:
        pairs_ms = []
        for seed in range(options.batches):
            hidden, ids, shares = synthetic_batch(problem, tokens, seed=seed)
            batch = hidden, ids.long(), shares.to(hidden.dtype)
            pairs_ms.append([latency_ms(layer, *batch) for layer in (eager, tuned)])
        torch.testing.assert_close(tuned(*batch), eager(*batch), atol=0.05, rtol=0.05)
        eager_ms, tuned_ms = map(statistics.median, zip(*pairs_ms, strict=True))
        gains.append(eager_ms / tuned_ms)
        print(f"{tokens:6}{eager_ms:10.2f}{tuned_ms:10.2f}{gains[-1]:6.2f}x  {cache.lookup(tokens)}")
    print(f"geometric mean {statistics.geometric_mean(gains):.2f}x")


if __name__ == "__main__":
    main()
