"""What differs between vLLM's releases, and what it refuses. The right values are from each release's source."""

from pathlib import Path

import pytest

from moe_autotune.engines.vllm.experts import family_of
from moe_autotune.engines.vllm.releases import RELEASES
from moe_autotune.engines.vllm.rules import rules_of
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.plan import make_plan
from moe_autotune.planning.what_if.remedies import find_remedies
from moe_autotune.readers.job import read_job
from moe_autotune.report.plan_record import plan_record

QWEN = "vllm serve qwen3-30b-a3b"
GEMMA = "vllm serve gemma-4-26b-a4b --attention-backend"
GEMMA_FP8_CACHE = f"{GEMMA} FLASH_ATTN --kv-cache-dtype fp8 --language-model-only"
DEEP_EP = "-dp 2 -ep --all2all-backend deepep_low_latency"


def planned(line, gpu="H200", version="0.36.0"):
    job = read_job({"server_args": line, "gpu": gpu, "engine_version": version}, Path())
    return make_plan(job, job.gpu)


@pytest.mark.parametrize(
    ("version", "gpu", "line", "kernel"),
    [
        ("0.34.0", "H100", QWEN, "triton"),
        ("0.35.0", "H100", QWEN, "flashinfer_cutedsl"),
        ("0.30.0", "H200", "vllm serve kimi-k2.5-nvfp4 -tp 8", "marlin"),
        ("0.36.0", "H200", "vllm serve kimi-k2.5-nvfp4 -tp 8", "humming"),
        ("0.20.2", "H100", "vllm serve gpt-oss-20b", "triton"),
        ("0.36.0", "GB300", QWEN, "flashinfer_trtllm"),
        ("0.36.0", "GB10", QWEN, "flashinfer_cutlass"),
        ("0.36.0", "RTX-3090", "vllm serve qwen3-30b-a3b-fp8 -tp 2", "marlin"),
    ],
)
def test_the_kernel_is_that_of_the_release(version, gpu, line, kernel):
    assert planned(line, gpu, version).kernel.name == kernel


def test_fp8_blocks_are_refined_only_in_later_releases():
    line = "vllm serve qwen3-235b-a22b-fp8 -tp 8"
    assert planned(line).kernel.fp8_block == 64
    assert "cannot cut FP8 blocks" in planned(line, version="0.20.2").refusals[0]


def test_a_kernel_that_an_old_variable_picks_is_unknown_and_promises_nothing():
    line = "VLLM_USE_FLASHINFER_MOE_FP8=1 vllm serve qwen3-30b-a3b-fp8"
    old = planned(line, version="0.20.2")
    assert plan_record(old, (), ())["kernel"]["name"] is None
    assert old.verdict is Verdict.AT_RISK and not old.refusals
    assert planned(line).verdict is Verdict.FITS  # the variable has gone
    assert planned(line.removesuffix("-fp8"), version="0.20.2").verdict is Verdict.FITS  # and never bore on bf16


@pytest.mark.parametrize("version", RELEASES.versions)
def test_every_class_that_a_release_tries_has_a_name(version):
    rules = rules_of(RELEASES.named(version))
    tables = [table for key, table in rules.items() if key.startswith("tries ") and isinstance(table, dict)]
    words = {word.partition("!")[0] for table in tables for order in table.values() for word in order.split()}
    classes = {word.rstrip(";") for word in words if word and not word.endswith(":")}
    assert len(classes) > 15
    assert not {name for name in classes if not family_of(name) and "Emulation" not in name}


@pytest.mark.parametrize(
    ("version", "share", "block_tokens", "tunes"),
    [("0.21.0", 0.92, 16, False), ("0.33.0", 0.92, 16, True), ("0.34.0", 1.0, 64, True)],
)
def test_the_caches_defaults_are_those_of_the_release(version, share, block_tokens, tunes):
    job = planned(QWEN, version=version).job
    deployment = job.deployment
    assert deployment.memory_share(job.model, job.gpu) == share
    assert (deployment.block_tokens, deployment.enable_flashinfer_autotune) == (block_tokens, tunes)


@pytest.mark.parametrize(
    ("version", "gpu", "tokens"),
    [
        ("0.20.2", "B200", 8192),
        ("0.36.0", "B200", 16384),
        ("0.20.2", "GB10", 8192),
        ("0.36.0", "GB10", 2048),
        ("0.36.0", "A100", 2048),
        ("0.36.0", "A800", 8192),
    ],
)
def test_the_batch_limit_follows_the_release_and_the_gpus_name(version, gpu, tokens):
    assert planned(QWEN, gpu, version).job.tokens().batch_limit == tokens


