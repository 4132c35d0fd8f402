import dataclasses

import pytest

from moe_autotune import StaleCacheError, Tactic
from moe_autotune.backends.cpu.runner import CpuRunner
from moe_autotune.backends.cpu.space import CpuSpace
from moe_autotune.core.environment import describe_device
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.runtime import TunedMoE
from tests.flashinfer_stand_in import standing_in
from tests.flashinfer_stand_in.layers import cache_for, problem_of
from tests.support import H100, TINY, made_up_cache


def test_a_gpu_of_the_same_name_with_fewer_sms_is_another_gpu():
    problem = problem_of("bf16")
    cache, weights = cache_for(problem), synthetic_weights(problem)
    with standing_in(H100):
        TunedMoE(cache, *weights)
    with standing_in(dataclasses.replace(H100, sm_count=114)), pytest.raises(StaleCacheError, match=r"132.*114"):
        TunedMoE(cache, *weights)


def test_a_winner_that_cannot_run_a_whole_piece_gives_way_to_the_default_there(monkeypatch):
    def rejects(space, tactic, tokens):
        return "too many tokens" if tactic.params["gemm"] == "grouped_mm" and tokens > 4 else None

    ran = []
    monkeypatch.setattr(CpuSpace, "rejects", rejects)
    monkeypatch.setattr(CpuRunner, "run", lambda runner, tactic, *_: ran.append(tactic))
    winner = Tactic("cpu", {"gemm": "grouped_mm"})
    cache = made_up_cache(TINY, describe_device("cpu"), "cpu", cap=4, piece_tokens=64, choose=lambda *_: winner)
    layer = TunedMoE(cache, *synthetic_weights(TINY))
    ran.clear()
    for tokens in (4, 64):
        layer(*synthetic_batch(TINY, tokens))
    assert ran == [winner, cache.space("cpu").default(64)]
