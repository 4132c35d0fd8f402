"""Features that vLLM refuses together, or for a model. The right values are from each release's own code."""

import json

import pytest

from moe_autotune.planning.fit.verdict import Verdict
from tests.planning.test_vllm_releases import planned

QWEN = "vllm serve qwen3-30b-a3b"
HYBRID = "vllm serve qwen3.5-35b-a3b"
DEEPSEEK = "vllm serve deepseek-v3 -tp 8"
INVARIANT = "VLLM_BATCH_INVARIANT=1"
LOW_LATENCY = f"{QWEN} -dp 2 -ep --all2all-backend deepep_low_latency"


def speculation(method, tokens=1, **more):
    given = {"method": method, **({"num_speculative_tokens": tokens} if tokens else {}), **more}
    return f"--speculative-config '{json.dumps(given)}'"


MTP = speculation("mtp")


@pytest.mark.parametrize(
    ("version", "line", "words"),
    [
        ("0.36.0", f"{QWEN} {MTP}", "MTP for this model"),
        ("0.36.0", f"vllm serve minimax-m2.5 -tp 4 {MTP}", "MTP for this model"),  # whatever its config announces
        ("0.20.2", f"vllm serve kimi-k2 -tp 16 {speculation('deepseek_mtp')}", "no layers for MTP"),
        ("0.36.0", f"{DEEPSEEK} {speculation('mtp', None)}", "needs num_speculative_tokens"),
        ("0.36.0", f"{QWEN} {speculation('ngram', None)}", "needs num_speculative_tokens"),
        ("0.28.0", f"{DEEPSEEK} -pp 2 {MTP}", "MTP with pipeline"),
        ("0.20.2", "vllm serve deepseek-v4-flash -tp 4 -ep -pp 2", "pipeline parallelism for this model"),
        ("0.28.0", "vllm serve deepseek-v4-flash -tp 4 -ep --enable-lora", "LoRA for this model"),
        ("0.36.0", f"{QWEN} -tp 2 -ep --enable-eplb --enable-lora", "EPLB with LoRA"),
        ("0.36.0", f"{QWEN} --enable-lora {speculation('ngram', 8)}", "LoRA with a batch limit"),
        ("0.36.0", f"{QWEN} -dp 2 -ep --enable-elastic-ep", "needs --enable-eplb"),
        ("0.36.0", f"{QWEN} -dp 2 -ep --enable-elastic-ep --enable-eplb -pp 2", "with elastic EP"),
        ("0.36.0", f"{LOW_LATENCY} --max-num-seqs 512", "default batch limit of 256"),
        ("0.36.0", f"{HYBRID} --disable-hybrid-kv-cache-manager", "need the hybrid KV cache manager"),
        ("0.32.0", f"{HYBRID} --no-enable-chunked-prefill --max-model-len 8192", "without chunked prefill"),
        ("0.35.0", f"{INVARIANT} {HYBRID}", "recurrent layers."),
        ("0.36.0", f"{INVARIANT} {HYBRID} {MTP}", "recurrent layers under speculation"),
        ("0.36.0", f"{INVARIANT} vllm serve nemotron-3-nano-30b-a3b", "recurrent layers."),
    ],
)
def test_what_the_release_stops_on_does_not_fit(version, line, words):
    plan = planned(line, "H200", version)
    assert words in " ".join(plan.refusals)
    assert plan.verdict is Verdict.DOES_NOT_FIT


@pytest.mark.parametrize(
    ("version", "line"),
    [
        ("0.36.0", f"{DEEPSEEK} -pp 2 {MTP}"),
        ("0.20.2", f"{HYBRID} {MTP}"),
        ("0.36.0", f"vllm serve gemma-4-26b-a4b {speculation('mtp', model='some/assistant')}"),
        ("0.36.0", f"""{QWEN} {MTP} --hf-overrides '{{"architectures": ["UnaskedForCausalLM"]}}'"""),
        ("0.35.0", f"{QWEN} -tp 2 -ep --enable-eplb --enable-lora"),
        ("0.36.0", f"{QWEN} --enable-lora {speculation('ngram', 7)}"),
        ("0.36.0", f"{QWEN} -dp 2 -ep --enable-elastic-ep --enable-eplb"),
        ("0.36.0", f"{LOW_LATENCY} --max-num-seqs 256"),
        ("0.36.0", "vllm serve gpt-oss-20b --disable-hybrid-kv-cache-manager"),
        ("0.36.0", f"{HYBRID} --no-enable-chunked-prefill --max-model-len 8192"),
        ("0.32.0", f"{HYBRID} --no-enable-chunked-prefill --no-enable-prefix-caching --max-model-len 8192"),
        ("0.36.0", f"{INVARIANT} {HYBRID}"),
    ],
)
def test_what_the_release_takes_is_not_refused(version, line):
    assert not planned(line, "H200", version).refusals
