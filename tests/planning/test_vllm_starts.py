"""Plans against ranks of vLLM itself. `tests/rehearsal/vllm_starts.py` makes the table again."""

from dataclasses import replace
from pathlib import Path

import pytest

from moe_autotune.core.units import GIB
from moe_autotune.engines.vllm.memory import growth_bytes
from moe_autotune.planning.plan import make_plan
from moe_autotune.readers.job import read_job
from moe_autotune.server.rank import Rank
from tests.rehearsal.vllm_starts import read_rows, write_config

STAND_IN_CONTEXT_BYTES = GIB // 2  # all that the stand-in takes outside torch
STOCK_PCP = "glm-5.2-pcp"


def planned(line, **settings):
    job = read_job({"server_args": line, "engine_version": "0.36.0", **settings}, Path())
    return make_plan(job, job.gpu)


def planned_row(row, folder):
    variables = " ".join(f"{name}={value}" for name, value in row.get("variables", {}).items())
    line = f"{variables} {write_config(row, folder)} {row['flags']}"
    return planned(line, gpu=row["gpu"], engine_version=row["engine"]["release"])


@pytest.mark.parametrize("row", [row for row in read_rows() if row["name"] != STOCK_PCP], ids=lambda row: row["name"])
def test_what_torch_allocates_is_worked_out(row, tmp_path):
    engine = row["engine"]
    plan = planned_row(row, tmp_path)
    memory, job = plan.memory, plan.job
    assert memory.weights_bytes == pytest.approx(engine["weights_bytes"], rel=0.01)
    assert memory.request.size_bytes == engine["request_bytes"]

    usage = memory.usage
    assert usage.profiled_bytes == pytest.approx(engine["peak_bytes"], abs=GIB / 2)
    if engine["kv_cache_bytes"] is None:  # the stand-in cannot run its attention
        return
    if engine["warm_peak_bytes"]:
        assert usage.peak_bytes == pytest.approx(engine["warm_peak_bytes"], abs=GIB / 2)

    seen = replace(usage.overhead, context_bytes=STAND_IN_CONTEXT_BYTES, unseen_bytes=0)
    rank = Rank(deployment=job.deployment, model=job.model, device=plan.device, kernel=plan.kernel, stage=memory.stage)
    cache_bytes = job.engine.cache_bytes(rank, replace(usage, overhead=seen))
    assert -GIB < cache_bytes - engine["kv_cache_bytes"] < GIB / 2
    assert memory.least_room_bytes < engine["kv_cache_bytes"]


def test_under_pcp_only_the_profile_run_has_the_whole_batch(tmp_path):
    """Our peak is 5% high here, since it counts the output of all gathered tokens both as kept and in the call."""
    row = next(row for row in read_rows() if row["name"] == STOCK_PCP)
    engine, usage = row["engine"], planned_row(row, tmp_path).memory.usage
    assert 1 <= usage.peak_bytes / engine["warm_peak_bytes"] < 1.06
    assert 1 <= growth_bytes(usage) / engine["growth_bytes"] < 1.2


def test_deepseek_v4s_request_is_that_of_a_published_refusal():
    """https://github.com/vllm-project/vllm/issues/44376, of June 2026, through the `LLM` class."""
    line = "deepseek-v4-flash -tp 2 -ep --kv-cache-dtype fp8 --max-model-len 30000 --max-num-batched-tokens 16384"
    request = planned(line, gpu="GH200", engine_version="0.22.0").memory.request
    assert request.size_bytes / GIB == pytest.approx(6.66, abs=0.005)


def test_overlapping_batches_keep_a_workspace_each():
    line = "deepseek-v3 -dp 8 -ep --all2all-backend deepep_high_throughput --moe-backend deep_gemm"
    one, two = (planned(f"{line} {flag}", gpu="H200").memory for flag in ("", "--enable-dbo"))
    assert two.workspace_bytes == 2 * one.workspace_bytes > GIB
    assert one.room_bytes - two.room_bytes == one.workspace_bytes


def test_a_draft_layer_in_16_bits_brings_its_own_kernels_workspace():
    line = "glm-5.2-nvfp4 -tp 8 --moe-backend cutlass --max-model-len 8192"
    alone, drafted = (planned(f"{line} {flag}", gpu="RTX-PRO-6000").memory for flag in ("", "--spec-tokens 1"))
    wide = planned("glm-5.2 -tp 8 --max-model-len 8192", gpu="RTX-PRO-6000").memory
    assert drafted.workspace_bytes == wide.workspace_bytes > alone.workspace_bytes


@pytest.mark.parametrize(
    ("gpu", "share", "verdict"), [("GB10", 0.7, "fits"), ("GB10", 0.95, "does_not_fit"), ("H100", 1, "does_not_fit")]
)
def test_a_fixed_share_must_be_free_at_the_start(gpu, share, verdict):
    line = f"gpt-oss-20b --max-model-len 8192 --max-num-seqs 16 --gpu-memory-utilization {share}"
    assert planned(line, gpu=gpu, engine_version="0.30.0").verdict == verdict
    assert planned(line, gpu=gpu).verdict == "fits"  # the extensible cache takes what is there


def test_a_utilisation_for_an_unnamed_release_allows_for_an_older_sampler():
    """https://github.com/vllm-project/vllm/issues/27508 had 1.71 GiB of cache in October 2025."""
    line = "gpt-oss-120b --max-num-batched-tokens 1024 --gpu-memory-utilization 0.95"
    assert planned(line, gpu="H100").verdict == "fits"
    assert planned(line, gpu="H100", engine_version=None).verdict == "at_risk"
