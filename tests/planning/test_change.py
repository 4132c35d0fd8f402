"""A change says twice what it does, in flags and in settings. The readers judge whether the two agree."""

from pathlib import Path

import pytest

from moe_autotune.export.flashinfer_advice import Written, switches
from moe_autotune.readers.job import read_job
from moe_autotune.server.change import Change, by_flag
from tests.support import B200

LINES = [
    "vllm serve qwen3-30b-a3b",
    "vllm serve deepseek-v3 -tp 2 -pcp 2 -ep --enable-eplb --eplb-config.num_redundant_experts 32",
    "vllm serve qwen3-30b-a3b --max-num-seqs 4096 --no-enable-chunked-prefill --moe-backend cutlass",
    "sglang serve deepseek-v3 --tp-size 8 --ep-size 4 --moe-dp-size 2 --kv-cache-dtype fp8_e5m2",
    "sglang serve qwen3-30b-a3b --dp-size 2 --max-running-requests 4096",
]


def job_of(line):
    return read_job({"server_args": line}, Path())


def changes_of(job):
    deployment, engine = job.deployment, job.engine
    exported, _ = switches(engine.name, Written([], Path("/my export"), has_store=False, is_merged=False))
    yield from [exported, engine.naming("triton"), deployment.limited_to(1024)]
    yield from filter(None, [deployment.unfusing, engine.cutlass.mxfp4_change])
    yield from [*deployment.repairs(), *deployment.kernel_switches().values(), *deployment.spread_over(4, job.model)]


@pytest.mark.parametrize("line", LINES)
def test_the_flags_of_a_change_give_its_settings(line):
    job = job_of(line)
    for change in changes_of(job):
        assert job_of(f"{line} {change.text}").deployment == job.changed(change).deployment, change.text


def test_of_two_changes_to_one_setting_the_later_holds():
    first = by_flag("-tp", "tensor_parallel_size", 2, "one") | by_flag("-ep", "enable_expert_parallel", True)
    both = first | by_flag("-tp", "tensor_parallel_size", 4, "two") | Change(variables={"A": "b c"})
    assert (both.text, both.effect) == ("A='b c' -tp 4 -ep", "one; two")
    assert both.settings == {"tensor_parallel_size": 4, "enable_expert_parallel": True}


@pytest.mark.parametrize(
    ("line", "flag"),
    [("vllm serve qwen3-30b-a3b-fp8", "--moe-backend"), ("sglang serve qwen3-30b-a3b-fp8", "--moe-runner-backend")],
)
def test_only_a_job_that_names_the_kernel_is_told_to_remove_the_flag(line, flag):
    assert "Remove" not in job_of(line).backend_refusal("flashinfer_cutlass", B200)
    assert "Remove" in job_of(f"{line} {flag} flashinfer_cutlass").backend_refusal("flashinfer_cutlass", B200)
