"""SGLang's runners under LoRA. The rules are those of 1.0.1."""

import pytest

from moe_autotune.planning.choice.comparable import obstacle_to_comparing
from tests.planning.test_refusals import planned

QWEN = "sglang serve qwen3-30b-a3b --gpu H200"
ON_EXPERTS = "--enable-lora --lora-target-modules q_proj up_proj down_proj"
UNKNOWN = "--lora-paths a=/adapters/a b=/adapters/b"
CUTLASS = "--moe-runner-backend flashinfer_cutlass"


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (f"{ON_EXPERTS} {CUTLASS}", "does_not_fit"),
        (f"--enable-lora --lora-target-modules all {CUTLASS}", "does_not_fit"),
        (f"{UNKNOWN} {CUTLASS}", "at_risk"),
        (f"{UNKNOWN} --lora-target-modules q_proj down_proj {CUTLASS}", "fits"),
        (ON_EXPERTS, "fits"),
        (f"{ON_EXPERTS} --gpu B200", "does_not_fit"),  # its default there is TRT-LLM's kernel
        (f"{ON_EXPERTS} --gpu B200 --moe-runner-backend triton", "fits"),
        (f"{ON_EXPERTS} --lora-backend triton_v2", "fits"),
        (f"{ON_EXPERTS} --lora-backend triton_v2 --moe-runner-backend triton", "does_not_fit"),
        (f"{ON_EXPERTS} --moe-runner-backend lora_triton", "does_not_fit"),
    ],
)
def test_the_verdict_apart_from_the_adapters_memory(flags, verdict):
    reasons = [reason for reason in planned(f"{QWEN} {flags}").reasons if not reason.is_gap]
    assert [reason.verdict for reason in reasons] == ([] if verdict == "fits" else [verdict])


@pytest.mark.parametrize(
    ("model", "fix", "is_mended"),
    [
        ("qwen3-30b-a3b-fp8", "--moe-runner-backend triton", True),
        ("glm-5.2-nvfp4", "--moe-runner-backend marlin", True),
        ("gpt-oss-120b", "--lora-backend triton_v2", False),
    ],
)
def test_a_refusal_names_a_flag_only_if_that_mends_it(model, fix, is_mended):
    line = f"sglang serve {model} --gpu B200 --tp 2 {ON_EXPERTS}"
    (refusal,) = planned(line).refusals
    assert (fix in refusal, not planned(f"{line} {fix}").refusals) == (is_mended, is_mended)


@pytest.mark.parametrize("flags", [ON_EXPERTS, UNKNOWN])
def test_no_runner_that_would_stop_the_server_is_offered_or_tuned(flags):
    plan = planned(f"{QWEN} {flags}")
    assert list(plan.kernels.accepted) == ["triton"]
    assert plan.tuning.engine_refusal("flashinfer_cutlass") and not plan.tuning.engine_refusal("sglang_triton")
    assert "LoRA" in obstacle_to_comparing(plan.job, plan.device)

    newer = planned(f"{QWEN} {flags} --lora-backend triton_v2")
    assert (newer.kernel.name, list(newer.kernels.accepted)) == ("lora_cutedsl", [])
    assert newer.tuning.engine_refusal("sglang_triton")


@pytest.mark.parametrize(("backend", "fused_experts"), [("", 1), ("--lora-backend triton_v2", 0)])
def test_the_runner_that_is_picked_for_adapters_keeps_the_shared_expert_apart(backend, fused_experts):
    plan = planned(f"sglang serve deepseek-v3 --gpu H200 --tp 8 {ON_EXPERTS} {backend}")
    assert plan.job.layout().fused_shared_experts == fused_experts
