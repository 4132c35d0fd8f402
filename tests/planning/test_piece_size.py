"""A piece has one size, whichever variable asks for it."""

import pytest

import moe_autotune


@pytest.mark.parametrize(
    ("serve", "tokens"),
    [
        ("mixtral-8x7b -tp 2", 8192),  # 2,048 would give each expert 512 rows, but would cut sizes that are tuned whole
        ("qwen3-30b-a3b -tp 2", 8192),
        ("deepseek-v3 -tp 8", 16_384),
    ],
)
def test_the_bound_and_a_cache_give_the_same_piece(serve, tokens):
    def workspace_bytes(variable, batch_tokens=32_768):
        command = f"{variable} vllm serve {serve} --moe-backend flashinfer_cutlass"
        plan = moe_autotune.plan(f"{command} --max-num-batched-tokens {batch_tokens}", gpu="H200").to_dict()
        return plan["memory"]["workspace_bytes"]

    whole_piece_bytes = workspace_bytes("", batch_tokens=tokens)
    assert workspace_bytes("MOE_AUTOTUNE_WORKSPACE=auto") == whole_piece_bytes < workspace_bytes("")
    assert workspace_bytes("MOE_AUTOTUNE_CACHE=tuned") == pytest.approx(whole_piece_bytes, rel=0.01)
