import dataclasses
import multiprocessing

import pytest

from moe_autotune import CacheError, StaleCacheError, TacticCache
from moe_autotune.cache.folder import cache_paths
from moe_autotune.cache.selection import CacheSet
from moe_autotune.cache.store import store_results
from moe_autotune.cache.tactic_cache import recommend
from tests.support import CPU, H100, TINY, made_up_cache

WIDER = dataclasses.replace(TINY, hidden_size=256, intermediate_size=128)
GPU_BACKENDS = ("triton", "flashinfer_cutlass", "vllm_triton", "sglang_triton")


def store(folder, cache):
    return store_results(folder, cache.problem, cache.environment, cache.backends)[0]


def store_repeatedly(folder, cache, barrier):
    barrier.wait()
    for _ in range(5):
        TacticCache.load(store(folder, cache))


def test_eight_writers_in_one_folder_lose_nothing(tmp_path):
    context, problems = multiprocessing.get_context("fork"), (WIDER, dataclasses.replace(WIDER, top_k=2))
    caches, barrier = [made_up_cache(p, H100, name) for p in problems for name in GPU_BACKENDS], context.Barrier(8)
    writers = [context.Process(target=store_repeatedly, args=(tmp_path, cache, barrier)) for cache in caches]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 8
    assert [set(TacticCache.load(path).backends) for path in cache_paths(tmp_path)] == [set(GPU_BACKENDS)] * 2


def test_the_right_cache_is_found_and_a_miss_explains_the_closest(tmp_path):
    caches = [made_up_cache(problem, CPU, "cpu") for problem in (TINY, WIDER)]
    paths = [store(tmp_path, cache) for cache in caches]
    here = caches[0].environment
    assert CacheSet.load(tmp_path).find(WIDER, here).cache == caches[1]
    with pytest.raises(
        StaleCacheError, match=f"{paths[1].name} does not match:\n  top_k: tuned for 4, but here it is 2\n"
    ):
        CacheSet.load(tmp_path).find(dataclasses.replace(WIDER, top_k=2), here)


def test_a_damaged_cache_stops_only_its_own_problem_and_tuning_rebuilds_it(tmp_path):
    tiny, wider = (made_up_cache(problem, CPU, "cpu") for problem in (TINY, WIDER))
    store(tmp_path, tiny)
    store(tmp_path, wider).write_text("{")
    assert CacheSet.load(tmp_path).find(TINY, tiny.environment).cache == tiny
    with pytest.raises(CacheError, match="is damaged"):
        CacheSet.load(tmp_path).find(WIDER, tiny.environment)
    assert TacticCache.load(store(tmp_path, wider)) == wider


def test_the_recommended_backend_is_the_fastest_that_our_layer_can_run():
    def result(name, factor):
        made = made_up_cache(WIDER, H100, name).backends[name]
        winners = tuple(dataclasses.replace(winner, latency_us=factor * winner.latency_us) for winner in made.winners)
        return dataclasses.replace(made, winners=winners)

    results = {name: result(name, factor) for name, factor in zip(GPU_BACKENDS, (1, 0.9, 0.5, 2), strict=True)}
    assert recommend(results) == "flashinfer_cutlass"
    assert recommend({name: results[name] for name in GPU_BACKENDS[2:]}) == "vllm_triton"
