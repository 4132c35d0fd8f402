"""Shards and token counts. The expected figures follow vLLM 0.35's and SGLang 1.0's own code."""

from pathlib import Path

import pytest

from moe_autotune.core.errors import InputError, LayoutError
from moe_autotune.readers.job import read_job


def deepseek(flags, gpu="H200"):
    return read_job({"model": "deepseek-v3", "gpu": gpu, "server_args": flags}, Path())


@pytest.mark.parametrize(
    ("flags", "ep_size", "tp_size", "local_experts", "tokens"),
    [
        ("-ep", 1, 1, [256], 8192),
        ("-tp 8 -dcp 4", 1, 8, [256], 8192),
        ("-tp 4 -pp 2 -ep", 4, 1, [64], 8192),
        ("-dp 8", 1, 8, [256], 65536),
        ("-pcp 4", 1, 4, [256], 32768),
        ("-dp 6 -ep", 6, 1, [43, 42], 49152),
        ("-dp 6 -ep --enable-eplb", 6, 1, [43], 49152),
        ("-dp 8 -ep --enable-eplb --num-redundant-experts 32", 8, 1, [36], 65536),
        ("-tp 4 -dp 2 -ep --max-num-batched-tokens 8191", 8, 1, [32], 16384),
        ("-tp 4 -dp 2 --max-num-batched-tokens 8191", 1, 8, [256], 16382),
        ("-tp 2 -dp 4 -ep --all2all-backend deepep_high_throughput", 8, 1, [32], 32768),
        ("-tp 2 -dp 4 -ep --all2all-backend deepep_low_latency", 8, 1, [32], 2048),
        ("--max-num-seqs 2 --max-model-len 1024", 1, 1, [256], 2048),
        ("--no-enable-chunked-prefill", 1, 1, [256], 163840),
        ("--engine sglang --tp 8", 1, 8, [257], 8192),
        ("--engine sglang --tp 8 --dp 2 --disable-shared-experts-fusion", 1, 8, [256], 8192),
        ("--engine sglang --tp 8 --ep 4", 4, 2, [64], 8192),
        ("--engine sglang --tp 8 --ep 4 --moe-dp-size 2", 4, 1, [64], 8192),
        (
            "--engine sglang --tp 8 --attn-dp-size 8 --moe-a2a-backend deepep --chunked-prefill-size 16K",
            8,
            1,
            [32],
            16384,
        ),
        ("--engine sglang --tp 8 --ep 8 --chunked-prefill-size -1 --context-length 65536", 8, 1, [32], 65536),
    ],
)
def test_layouts(flags, ep_size, tp_size, local_experts, tokens):
    job = deepseek(flags)
    problems = job.problems()
    assert {(one.ep_size, one.tp_size, one.intermediate_size) for one in problems} == {
        (ep_size, tp_size, 2048 // tp_size)
    }
    assert [problem.num_local_experts for problem in problems] == local_experts
    assert job.tokens().profile_run == tokens


def test_a_fused_shared_expert_takes_a_top_k_slot():
    assert deepseek("--engine sglang --tp 8").problems()[0].top_k == 9


@pytest.mark.parametrize(
    ("flags", "worst_found", "profile_run"),
    [("-pcp 4", 39_880, 131_072), ("-tp 2 -pcp 2", 35_816, 65_536), ("-pcp 4 -dcp 4", 131_072, 131_072)],
)
def test_pcp_splits_real_batches_but_not_dummy_ones(flags, worst_found, profile_run):
    """`worst_found` is the largest gathered batch that a search through vLLM's own splitting gave."""
    tokens = deepseek(f"{flags} -ep --max-num-batched-tokens 32768 --max-num-seqs 1024").tokens()
    assert tokens.profile_run == profile_run
    assert worst_found <= tokens.serving <= min(1.01 * worst_found, profile_run)


@pytest.mark.parametrize(("gpu", "limit"), [("A100", 2048), ("L40S", 2048), ("H100", 8192), ("B200", 16384)])
def test_vllms_default_limit_follows_the_gpu(gpu, limit):
    assert deepseek("", gpu).tokens().batch_limit == limit


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-tp 3", "intermediate size, 2048"),
        ("-dp 512 -ep", "too many for 256"),
        ("-dp 6 -ep --enable-eplb --num-redundant-experts 1", "to 2 or 8"),
        ("-dp 64 -ep --max-num-batched-tokens 100M", "Lower the batch limit"),
        ("--engine sglang --tp 6 --ep 6", "--ep-num-redundant-experts 2"),
    ],
)
def test_a_layout_that_cannot_take_the_model(flags, message):
    with pytest.raises(LayoutError, match=message):
        deepseek(flags).tokens()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-tp 2 -dcp 4", "-dcp"),
        ("-tp 2 --enable-eplb", "add -ep"),
        ("--engine sglang --tp 4 --ep 8", "divide --tp-size"),
    ],
)
def test_flags_that_the_engine_would_refuse(flags, message):
    with pytest.raises(InputError, match=message):
        deepseek(flags)
