"""How each engine calls `cutlass_fused_moe` for a problem, and the keys that FlashInfer's tuner forms from that."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from moe_autotune.backends.flashinfer_cutlass.call import (
    ACTIVATION_TYPES,
    ENGINE_ACTIVATION_TYPES,
    OPERANDS,
    precision_flags,
)
from moe_autotune.backends.flashinfer_cutlass.padding import (
    least_padded,
    padded,
    sglang_refusal,
    tactics_carry_over,
    vllm_refusal,
)
from moe_autotune.backends.flashinfer_cutlass.space import STAGES, CutlassSpace, release
from moe_autotune.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS, bucket_index, bucket_ladder
from moe_autotune.cache import TacticCache
from moe_autotune.problem import Precision, Problem

BACKEND = CutlassSpace.name
RUNNER = "MoERunner"
Key = tuple[object, ...]  # FlashInfer stores its `str`

_OPTIONS_IN_KEYS_FROM = (0, 6, 18)
_RANKS_IN_KEYS_BEFORE = (0, 7, 2)
_KEY_TOKENS = re.compile(r"\('trtllm::fused_moe::gemm[12]', 'MoERunner', \(\((\d{1,9}), ")


class Dtype(str):
    """A torch dtype's name, which prints in a key as the dtype itself does."""

    def __repr__(self) -> str:
        return f"torch.{self}"


class CallForm(NamedTuple):
    """What stays the same over all of a layer's calls, on every rank. Shapes are as stored."""

    input_dtype: str
    input_width: int
    weight_dtype: str
    output_dtype: str
    fc1_shape: tuple[int, ...]
    fc2_shape: tuple[int, ...]
    has_bias: bool
    top_k: int
    tp_size: int
    ep_size: int
    activation_type: int
    use_deepseek_fp8_block_scale: bool
    use_w4_group_scaling: bool
    use_mxfp8_act_scaling: bool


def call_forms(problem: Problem, engine: str) -> list[CallForm]:
    """The forms that the engine's call may take."""
    kernels = [] if engine == "sglang" else [padded(problem)]
    if engine != "vllm" and tactics_carry_over(problem) and least_padded(problem) not in kernels:
        kernels.append(least_padded(problem))
    return [form for kernel in kernels for form in _padded_call_forms(kernel, engine)]


def _padded_call_forms(kernel: Problem, engine: str) -> list[CallForm]:
    operands = OPERANDS[kernel.precision]
    experts, hidden, per_item = kernel.num_local_experts, kernel.hidden_size, operands.weights_per_item
    activation_types = ACTIVATION_TYPES if engine == "flashinfer" else ENGINE_ACTIVATION_TYPES
    form = CallForm(
        input_dtype=operands.input_dtype,
        input_width=hidden,
        weight_dtype=operands.weight_dtype,
        output_dtype=operands.output_dtype,
        fc1_shape=(experts, kernel.up_size, hidden // per_item),
        fc2_shape=(experts, hidden, kernel.intermediate_size // per_item),
        has_bias=kernel.has_bias,
        top_k=kernel.top_k,
        tp_size=kernel.tp_size,
        ep_size=kernel.ep_size,
        activation_type=activation_types[kernel.activation.name],
        **precision_flags(kernel.precision),
    )
    if kernel.precision is not Precision.NVFP4:
        return [form]
    # The GEMMs, and so the ids, are the same whoever quantizes the input. vLLM always does; SGLang may.
    quantized = form._replace(input_dtype="uint8", input_width=hidden // 2)
    return [quantized] if engine == "vllm" else [form, quantized]


def engine_refusal(problem: Problem, engine: str) -> str | None:
    """Why that engine never makes this problem's call, or None."""
    if engine == "vllm" and (reason := vllm_refusal(problem)):
        return f"vLLM cannot run {problem} with FlashInfer CUTLASS: {reason}"
    if engine == "sglang" and (reason := sglang_refusal(problem)):
        return f"SGLang's FlashInfer CUTLASS runner cannot take results for {problem}: {reason}"
    return None


def tuner_entries(cache: TacticCache, engine: str, known_keys: Iterable[str] = ()) -> dict[Key, int]:
    """The id for each key that the engine can look up. Sizes above the cache's top bucket repeat its tactic.

    A cap that is off the ladder is a bucket too, so those among the engine's `known_keys` are covered as well.
    """
    result, version = cache.backends[BACKEND], flashinfer_version(cache)
    sizes = set(bucket_ladder(DEFAULT_TUNE_MAX_NUM_TOKENS))
    if engine != "vllm":  # which always leaves FlashInfer's default cap
        sizes.update(result.buckets)
        sizes.update(int(match[1]) for match in map(_KEY_TOKENS.match, known_keys) if match)
    entries: dict[Key, int] = {}
    for form, tokens, stage in itertools.product(call_forms(cache.problem, engine), sorted(sizes), STAGES):
        tactic_id = int(result.winners[bucket_index(result.buckets, tokens)].params[stage])
        biases = [shape[:2] if form.has_bias else (0,) for shape in (form.fc1_shape, form.fc2_shape)]
        shapes = ((tokens, form.input_width), form.fc1_shape, biases[0], form.fc2_shape, biases[1])
        for options in _key_options(form, cache.problem, engine, release(version)):
            entries[f"trtllm::fused_moe::{stage}", RUNNER, shapes, options] = tactic_id
    return entries


def flashinfer_version(cache: TacticCache) -> str:
    return cache.environment.versions.get("flashinfer", "unknown")


def _key_options(form: CallForm, problem: Problem, engine: str, version: tuple[int, ...]) -> Iterator[Key]:
    """What `MoERunner.get_cache_key_extras` may return in that version."""
    if version < _OPTIONS_IN_KEYS_FROM:
        yield ()
        return
    layouts: list[tuple[int, ...]] = [(form.tp_size, form.ep_size, 1)]
    if version < _RANKS_IN_KEYS_BEFORE:
        ranks = itertools.product(range(form.tp_size), problem.ep_ranks)
        layouts = [(form.tp_size, tp_rank, form.ep_size, ep_rank, 1, 0) for tp_rank, ep_rank in ranks]
    alltoall_choices = (False, True) if engine != "vllm" and form.ep_size > 1 else (False,)
    humming = min_latency = packed_weights = False
    pdl = True  # from sm90 on
    for layout, alltoall in itertools.product(layouts, alltoall_choices):
        yield (
            *map(Dtype, (form.input_dtype, form.weight_dtype, form.output_dtype)),
            *(form.top_k, *layout, alltoall),
            *(form.use_deepseek_fp8_block_scale, form.use_w4_group_scaling, form.use_mxfp8_act_scaling),
            *(humming, min_latency, pdl, form.activation_type, packed_weights, not problem.deterministic),
        )
