"""Where a backend's buckets end and how large its pieces are, decided before anything is allocated."""

from bisect import bisect_right
from dataclasses import dataclass

from moe_autotune.backends.space import Space
from moe_autotune.core.buckets import bucket_ladder
from moe_autotune.core.units import MIB
from moe_autotune.server.pieces import auto_piece_tokens, largest_piece

# The tuner's arena, which `tuning_bytes` must cover.
CHECK_TOKENS = 251  # the reference runs once, on this many tokens; checks draw their rows from them
CHECK_ROWS_AT_ONCE = 256
ROUTING_SAMPLES = 4
L2_FLUSH_BYTES = 256 * MIB  # twice a B200's L2
CUBLAS_BYTES = 96 * MIB  # torch keeps up to 33 MiB for each stream that has run a GEMM: ours, and graph capture's
# Expandable segments map pages of 20 MiB, apart for each stream and each pool of graphs.
PAGES_BYTES = 64 * MIB

# Why buckets end where they do. Only tuning can find the last.
LIMITS = {
    "tune_max_num_tokens": "the cap",
    "memory": "the limit of memory",
    "reachable_tokens": "the most tokens that reach the layer",
    "failures": "the last size at which a tactic worked",
    "time": "the last size that the time budget reached",
}


@dataclass(frozen=True)
class BucketPlan:
    """One backend's buckets. None at all means that not even one token fits."""

    buckets: tuple[int, ...]
    limited_by: str  # tune_max_num_tokens, memory or reachable_tokens
    tuning_bytes: int  # beyond one layer's weights; for one token if none fits
    piece_tokens: int
    runtime_workspace_bytes: int
    runtime_transient_bytes: int = 0  # held beside that buffer while a piece runs


def plan_buckets(space: Space, cap: int | None, reachable_tokens: int, budget_bytes: int) -> BucketPlan:
    """Buckets up to the least of the cap (None for `auto`), the reachable tokens and what the budget allows."""
    capped = cap is not None and cap < reachable_tokens
    wanted = bucket_ladder(min(cap or reachable_tokens, reachable_tokens))
    # Memory ends the buckets on a rung, never between two, so that more budget never removes a bucket.
    buckets = wanted[: bisect_right(wanted, budget_bytes, key=lambda tokens: tuning_bytes(space, tokens))]
    if not buckets:
        return BucketPlan((), "memory", tuning_bytes(space, 1), 0, 0)
    limited_by = "memory" if buckets != wanted else "tune_max_num_tokens" if capped else "reachable_tokens"
    auto_tokens = auto_piece_tokens(space.problem.num_experts, space.problem.top_k, buckets[-1])
    piece = largest_piece(bucket_ladder(min(auto_tokens, reachable_tokens)), space.scratch_bytes, budget_bytes)
    return BucketPlan(
        buckets=buckets,
        limited_by=limited_by,
        tuning_bytes=tuning_bytes(space, buckets[-1]),
        piece_tokens=piece,
        runtime_workspace_bytes=space.workspace_bytes(piece),
        runtime_transient_bytes=space.transient_bytes(piece),
    )


def tuning_bytes(space: Space, tokens: int, piece_tokens: int | None = None) -> int:
    """What a worker's allocator needs, beyond one layer's weights, to run up to `tokens`, whole or in pieces."""
    problem = space.problem
    hidden, up = problem.hidden_size, problem.up_size
    check_pool = CHECK_TOKENS * (hidden * (problem.hidden_item_bytes + 4) + 8 * problem.top_k)
    # Quantizing or dequantizing one expert's matrix makes several float32 copies of it.
    copies = 8 if problem.precision.quantized else 3
    reference = 4 * copies * (up * hidden + CHECK_TOKENS * max(up, hidden))
    inputs_and_output = 2 * hidden * problem.hidden_item_bytes + 4 * problem.top_k * (2 + ROUTING_SAMPLES)
    comparison = 24 * tokens + 3 * 4 * CHECK_ROWS_AT_ONCE * hidden
    flush, cublas, pages = (L2_FLUSH_BYTES, CUBLAS_BYTES, PAGES_BYTES) if space.device.kind == "cuda" else (0, 0, 0)
    scratch = space.scratch_bytes(min(tokens, piece_tokens or tokens))
    arena = scratch + tokens * inputs_and_output + comparison + flush
    # Weights are made, checked and packed before the arena exists, but padded ones stay larger.
    return pages + cublas + check_pool + space.packing_bytes() + max(reference, arena)
