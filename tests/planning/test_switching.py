"""Changes of kernel that cost a server something that the layer's timing does not show."""

import dataclasses
from pathlib import Path

import pytest

from moe_autotune.planning.choice.comparable import obstacle_to_comparing
from moe_autotune.planning.choice.switching import objection_to_switch
from moe_autotune.readers.job import read_job
from tests.support import B200, H100

QWEN = "vllm serve qwen3-30b-a3b"
CUTLASS = "--moe-backend flashinfer_cutlass"
DEEPSEEK = "sglang serve deepseek-v3 --tp 8"
UNFUSED_TRITON = "--moe-runner-backend triton --disable-shared-experts-fusion"


def job_of(line, architecture=None):
    job = read_job({"server_args": line}, Path())
    return dataclasses.replace(
        job, model=dataclasses.replace(job.model, architecture=architecture or job.model.architecture)
    )


def objection(line, flags, device, variable="", architecture=None, **options):
    before, after = job_of(line, architecture), job_of(f"{variable} {line} {flags}".strip(), architecture)
    assert before.kernel(device).name != after.kernel(device).name
    return objection_to_switch(before, after, device, **options) or ""


@pytest.mark.parametrize(
    ("line", "flags", "device", "variable", "varies"),
    [
        (QWEN, CUTLASS, H100, "", True),
        (QWEN, CUTLASS, H100, "MOE_AUTOTUNE_CACHE=/tuned", False),
        (QWEN, "--moe-backend triton", H100, "", False),
        ("vllm serve qwen3-30b-a3b-fp8", CUTLASS, H100, "", False),  # block FP8 has no fused tactics
        ("vllm serve glm-5.2-nvfp4 -tp 8", "--moe-backend flashinfer_cutedsl", B200, "", True),
        (f"vllm serve glm-5.2-nvfp4 -tp 8 {CUTLASS}", "--moe-backend flashinfer_cutedsl", B200, "", False),
        ("sglang serve qwen3-30b-a3b", "--moe-runner-backend flashinfer_cutlass", H100, "", False),
        ("sglang serve qwen3-30b-a3b --precision nvfp4", "--moe-runner-backend marlin", B200, "", True),
    ],
)
def test_a_repeatable_server_is_not_moved_to_atomics(line, flags, device, variable, varies):
    assert ("atomics" in objection(line, flags, device, variable)) == varies
    assert not objection(line, flags, device, variable, allows_varying=True)


@pytest.mark.parametrize(
    ("layout", "architecture", "is_lost"),
    [
        ("-tp 8", "MiniMaxM3SparseForCausalLM", True),
        ("-tp 8", "KimiK3ForConditionalGeneration", True),
        ("-tp 8 -ep", "MiniMaxM3SparseForCausalLM", False),
        ("-tp 4 -dp 2", "MiniMaxM3SparseForCausalLM", False),
        ("-tp 8", None, False),
    ],
)
def test_vllm_keeps_a_kernel_whose_finalize_it_fuses_into_the_all_reduce(layout, architecture, is_lost):
    line = f"vllm serve glm-5.2-nvfp4 {layout}"
    assert ("would be lost" in objection(line, "--moe-backend cutlass", B200, "", architecture)) == is_lost


def test_so_does_sglang():
    line = "sglang serve deepseek-v3.2-nvfp4 --tp 8"
    assert "would be lost" in objection(line, "--moe-runner-backend flashinfer_cutlass", B200)


def test_sglang_is_not_moved_to_a_kernel_that_overwrites_what_the_shared_expert_reads():
    assert "another stream" in objection(DEEPSEEK, UNFUSED_TRITON, B200)
    assert not objection(DEEPSEEK, UNFUSED_TRITON, B200, "MOE_AUTOTUNE_KERNELS=/tuned")
    assert not objection(DEEPSEEK, "--moe-runner-backend triton", B200)  # which fuses it
    assert not objection("sglang serve qwen3-30b-a3b", UNFUSED_TRITON, B200)


@pytest.mark.parametrize(
    "line", [f"VLLM_BATCH_INVARIANT=1 {QWEN}", "sglang serve qwen3-30b-a3b --enable-deterministic-inference"]
)
def test_a_batch_invariant_server_gets_no_other_kernel(line):
    assert "promises results" in obstacle_to_comparing(job_of(line), H100)
