"""What `plan` makes of MOE_AUTOTUNE_WORKSPACE."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune import Problem
from moe_autotune.core.units import GIB
from moe_autotune.engines.vllm.experts import kernel_of_class
from moe_autotune.server.pieces import Bound, parse_bound, piece_tokens
from tests.support import H100, run_cli

AUTO = "MOE_AUTOTUNE_WORKSPACE=auto"
DP8 = "vllm serve deepseek-v3 -dp 8 -ep"


def plan(line, gpu="H200"):
    return json.loads(run_cli("plan", *line.split(), "--gpu", gpu, "--json").stdout)


def mentions(record):
    return [text for text in (*record["notes"], *(each["change"] for each in record["remedies"])) if AUTO in text]


@pytest.mark.parametrize("flags", ["", "--moe-backend triton", "--moe-backend deep_gemm"])
def test_the_workspace_is_that_of_one_piece_and_the_cache_gains(flags):
    stock, bounded = (plan(f"{variable} {DP8} {flags}")["memory"] for variable in ("", AUTO))
    one_piece = plan(f"{DP8} {flags} --max-num-batched-tokens {512 * 256 // 8 // 8}")["memory"]
    assert bounded["workspace_bytes"] == one_piece["workspace_bytes"]
    # The whole batch's input and output remain.
    assert stock["kv_cache_tokens"] < bounded["kv_cache_tokens"] < one_piece["kv_cache_tokens"]


def test_a_size_is_held_and_small_pieces_are_said_to_be_slow():
    record = plan(f"MOE_AUTOTUNE_WORKSPACE=1GiB {DP8}")
    assert 0.95 * GIB < record["memory"]["workspace_bytes"] <= GIB
    assert any("fewer than 512 slow" in note for note in record["notes"])
    assert not any("2^31" in note for note in record["notes"])


def test_it_is_a_remedy_where_the_server_may_not_start_and_a_note_where_it_will():
    (remedy,) = (each for each in plan(DP8)["remedies"] if each["change"] == AUTO)
    bounded = plan(f"{AUTO} {DP8}")
    assert bounded["verdict"] == "fits"
    assert f"{round(bounded['memory']['kv_cache_tokens'], -3):,} tokens" in remedy["effect"]
    roomy = plan(DP8, "B200")
    assert (roomy["verdict"], len(mentions(roomy))) == ("fits", 1)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"{DP8} --all2all-backend deepep_low_latency", "fixed number of rows"),
        (f"{DP8} --all2all-backend deepep_v2", "deepep_v2 does not"),
        (f"{DP8} --all2all-backend deepep_high_throughput --moe-backend deep_gemm", "rows that arrive"),
        (f"{DP8} --enable-lora", "LoRA"),
        (f"{DP8} --moe-backend deep_gemm_mega_moe", "not known"),
        (f"VLLM_PLUGINS=other {DP8}", "VLLM_PLUGINS does not list"),
        ("sglang serve deepseek-v3 --tp 8 --chunked-prefill-size 65536 --moe-a2a-backend deepep", "deepep does not"),
        ("sglang serve deepseek-v3 --tp 8 --chunked-prefill-size 65536 --enable-lora", "LoRA"),
    ],
)
def test_where_the_plugin_would_step_aside_nothing_is_offered_or_counted(line, reason):
    stock, bounded = plan(line), plan(f"{AUTO} {line}")
    assert (mentions(stock), bounded["memory"]) == ([], stock["memory"])
    assert sum(reason in note and "counts no saving" in note for note in bounded["notes"]) == 1


@pytest.mark.parametrize(("model", "is_reserved"), [("gpt-oss-120b", True), ("deepseek-v4-flash --tp 4", False)])
def test_a_workspace_that_sglang_reserves_as_it_loads_is_not_bounded(model, is_reserved):
    line = f"sglang serve {model} --chunked-prefill-size 65536"
    stock, bounded = plan(line, "B200"), plan(f"{AUTO} {line}", "B200")
    assert (bounded["memory"] == stock["memory"]) == is_reserved


def test_sglang_gets_it_too():
    line = "sglang serve deepseek-v3 --tp 8 --chunked-prefill-size 65536"
    bounded = plan(f"{AUTO} {line}")["memory"]
    # The fused shared expert makes 257 experts and top 9, and 512 x 257 / 9 rounds up to this.
    assert bounded["workspace_bytes"] == plan(line.replace("65536", "14720"))["memory"]["workspace_bytes"]


def test_batches_that_fit_in_one_piece_are_planned_as_before():
    line = "vllm serve qwen3-30b-a3b"
    stock, bounded = plan(line), plan(f"{AUTO} {line}")
    assert (mentions(stock), bounded["memory"]) == ([], stock["memory"])


@pytest.mark.parametrize(
    ("text", "bound"),
    [(" AUTO\r", Bound()), ('"auto"', Bound()), ("4 gib", Bound(4 * GIB)), ("4G", Bound(4 * GIB)), ("Off", None)],
)
def test_values_as_people_type_them(text, bound):
    assert parse_bound(text) == bound


@pytest.mark.parametrize("text", ["4", "-1GiB", "lots"])
def test_a_bad_value_is_bad_input(text):
    result = run_cli("plan", f"MOE_AUTOTUNE_WORKSPACE={text}", *DP8.split(), "--gpu", "H200")
    assert (result.exit_code, "must be auto, or a size" in result.stderr) == (2, True)


@given(
    st.sampled_from(
        ["TritonExperts", "FlashInferExperts", "TritonOrDeepGemmExperts", "TrtLlmFp8ExpertsModular", "New"]
    ),
    st.integers(8, 512),
    st.integers(1, 8),
    st.integers(1, 2**36),
)
def test_a_piece_is_the_largest_multiple_of_128_within_the_size(experts_class, num_experts, top_k, size_bytes):
    problem = Problem(num_experts=num_experts, top_k=top_k, hidden_size=2048, intermediate_size=768)
    kernel = kernel_of_class(experts_class, problem, H100)
    tokens = piece_tokens(Bound(size_bytes), kernel.memory)
    assert tokens % 128 == 0 and kernel.workspace_bytes(tokens + 128) > size_bytes
    assert tokens == 128 or kernel.workspace_bytes(tokens) <= size_bytes
