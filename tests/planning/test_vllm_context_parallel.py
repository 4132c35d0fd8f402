"""What vLLM refuses under PCP and DCP. The right values are from each release's `v1/worker/gpu/pcp_manager.py`."""

import pytest

from moe_autotune.planning.fit.verdict import Verdict
from tests.planning.test_vllm_releases import planned

DENSE = "deepseek-v3 -tp 4 -pcp 2 -ep"
SPARSE = "glm-5.2-nvfp4 -tp 2 -pcp 4 -ep"
KIMI = "kimi-k2.5-nvfp4 -tp 4 -pcp 2 -ep"
MTP = "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1"


@pytest.mark.parametrize(
    ("version", "line", "words"),
    [
        ("0.36.0", "qwen3-30b-a3b -pcp 2 -ep", "only for models with latent attention"),
        ("0.25.0", DENSE, "No attention kernel of this release has PCP"),
        ("0.36.0", f"{DENSE} -dcp 2", "only for models with sparse attention"),
        ("0.36.0", f"{DENSE} --enable-lora", "with LoRA"),
        ("0.36.0", f"{DENSE} {MTP.replace('mtp', 'ngram')}", "speculative decoding"),
        ("0.29.0", f"{DENSE} --enforce-eager {MTP}", "speculative decoding"),
        ("0.30.0", f"{DENSE} -dp 2", "with -dp"),
        ("0.31.0", f"{DENSE} -pp 2", "with -pp"),
        ("0.29.0", DENSE, "cudagraph_mode FULL_AND_PIECEWISE"),
        ("0.32.0", SPARSE, "--enforce-eager"),
        ("0.35.0", KIMI, "--language-model-only"),
        ("0.20.2", "deepseek-v3 -tp 8 -dcp 8", "picks the attention backend FLASHINFER_MLA"),
        ("0.36.0", "qwen3-30b-a3b -tp 8 -dcp 2 --attention-backend TRITON_ATTN", "no decode context parallelism"),
    ],
)
def test_what_the_release_refuses_does_not_fit(version, line, words):
    assert words in " ".join(planned(f"vllm serve {line}", "B200", version).refusals)


@pytest.mark.parametrize(
    ("version", "line"),
    [
        ("0.36.0", f"{DENSE} {MTP}"),
        ("0.36.0", f"{SPARSE} -dcp 4"),
        ("0.33.0", SPARSE),
        ("0.32.0", f"{SPARSE} --enforce-eager"),
        ("0.32.0", f"{DENSE} -pp 2"),
        ("0.29.0", f"{DENSE} -cc.cudagraph_mode PIECEWISE"),
        ("0.29.0", f"{DENSE} -O1"),
        ("0.36.0", KIMI),
        ("0.35.0", f"{KIMI} --language-model-only"),
        ("0.20.2", "deepseek-v3 -tp 8 -dcp 8 --attention-backend CUTLASS_MLA"),
        ("0.25.0", "deepseek-v3 -tp 8 -dcp 8"),
    ],
)
def test_what_the_release_takes_is_neither_refused_nor_doubted(version, line):
    assert not [each for each in planned(f"vllm serve {line}", "B200", version).reasons if each.kind == "refused"]


def test_pcp_is_not_promised_for_a_family_with_caches_of_its_own():
    line = "vllm serve deepseek-v4-flash -tp 2 -ep --kv-cache-dtype fp8 --enforce-eager"
    assert planned(line, "B200").verdict is Verdict.FITS
    assert planned(f"{line} -pcp 2", "B200").verdict is Verdict.AT_RISK


def test_dcp_is_not_promised_where_the_sparse_backend_is_picked_without_regard_to_it():
    line = "vllm serve glm-5.2-nvfp4 -tp 8 -dcp 8 --max-model-len 8192"
    assert planned(line, "B200", "0.30.0").verdict is Verdict.FITS
    assert planned(line, "B200", "0.29.0").verdict is Verdict.AT_RISK
