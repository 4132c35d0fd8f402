"""`tune vllm serve MODEL` to its advice, where vLLM has the most kernels. It is slow, so it has a file to itself."""

import pytest

from tests.rehearsal.advice import advice_for, timed_classes

pytestmark = [pytest.mark.rehearsal, pytest.mark.slow, pytest.mark.usefixtures("stand_in_log")]


def test_block_fp8_on_hopper(tmp_path):
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    advice = advice_for(tmp_path, "H100", quantization)
    assert (advice["kernels"][0]["kernel"], advice["kernels"][0]["status"]) == ("triton", "baseline")
    assert timed_classes(advice) == {"TritonExperts", "FlashInferExperts", "MarlinExperts"}
    # The stand-in's timings follow the number of launches, of which Marlin has the fewest.
    assert advice["command"].endswith("--moe-backend marlin")
    assert advice["advised"]["is_retimed"]
    assert advice["advised"]["kv_cache_change_bytes"] is not None
