import pytest

import moe_autotune


def payoff(command, gpu, version):
    return moe_autotune.plan(command, gpu=gpu, engine_version=version).to_dict()["payoff"]


@pytest.mark.parametrize(
    ("command", "gpu", "is_likely", "words"),
    [
        ("vllm serve mixtral-8x7b -tp 2 --moe-backend triton", "H100", False, "ships a tuned table"),
        ("vllm serve mixtral-8x7b -tp 2 --moe-backend triton", "RTX PRO 6000", True, "ships no tuned table"),
        ("vllm serve glm-5.2-nvfp4 -tp 8 --max-num-batched-tokens 4096", "B200", False, "up to its largest batch"),
        ("vllm serve glm-5.2-nvfp4 -tp 8 --no-enable-flashinfer-autotune", "B200", True, "tuning is off"),
        ("vllm serve glm-5.2-nvfp4 -tp 8 -O0", "B200", True, "tuning is off"),
        (
            "vllm serve glm-5.2-nvfp4 -tp 8 --moe-backend flashinfer_cutlass",
            "B200",
            True,
            "stops at 8,192 tokens, and batches reach 16,384",
        ),
        ("sglang serve --model-path deepseek-v3 --tp-size 8", "H200", False, "ships a tuned table"),
        ("sglang serve --model-path glm-5.2-nvfp4 --tp-size 8 --max-running-requests 64", "B200", True, "stops at 64 "),
    ],
)
def test_what_the_engine_leaves_untuned(command, gpu, is_likely, words):
    found = payoff(command, gpu, "0.36.0" if command.startswith("vllm") else "1.0.1")
    assert (found["is_likely"], words in found["reason"]) == (is_likely, True), found


@pytest.mark.parametrize(
    ("command", "version"),
    [
        ("VLLM_TUNED_CONFIG_FOLDER=mine vllm serve mixtral-8x7b -tp 2 --moe-backend triton", "0.36.0"),
        ("vllm serve mixtral-8x7b -tp 2 --moe-backend triton", "9.0.0"),
        ("vllm serve deepseek-v3 -tp 8 -ep", "0.36.0"),  # CUTLASS has no tactics for block FP8
    ],
)
def test_nothing_is_said_without_facts(command, version):
    assert payoff(command, "H200", version) is None
