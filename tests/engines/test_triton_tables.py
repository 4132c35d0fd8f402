"""Exported tables, read by vLLM's and SGLang's own loaders."""

import dataclasses
import functools
import itertools
import json
import random

import pytest

from moe_autotune.backends import make_space
from moe_autotune.cache import TacticCache
from moe_autotune.core.buckets import bucket_index
from moe_autotune.core.problem import Problem
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.triton.space import down_config, up_config
from moe_autotune.export.triton_tables import CacheTables
from moe_autotune.export.writer import export_caches
from tests.engines import cpu_engines
from tests.support import B200, H100, TRITON_BACKENDS, made_up_cache, run_cli, tune_on_cpu

H200 = dataclasses.replace(H100, name="NVIDIA H200")
TINY = Problem(num_experts=4, top_k=2, hidden_size=64, intermediate_size=64, ep_size=2)
QWEN3 = Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768)
DEEPSEEK = Problem(num_experts=256, top_k=8, hidden_size=7168, intermediate_size=256, precision="fp8_block", tp_size=8)
each_engine = pytest.mark.parametrize("engine", TRITON_BACKENDS)


def random_tactic(space, tokens):
    """One of a few, so that neighbouring buckets sometimes agree, with a change from every stage."""
    choose = random.Random(random.Random(tokens).randrange(3)).choice
    candidates = space.candidates(16)
    return functools.reduce(lambda t, stage: t.changed(choose(stage[:8])), candidates.stages, candidates.default)


def exported_environment(tmp_path, engine, cache):
    cache.save(tmp_path / "a.cache.json")
    (export,) = export_caches([tmp_path], engine, tmp_path / "out").exports
    return export.environment


@functools.cache
def rows(tactic):
    return up_config(tactic.params), down_config(tactic.params)


@each_engine
def test_from_tuning_to_the_engines_kernel_call(engine_process, tmp_path, engine):
    backend = TRITON_BACKENDS[engine]
    setup = functools.partial(cpu_engines.install, backend, H100)
    cache = TacticCache.load(tune_on_cpu(TINY, H100, backend, tmp_path, cap=1, setup=setup, effort="quick"))
    assert not cache.backends[backend].rejections
    result = run_cli("export", tmp_path, "--engine", engine, "-o", tmp_path / "out", "--json")
    (export,) = json.loads(result.stdout)["exports"]
    served = engine_process(cpu_engines.serve, backend, TINY, H100, export["environment"], cache.buckets)
    for tactic, (launches, mismatch) in zip(cache.tactics(backend), served, strict=True):
        assert mismatch is None
        for launch, row in zip(launches, rows(tactic), strict=True):
            assert all(launch[name] == value for name, value in row.items() if name != "USE_TMA")


@each_engine
@pytest.mark.parametrize("precision", ["bf16", "fp8_block"])
def test_a_tactic_that_is_not_the_default_reaches_the_kernel_call(engine_process, tmp_path, engine, precision):
    backend, problem = TRITON_BACKENDS[engine], dataclasses.replace(TINY, hidden_size=128, intermediate_size=128)
    problem = dataclasses.replace(problem, precision=precision)
    cache = made_up_cache(problem, H100, backend, cap=8, choose=lambda s, n: s.default(n).changed({"GROUP_SIZE_M": n}))
    environment = exported_environment(tmp_path, engine, cache)
    served = engine_process(cpu_engines.serve, backend, problem, H100, environment, [3, 5, 9])
    stock = cache.space(backend).default(9).params["GROUP_SIZE_M"]
    assert [[launch["GROUP_SIZE_M"] for launch in launches] for launches, _ in served] == [[4, 4], [8, 8], [stock] * 2]
    assert [mismatch for _, mismatch in served] == [None] * 3


