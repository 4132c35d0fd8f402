"""`tune vllm serve MODEL` to its advice, where vLLM's default is not a Triton kernel."""

import json

import pytest

from tests.rehearsal.advice import advice_for, timed_classes, tiny_model
from tests.rehearsal.scenario import ONE_GPU, command_record

pytestmark = [pytest.mark.rehearsal, pytest.mark.usefixtures("stand_in_log")]


def test_bf16_on_blackwell_drives_flashinfers_tuner_and_exports_its_entries(tmp_path):
    advice = advice_for(tmp_path, "B200")
    baseline = advice["kernels"][0]
    assert (baseline["kernel"], baseline["status"]) == ("flashinfer_trtllm", "baseline")
    assert {"TritonExperts", "FlashInferExperts", *baseline["classes"]} <= timed_classes(advice)
    entries = json.loads(min(tmp_path.glob("tuned/*/flashinfer_entries/flashinfer_trtllm.json")).read_text())
    assert entries.pop("_metadata")["gpu"].startswith("Stand-in")
    assert len(entries) == 1


def test_without_the_cute_dsl_the_baseline_is_the_kernel_that_vllm_then_builds(tmp_path):
    serve = "vllm", "serve", tiny_model(tmp_path)
    assert command_record("plan", "--gpu=H100", *serve)["kernel"]["name"] == "flashinfer_cutedsl"
    assert command_record("tune", "--dry-run", *serve, **ONE_GPU)["compared_kernels"][0] == "triton"


def test_awq_on_ampere_has_nothing_to_tune_and_says_to_change_nothing(tmp_path):
    quantization = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    advice = advice_for(tmp_path, "A100", quantization)
    assert (advice["decision"], timed_classes(advice)) == ("keep", {"MarlinExperts"})
    humming = next(row for row in advice["kernels"] if row["kernel"] == "humming")
    assert humming["reason"].startswith("vLLM cannot build it here")


@pytest.mark.slow
def test_gpt_oss_on_hopper_is_compared_with_openais_kernels(tmp_path):
    gpt_oss = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "swiglu_limit": 7.0}
    advice = advice_for(tmp_path, "H100", {"quant_method": "mxfp4"}, **gpt_oss)
    assert advice["kernels"][0]["classes"] == ["OAITritonMxfp4ExpertsMonolithic"]
    assert timed_classes(advice) == {"OAITritonMxfp4ExpertsMonolithic", "FlashInferExperts", "MarlinExperts"}
