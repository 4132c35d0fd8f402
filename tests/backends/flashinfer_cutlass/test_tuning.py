"""Plan, tune, cache and serve, with a real meter on the stand-in."""

import contextlib
import json
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest

from moe_autotune import Activation, TacticCache
from moe_autotune.backends import make_space
from moe_autotune.core.device import Device
from moe_autotune.core.environment import Environment
from moe_autotune.core.units import GIB
from moe_autotune.core.versions import installed_versions
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.planning.fit.buckets import plan_buckets
from moe_autotune.planning.tuning_plan import plan_tuning
from moe_autotune.readers.job import read_job
from moe_autotune.runtime import TunedMoE
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tasks import Task
from moe_autotune.tuning.tuner import Tuner
from moe_autotune.workers.cluster import Cluster, Slot
from tests.flashinfer_stand_in import PRECISIONS, gpu_for, setup_for, standing_in
from tests.flashinfer_stand_in.layers import BACKEND, problem_of
from tests.support import B200, H100, cpu_slot
from tests.workers.in_process import InProcessWorker

FAST_IDS = (2, 5)


@contextlib.contextmanager
def slot_here(device, **options):
    """Workers in this process, on the stand-in and its clock."""
    with standing_in(device, **options) as module:
        clock = SimpleNamespace(perf_counter_ns=module.read_clock_ns)
        with mock.patch("moe_autotune.measure.timing.time", clock):
            yield Slot("cpu", InProcessWorker)


def tune(slot, device, folder, tasks):
    cluster = Cluster(environment=Environment(device, installed_versions()), slots=(slot,))
    return Tuner(cluster, folder).run(tasks, Settings())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_fastest_ids_reach_the_kernel(precision, tmp_path):
    device, options = gpu_for(precision), {"tactic_counts": (3, 4), "fast_ids": FAST_IDS}
    sizes = {"num_experts": 4, "top_k": 2, "hidden_size": 128, "intermediate_size": 128}
    deployment = {"tp": 2, "ep": True, "max_num_batched_tokens": 64, "tune_max_num_tokens": 2, "backends": [BACKEND]}
    plan = plan_tuning(read_job({**sizes, **deployment, "precision": str(precision)}, tmp_path), device, GIB)
    (problem,) = plan.problems
    buckets = plan.backends[BACKEND].largest
    with slot_here(device, **options) as here:
        slot = cpu_slot(setup_for(device, **options)) if precision == "bf16" else here  # once in a real process
        outcome = tune(slot, device, tmp_path, [Task(make_space(BACKEND, problem, device), buckets)])
    assert not outcome.dropped

    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 100)
    with standing_in(device, **options) as module:
        layer = TunedMoE.from_folder(tmp_path, problem, *weights, ep_rank=1)
        assert mismatch(problem, layer(*batch), reference_moe(problem, weights, batch, 2)) is None
    ignores_tactics = precision == "fp8_block"
    assert [(call.tokens, call.profile_ids) for call in module.calls] == [
        (50, [-1, -1] if ignores_tactics else [2, 5])
    ] * 2
    assert len(layer.workspace) == buckets.runtime_workspace_bytes
    tried = tactics_tried(tmp_path)
    assert tried.keys() == {1, 2}
    assert max(tried.values()) <= (1 if ignores_tactics else 3 + 4)


def tactics_tried(folder):
    """How many tactics the journal has for each bucket."""
    (journal,) = folder.glob("*.jsonl")
    keys = [json.loads(line)["key"] for line in journal.read_text().splitlines()]
    return Counter(key["tokens"][0] for key in keys if key["step"] == "screen")


def test_a_fast_but_wrong_id_loses(tmp_path):
    problem = problem_of(
        "mxfp4", activation=Activation(alpha=1.702, beta=1, limit=7), has_bias=True, deterministic=True
    )
    space = make_space(BACKEND, problem, B200)
    with slot_here(B200, tactic_counts=(2, 4), fast_ids=(1, 3), wrong_ids=(1,)) as slot:
        (path,) = tune(slot, B200, tmp_path, [Task(space, plan_buckets(space, 1, 1, GIB))]).caches
    cache = TacticCache.load(path)
    assert cache.lookup(1).params == {"gemm1": -1, "gemm2": 3}
    assert [rejection.params["gemm1"] for rejection in cache.backends[BACKEND].rejections] == [1]


def test_without_nvcc_one_line_says_so_and_the_other_backends_go_on(tmp_path):
    problem = problem_of("bf16", hidden_size=32, intermediate_size=32)
    error = RuntimeError("Could not find nvcc and default cuda_home doesn't exist")
    spaces = [make_space(BACKEND, problem, H100), make_space("cpu", problem, Device(name="CPU"))]
    tasks = [Task(each, plan_buckets(each, 1, 1, GIB)) for each in spaces]
    with slot_here(H100, build_error=error) as slot:
        outcome = tune(slot, spaces[1].device, tmp_path, tasks)
    assert outcome.dropped.keys() == {spaces[0]}
    assert outcome.dropped[spaces[0]].startswith("needs nvcc to compile its kernels")
    assert [cache.recommended for cache in outcome.caches.values()] == ["cpu"]
