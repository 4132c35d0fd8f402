"""The real tuner over the real kernels. The interpreter's times only choose a winner here, and go no further."""

from dataclasses import replace
from unittest import mock

from moe_autotune import TacticCache
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.runtime import TunedMoE
from tests.interpreter import interpreted, repair_interpreter
from tests.support import H100, tune_on_cpu


@interpreted
def test_a_tuned_cache_serves_a_larger_batch_in_pieces(tmp_path):
    problem = Problem(num_experts=2, top_k=1, hidden_size=32, intermediate_size=16, ep_size=2)
    path = tune_on_cpu(problem, H100, "triton", tmp_path, cap=1, setup=repair_interpreter, effort="quick")
    cache = TacticCache.load(path)
    assert not cache.backends["triton"].rejections
    cache = replace(cache, backends={"triton": replace(cache.backends["triton"], piece_tokens=2)})
    repair_interpreter()
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 5)
    batch.topk_ids[1:] = 1
    with mock.patch("moe_autotune.runtime.layer.current_environment", return_value=cache.environment):
        layer = TunedMoE(cache, *weights, ep_rank=1)
    layer.warm_up()
    expected = reference_moe(problem, weights, batch, first_expert=1)
    assert layer.piece_tokens < 5 and expected.any()
    assert mismatch(problem, layer(*batch), expected) is None