@pytest.mark.parametrize(
    ("gpu", "line", "words", "remedy"),
    [
        (
            "L40S",
            f"{GEMMA} FLASH_ATTN -tp 2 --max-model-len 4096 --language-model-only",
            "heads of 512",
            "--attention-backend auto",
        ),
        ("B200", GEMMA_FP8_CACHE, "fp8 with heads of 512", "--attention-backend auto"),
        ("H200", f"{GEMMA_FP8_CACHE} --block-size 32", "--block-size 32 with", "--attention-backend auto"),
        ("H200", f"{GEMMA} FLASH_ATTN --kv-cache-dtype fp8", "images", "--attention-backend auto"),
        (
            "H200",
            f"VLLM_BATCH_INVARIANT=1 {QWEN} --attention-backend FLASHINFER",
            "invariant",
            "--attention-backend auto",
        ),
        ("H200", "vllm serve deepseek-v3 -tp 8 --attention-backend FLASHINFER", "latent", "--attention-backend auto"),
        ("H200", f"{QWEN} --attention-backend FLASH_ATN", "FLASH_ATTN", "--attention-backend auto"),
        ("A100", "vllm serve gpt-oss-20b --attention-backend FLASH_ATTN", "sinks", "--attention-backend auto"),
        ("A100", "vllm serve gpt-oss-20b --kv-cache-dtype fp8", "FP8 KV cache", "--kv-cache-dtype bfloat16"),
        ("H200", f"{QWEN} --kv-cache-dtype float16", "for a bf16 model", "--kv-cache-dtype bfloat16"),
        ("H200", f"{QWEN}-fp8 --quantization awq", "contradicts", "--quantization None"),
        ("H200", f"{QWEN} -dp 2 -ep --enable-dbo", "deepep_low_latency", "--no-enable-dbo"),
        ("H200", f"{QWEN} -dp 2 -ep --ubatch-size 2", "deepep_low_latency", "--ubatch-size 0"),
        ("H200", f"{QWEN} {DEEP_EP} -pp 2 --enable-dbo", "pipeline", "--no-enable-dbo"),
        ("H200", f"vllm serve qwen3.5-35b-a3b {DEEP_EP} --enable-dbo", "multimodal", "--no-enable-dbo"),
    ],
)
def test_a_refusal_names_its_cause_and_has_a_remedy(gpu, line, words, remedy):
    plan = planned(line, gpu)
    assert words in " ".join(plan.refusals)
    assert any(remedy in each.change for each in find_remedies(plan))


@pytest.mark.parametrize(
    ("version", "line"),
    [
        ("0.36.0", f"{GEMMA} FLASH_ATTN"),
        ("0.36.0", f"{GEMMA} FLASHINFER"),
        ("0.34.0", f"{GEMMA} FLASHINFER --language-model-only"),
        ("0.36.0", GEMMA_FP8_CACHE),
        ("0.36.0", f"{QWEN}-fp8 --quantization fp8"),
        ("0.36.0", "vllm serve glm-5.2-nvfp4 -tp 8 --quantization modelopt"),
        ("0.36.0", f"{QWEN} {DEEP_EP} --enable-dbo"),
        ("0.35.0", f"{QWEN} -tp 2 --enable-dbo"),
        ("0.33.0", f"{QWEN} {DEEP_EP} -pp 2 --enable-dbo"),
        ("0.32.0", f"{QWEN} --kv-cache-dtype float16"),
    ],
)
def test_what_the_release_takes_is_not_refused(version, line):
    assert not planned(line, version=version).refusals


@pytest.mark.parametrize(("version", "flag"), [("0.34.0", ""), ("0.26.0", "--language-model-only")])
def test_flashinfer_took_gemmas_images_only_from_0_35(version, flag):
    assert "image's tokens" in " ".join(planned(f"{GEMMA} FLASHINFER {flag}", "B200", version).refusals)


def test_overlap_under_plain_tp_came_with_0_35_and_needs_one_workspace():
    line = f"{QWEN} -tp 2 --enable-dbo"
    assert planned(line, version="0.34.0").refusals
    assert planned(line).job.deployment.num_workspaces == 1
    assert planned(f"{QWEN} {DEEP_EP} --enable-dbo").job.deployment.num_workspaces == 2
