"""Fused finalize sums with atomics. Only a server that has it today is given it."""

from pathlib import Path

import pytest
import torch

from moe_autotune import InputError, TacticCache
from moe_autotune.engines.vllm.plugin.cutlass import TunedCall
from moe_autotune.export.flashinfer_export import CutlassExporter
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.planning.plan import make_plan
from moe_autotune.readers.job import read_job
from moe_autotune.runtime import TunedMoE
from tests.engines.cutlass_call_sites import in_engine, serve_with_sglang
from tests.engines.test_vllm_plugin import arguments_for, saved, stale
from tests.flashinfer_stand_in import core, setup_for, standing_in
from tests.flashinfer_stand_in.layers import BACKEND, cache_for, problem_of
from tests.support import H100, tune_on_cpu

PROBLEM = problem_of("bf16")
COUNTS = {"tactic_counts": (2, 4)}  # GEMM2 has the ids 2 and 3, and with fused finalize 4 and 5 too
VLLM, SGLANG = "vllm serve qwen3-30b-a3b", "sglang serve qwen3-30b-a3b --moe-runner-backend flashinfer_cutlass"


@pytest.mark.parametrize(
    ("line", "gemm2_ids"),
    [
        (VLLM, 45),
        (f"{VLLM} --moe-backend flashinfer_cutlass", 81),
        (f"{VLLM} --moe-backend flashinfer_cutlass --no-enable-flashinfer-autotune", 45),
        (f"MOE_AUTOTUNE_CACHE=/tuned {VLLM} --moe-backend flashinfer_cutlass", 45),
        (SGLANG, 45),
        (f"SGLANG_FLASHINFER_MOE_FUSED_FINALIZE=1 {SGLANG}", 81),
    ],
)
def test_fused_tactics_are_searched_only_where_the_command_already_runs_them(line, gemm2_ids):
    plan = make_plan(read_job({"server_args": line}, Path()), H100)
    _, changes = plan.tuning.backends[BACKEND].space.candidates(64).stages
    assert 1 + len(changes) == gemm2_ids


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """As the tuner makes it by default, where a fused tactic would be the fastest."""
    setup = setup_for(H100, fast_ids=(1, 5), **COUNTS)
    return TacticCache.load(tune_on_cpu(PROBLEM, H100, BACKEND, tmp_path_factory.mktemp("tuned"), cap=1, setup=setup))


def test_neither_our_layer_nor_the_plugin_fuses_by_default(cache, tmp_path):
    with standing_in(H100, **COUNTS) as module:
        TunedMoE(cache, *synthetic_weights(PROBLEM))(*synthetic_batch(PROBLEM, 1))
        TunedCall(core.cutlass_fused_moe, saved(tmp_path, cache))(**arguments_for(PROBLEM, 1))
    assert [(call.fused_finalize, call.profile_ids[0]) for call in module.calls] == [(False, 1)] * 2


def test_torchs_deterministic_mode_takes_such_a_cache(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with standing_in(H100, **COUNTS) as module:
        TunedCall(core.cutlass_fused_moe, saved(tmp_path, cache))(**arguments_for(PROBLEM, 1))
    assert module.calls[0].profile_ids[0] == 1


def test_a_cache_that_goes_stale_does_not_bring_fused_finalize_back(cache, tmp_path):
    with standing_in(H100, **COUNTS) as module:
        for name, each in (("unfused", cache), ("fused", cache_for(PROBLEM))):
            TunedCall(core.cutlass_fused_moe, saved(tmp_path / name, stale(each)))(**arguments_for(PROBLEM, 1))
    assert [call.fused_finalize for call in module.calls] == [False, True]


def test_sglang_takes_the_export_with_its_default_left_alone(cache, tmp_path):
    in_engine(serve_with_sglang, PROBLEM, [], {}, tmp_path / "store", 1)
    with standing_in(H100):
        exported = CutlassExporter("sglang").write([cache], tmp_path / "out", tmp_path / "store")
    assert exported.environment == {"SGLANG_FLASHINFER_MOE_FUSED_FINALIZE": "0"}
    served = in_engine(serve_with_sglang, PROBLEM, [1], {}, tmp_path / "store", 1)
    assert (served.calls[0][1][0], served.profiled) == (1, [])


def test_vllm_gets_them_only_through_the_plugin(cache, tmp_path):
    with standing_in(H100):
        assert list(CutlassExporter("vllm").write([cache], tmp_path, None).environment) == ["MOE_AUTOTUNE_CACHE"]
        with pytest.raises(InputError, match="need the plugin"):
            CutlassExporter("vllm").write([cache], tmp_path, tmp_path / "rank0.json")
