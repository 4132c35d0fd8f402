"""What differs between SGLang's releases, and what shows only after its arguments have passed."""

import pytest

from moe_autotune.engines.sglang.releases import RELEASES
from moe_autotune.engines.sglang.rules import Rules
from moe_autotune.planning.what_if.layouts import rank_layouts
from moe_autotune.server.kernel import UNKNOWN
from tests.planning.test_refusals import planned


def on(version, line):
    return planned(f"sglang serve --model-path {line} --engine-version {version}")


@pytest.mark.parametrize("version", RELEASES.versions)
def test_every_release_has_its_rules(version):
    plan = on(version, "deepseek-v3 --gpu H200 --tp-size 8")
    assert (plan.verdict, plan.kernel.name) == ("fits", "triton")
    assert Rules(RELEASES.named(version)).tier(plan.device).chunk_tokens == 8192


@pytest.mark.parametrize(
    ("version", "line", "kernel"),
    [
        ("1.0.1", "gpt-oss-120b --gpu H200", "marlin"),
        ("0.5.12", "gpt-oss-120b --gpu H200", "triton_kernel"),
        ("0.5.12", "gpt-oss-120b --gpu H200 --tp-size 2 --ep-size 2", "triton"),
        ("0.5.12", "mixtral-8x7b --gpu H200 --precision int4", "marlin"),
        ("1.0.1", "nemotron-3-nano-30b-a3b --gpu B200", "flashinfer_trtllm"),
        ("1.0.1", "mixtral-8x7b --gpu B200 --precision nvfp4", "flashinfer_trtllm"),
        ("0.5.12", "mixtral-8x7b --gpu B200 --precision nvfp4", UNKNOWN),
    ],
)
def test_the_default_runner_is_the_releases_own_or_unknown(version, line, kernel):
    assert on(version, line).kernel.name == kernel


@pytest.mark.parametrize(
    ("version", "line", "words"),
    [
        ("0.5.23", "qwen3-235b-a22b-fp8 --gpu H200 --tp-size 8", "shards of 192"),
        ("0.5.12", "glm-5.2-nvfp4 --gpu H200 --tp-size 8", "only with Blackwell"),
        ("1.0.1", "gemma-4-26b-a4b --precision nvfp4 --gpu RTX-5090 --tp-size 2", "not 352"),
        ("1.0.1", "qwen3-30b-a3b --gpu B200 --attention-backend fa3", "sm_100"),
        ("1.0.1", "deepseek-v3 --gpu H200 --tp-size 8 --attention-backend trtllm_mha", "no latent attention"),
        ("1.0.1", "qwen3-30b-a3b --gpu H200 --decode-attention-backend flashmla", "only latent attention"),
    ],
)
def test_what_stops_it_while_the_model_loads(version, line, words):
    assert words in " ".join(on(version, line).refusals)


def test_a_model_that_came_after_the_release_is_not_said_to_fit():
    plan = on("0.5.10", "deepseek-v4-flash --gpu B200 --tp-size 4")
    assert plan.kernel.name == UNKNOWN
    assert "has no DeepseekV4ForCausalLM" in " ".join(reason.text for reason in plan.reasons)


@pytest.mark.parametrize(
    ("version", "flags", "spelling"),
    [
        ("0.5.12", "", "--dp-size 4 --enable-dp-attention"),
        ("0.5.23", "--tp-size 2 --dp-size 2 --enable-dp-attention", "--dp-size 4 --enable-dp-attention"),
        ("0.5.23", "", "--attn-dp-size 4"),
    ],
)
def test_layouts_are_spelled_as_the_release_takes_them(version, flags, spelling):
    line = f"qwen3-30b-a3b --gpu H200 {flags}"
    plan = on(version, line)
    layouts = rank_layouts(plan.job, plan.device, 4)
    assert any(spelling in layout.flags for layout in layouts)
    for layout in layouts:
        typed = on(version, f"{line} {layout.flags}")
        assert (typed.job.deployment, typed.refusals) == (layout.plan.job.deployment, layout.plan.refusals)


def test_the_last_pipeline_stage_takes_the_leftover_layer():
    stage = on("1.0.1", "deepseek-v3 --gpu H200 --tp-size 8 --pp-size 2").memory.stage
    assert (stage.is_last, len(stage.layers)) == (True, 31)


def test_before_0_5_13_the_drafts_of_all_requests_come_off_the_cache_first():
    """That release asks for 256 x 4 states of 61.4 MiB, which is more than an H200 has left."""
    line = "qwen3.5-35b-a3b --gpu H200 --speculative-algorithm NEXTN --max-running-requests 256"
    line += " --mamba-scheduler-strategy extra_buffer"
    old, new = on("0.5.12", line), on("0.5.13", line)
    assert old.memory.request.pool_bytes == 256 * 4 * 64_389_120
    assert (old.verdict, new.memory.request.pool_bytes) == ("does_not_fit", 0)
