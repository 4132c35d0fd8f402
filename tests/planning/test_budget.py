from dataclasses import replace

import pytest

from moe_autotune.core.device import Device
from moe_autotune.core.units import GIB
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.planning.job import Job
from moe_autotune.planning.plan import make_plan
from moe_autotune.planning.tuning_plan import plan_tuning
from moe_autotune.server.model import Model
from tests.support import CPU

GPU = Device(name="Round", arch=90, sm_count=132, memory_bytes=100 * GIB)
# 3 GiB a layer, and 30 GiB in all.
MODEL = Model(name="round", num_experts=128, top_k=8, hidden_size=4096, intermediate_size=1024, num_moe_layers=10)
JOB = Job(model=MODEL, deployment=VllmDeployment(gpu_memory_utilization=0.5))


def budget(free_bytes=None, **changes):
    return make_plan(replace(JOB, **changes), GPU, free_bytes).budget


def for_tuning(free_bytes, **changes):
    return plan_tuning(replace(JOB, **changes), GPU, free_bytes).budget


def test_a_derived_budget_shows_its_sum_and_admits_its_optimism():
    derived = budget()
    assert (derived.bytes, derived.source, derived.optimistic) == (20 * GIB, "gpu_memory", True)
    assert derived.explanation == "100.00 GiB x 0.5 utilisation - 30.00 GiB of expert weights"


@pytest.mark.parametrize(
    ("size", "weights_gib"),
    [("tensor_parallel_size", 15 + 4), ("pipeline_parallel_size", 15 + 4), ("data_parallel_size", 15 + 8)],
)
def test_only_tp_and_pp_divide_the_other_weights(size, weights_gib):
    deployment = replace(JOB.deployment, **{size: 2})
    exact = budget(model=replace(MODEL, checkpoint_bytes=38 * GIB), deployment=deployment)
    assert (exact.bytes, exact.optimistic) == ((50 - weights_gib) * GIB, False)


def test_a_partial_download_is_not_taken_for_the_weights():
    assert budget(model=replace(MODEL, checkpoint_bytes=GIB)) == budget()


def test_the_given_budget_comes_first_then_the_live_device():
    assert budget(40 * GIB, memory_budget_bytes=77 * GIB).bytes == 77 * GIB
    live = budget(40 * GIB)
    assert (live.bytes, live.source) == (9 * GIB, "live_device")  # CUDA's context takes one


def test_tuning_holds_one_layer_and_never_plans_beyond_what_is_free():
    assert for_tuning(40 * GIB).bytes == for_tuning(40 * GIB, memory_budget_bytes=77 * GIB).bytes == 36.5 * GIB
    assert for_tuning(40 * GIB, memory_budget_bytes=5 * GIB).bytes == 5 * GIB


def test_tuning_on_a_gpu_leaves_cuda_its_allowance_even_of_a_given_budget():
    live = for_tuning(40 * GIB, memory_budget_bytes=37 * GIB)
    assert live.bytes == 36.5 * GIB
    assert live.explanation == "40.00 GiB free - 512.0 MiB for CUDA itself - 3.00 GiB for one layer's weights"
    assert plan_tuning(JOB, CPU, 40 * GIB).budget.bytes == 37 * GIB


def test_sglang_leaves_scratch_only_what_its_static_share_does_not_take():
    assert budget(deployment=SglangDeployment(gpu_memory_utilization=0.75)).bytes == 25 * GIB


def test_weights_that_do_not_fit_leave_nothing():
    short = budget(model=replace(MODEL, num_moe_layers=20))
    assert (short.bytes, short.shortfall_bytes) == (0, 10 * GIB)
