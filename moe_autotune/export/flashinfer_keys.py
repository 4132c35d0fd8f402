"""The keys that FlashInfer's tuner forms from an engine's call, and our tactic for each."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from moe_autotune.backends.flashinfer_cutlass.call_forms import BACKEND, Caller, CallForm, call_forms
from moe_autotune.backends.flashinfer_cutlass.space import STAGES, fuses_finalize
from moe_autotune.cache import TacticCache
from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS, MAX_TOKENS, bucket_index, bucket_ladder
from moe_autotune.core.problem import Problem
from moe_autotune.core.versions import release
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.engine import CutlassUse

OPERATOR = "trtllm::fused_moe"
RUNNER = "MoERunner"
Key = tuple[object, ...]  # FlashInfer stores its `str`

_OPTIONS_IN_KEYS_FROM = (0, 6, 18)
_RANKS_IN_KEYS_BEFORE = (0, 7, 2)
_KEY_TOKENS = re.compile(r"\('trtllm::fused_moe::gemm[12]', 'MoERunner', \(\((\d{1,9}), ")
_DIRECT_USE = CutlassUse(  # by a program that calls FlashInfer itself
    caller=Caller(),
    refusal=lambda problem: None,
    keeps_default_cap=False,
    may_set_alltoall=True,
    keeps_second_output=False,
    fused_finalize_variable=None,
    store_variable="FLASHINFER_AUTOTUNE_CACHE_DIR",
    store_folder=None,
)


class Dtype(str):
    """A torch dtype's name, which prints in a key as the dtype itself does."""

    def __repr__(self) -> str:
        return f"torch.{self}"


def cutlass_use(engine: str) -> CutlassUse:
    return ENGINES[engine].cutlass if engine in ENGINES else _DIRECT_USE


def tuner_entries(cache: TacticCache, engine: str, known_keys: Iterable[str] = ()) -> dict[Key, int]:
    """The id for each key that we export. `known_keys` are those that the tuner's files already have."""
    sizes, larger_sizes = _split_sizes(cache, engine, known_keys)
    if engine not in ENGINES:  # a program only replays the file, and a gap would get it the first tactic of the list
        sizes += larger_sizes
    return _entries_at(sizes, cache, engine)


def filler_entries(cache: TacticCache, engine: str, known_keys: Iterable[str] = ()) -> dict[Key, int]:
    """The top bucket's ids for the sizes above it, which we never timed. An engine tunes those for itself."""
    _, larger_sizes = _split_sizes(cache, engine, known_keys)
    return _entries_at(larger_sizes, cache, engine)


def filler_origins(cache: TacticCache, engine: str, known_keys: Iterable[str]) -> Iterator[tuple[Key, Key]]:
    """Each filler's key, with that of the top bucket's entry which it repeats."""
    sizes, larger_sizes = _split_sizes(cache, engine, known_keys)
    origins = _entries_at(sizes[-1:], cache, engine)
    for tokens in larger_sizes:
        yield from zip(_entries_at([tokens], cache, engine), origins, strict=True)


def _entries_at(sizes: Sequence[int], cache: TacticCache, engine: str) -> dict[Key, int]:
    result, version = cache.backends[BACKEND], flashinfer_version(cache)
    use = cutlass_use(engine)
    entries: dict[Key, int] = {}
    forms = call_forms(cache.problem, use.caller, cache.environment.device)
    for form, tokens, stage in itertools.product(forms, sizes, STAGES):
        params = result.winners[bucket_index(result.buckets, tokens)].params
        biases = [shape[:2] if form.has_bias else (0,) for shape in (form.fc1_shape, form.fc2_shape)]
        shapes = ((tokens, form.input_width), form.fc1_shape, biases[0], form.fc2_shape, biases[1])
        fuses = fuses_finalize(cache.problem, params)
        for options in _key_options(form, cache.problem, use, release(version), fuses):
            entries[f"{OPERATOR}::{stage}", RUNNER, shapes, options] = int(params[stage])
    return entries


def finalize_forms(caches: Iterable[TacticCache]) -> set[bool]:
    """The values of `use_fused_finalize` that their winners need."""
    return {fuses_finalize(cache.problem, each.params) for cache in caches for each in cache.backends[BACKEND].winners}


def flashinfer_version(cache: TacticCache) -> str:
    return cache.environment.versions.get("flashinfer", "unknown")


def _split_sizes(cache: TacticCache, engine: str, known_keys: Iterable[str]) -> tuple[list[int], list[int]]:
    """FlashInfer's buckets as far as the one that holds our top bucket, and those above it."""
    buckets = cache.backends[BACKEND].buckets
    sizes = set(bucket_ladder(DEFAULT_TUNE_MAX_NUM_TOKENS))
    if not cutlass_use(engine).keeps_default_cap:  # a cap that is off the ladder is a bucket too
        sizes.update(buckets)
        sizes.update(int(match[1]) for match in map(_KEY_TOKENS.match, known_keys) if match)
    ladder = bucket_ladder(MAX_TOKENS)
    top_tokens = ladder[bucket_index(ladder, buckets[-1])]
    covered = {tokens for tokens in sizes if tokens <= top_tokens}
    return sorted(covered), sorted(sizes - covered)


def _key_options(
    form: CallForm, problem: Problem, use: CutlassUse, version: tuple[int, ...], fuses: bool
) -> Iterator[Key]:
    """What `MoERunner.get_cache_key_extras` may return in that version."""
    if version < _OPTIONS_IN_KEYS_FROM:
        yield ()
        return
    layouts: list[tuple[int, ...]] = [(form.tp_size, form.ep_size, 1)]
    if version < _RANKS_IN_KEYS_BEFORE:
        ranks = itertools.product(range(form.tp_size), problem.ep_ranks)
        layouts = [(form.tp_size, tp_rank, form.ep_size, ep_rank, 1, 0) for tp_rank, ep_rank in ranks]
    alltoall_choices = (False, True) if use.may_set_alltoall and form.ep_size > 1 else (False,)
    humming = min_latency = packed_weights = False
    pdl = True  # from sm90 on
    for layout, alltoall in itertools.product(layouts, alltoall_choices):
        yield (
            *map(Dtype, (form.input_dtype, form.weight_dtype, form.output_dtype)),
            *(form.top_k, *layout, alltoall),
            *(form.use_deepseek_fp8_block_scale, form.use_w4_group_scaling, form.use_mxfp8_act_scaling),
            *(humming, min_latency, pdl, form.activation_type, packed_weights, fuses),
        )