@each_engine
@pytest.mark.parametrize(
    ("problem", "device", "cap"),
    [
        (QWEN3, H200, 100),
        (DEEPSEEK, H200, 1),
        (dataclasses.replace(QWEN3, ep_size=3, num_local_experts=42), B200, 8192),
        (TINY, H100, 16),
    ],
    ids=["bundled table", "bundled block FP8 tables", "whole ladder", "no bundled table"],
)
def test_every_size_gets_its_buckets_winner_and_above_the_cap_what_it_had(
    engine_process, tmp_path, engine, problem, device, cap
):
    """A table of small sizes must not capture prefill, as one did in vLLM pull request 52192."""
    backend = TRITON_BACKENDS[engine]
    cache = made_up_cache(problem, device, backend, cap=cap, choose=random_tactic)
    sizes = [*range(1, 8300), 16384, 10**6]
    stock = engine_process(cpu_engines.look_up, backend, problem, device, {}, sizes)
    environment = exported_environment(tmp_path, engine, cache)
    loaded = engine_process(cpu_engines.look_up, backend, problem, device, environment, sizes)
    winners = cache.tactics(backend)
    expected = [winners[bucket_index(cache.buckets, n)] for n in sizes[:cap]] + stock[cap:]
    assert [n for n, got, wanted in zip(sizes, loaded, expected, strict=True) if rows(got) != rows(wanted)] == []


@each_engine
def test_names_are_the_engines_own(engine_process, engine):
    backend = TRITON_BACKENDS[engine]
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA H200 NVL", "NVIDIA GH200 480GB", "NVIDIA RTX PRO 6000/D  Blackwell")
    kinds = [{}, {"precision": "fp16"}, {"precision": "fp8"}, {"precision": "fp8", "per_channel": True}]
    for name, kind in itertools.product(names, [*kinds, {"precision": "fp8_block", "ep_size": 3}]):
        problem = Problem(num_experts=8, top_k=2, hidden_size=256, intermediate_size=128, tp_size=2, **kind)
        device = dataclasses.replace(H100, name=name)
        theirs = engine_process(cpu_engines.table_name, backend, problem, device)
        assert make_space(backend, problem, device).table_name() == theirs


def test_no_sglang_row_spans_two_blocks_of_scales():
    space = make_space("sglang_triton", DEEPSEEK, H100)
    wide = space.default(1).changed({"BLOCK_SIZE_K": 256})
    assert "more than one block" in space.rejects(wide, 1)
    assert all(row["BLOCK_SIZE_K"] <= 128 for tactic in space.listing(512) for row in rows(tactic))


@pytest.mark.parametrize(
    ("version", "folder"),
    [("3.6.0", "triton_3_6_0"), ("3.8.0+git1a2b3c", "triton_3_8_0"), ("3.9.0rc1", "triton_3_9_0")],
)
def test_sglangs_folder_is_named_in_numbers_only_after_the_triton_that_tuned(version, folder):
    cache = made_up_cache(TINY, H100, "sglang_triton")
    cache = dataclasses.replace(cache, environment=dataclasses.replace(cache.environment, versions={"triton": version}))
    stem = f"configs/{folder}/E=2,N=64,device_name=NVIDIA_H100_80GB_HBM3"
    assert list(CacheTables(cache, ENGINES["sglang"]).texts()) == [f"{stem}.json", f"{stem}_down.json"]


def test_an_export_hides_none_of_sglangs_other_tables(engine_process, tmp_path):
    """GLM-4.5 with its shared expert fused, beside an export for the same layer without it."""
    apart = Problem(num_experts=160, top_k=8, hidden_size=5120, intermediate_size=192, tp_size=8)
    fused = dataclasses.replace(apart, num_experts=161, num_local_experts=161, top_k=9)
    environment = exported_environment(tmp_path, "sglang", made_up_cache(apart, H200, "sglang_triton"))
    without, beside = (
        engine_process(cpu_engines.look_up, "sglang_triton", fused, H200, variables, [1, 4096])
        for variables in ({}, environment)
    )
    assert beside == without != [make_space("sglang_triton", fused, H200).default(tokens) for tokens in (1, 4096)]
