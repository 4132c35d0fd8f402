"""Small problems, and caches for them in which every bucket has ids of its own."""

from moe_autotune import Activation, Problem, Tactic
from moe_autotune.core.buckets import bucket_index, bucket_ladder
from tests.flashinfer_stand_in import gpu_for
from tests.flashinfer_stand_in.binding import TACTIC_COUNTS
from tests.support import made_up_cache

BACKEND = "flashinfer_cutlass"
GPT_OSS = {"activation": Activation(alpha=1.702, beta=1, limit=7), "has_bias": True}
# The limits are far below the models' own (7 and 10), so that synthetic values reach them.
ACTIVATIONS = (
    Activation(),
    Activation(alpha=1.702, beta=1, limit=1.5),
    Activation(limit=1),
    Activation("geglu"),
    Activation("geglu_tanh"),
    Activation("relu2", gated=False),
)


def problem_of(precision, **changes):
    sizes = {"num_experts": 4, "top_k": 2, "hidden_size": 256, "intermediate_size": 128}
    return Problem(precision=precision, **{**sizes, **changes})


def ids_for(problem, tokens, device=None):
    """The ids that `cache_for` gives the bucket of `tokens`."""
    if problem.precision == "fp8_block":
        return [-1, -1]
    rung = bucket_index(bucket_ladder(2**20), tokens)
    arch = (device or gpu_for(problem.precision)).arch
    first_count = TACTIC_COUNTS[arch, problem.precision][0]
    if (arch, problem.precision) == (90, "mxfp4"):  # only tiles that are 128 deep fit every layer
        rung = rung // 2 * 12 + rung % 2
    return [1 + rung, first_count + 2 + rung]


def cache_for(problem, device=None, **options):
    def choose(space, tokens):
        return Tactic(BACKEND, dict(zip(("gemm1", "gemm2"), ids_for(problem, tokens, device), strict=True)))

    return made_up_cache(problem, device or gpu_for(problem.precision), BACKEND, choose=choose, **options)
