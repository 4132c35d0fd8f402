"""Weights, KV cache and verdicts of whole starts."""

import functools
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_autotune.core.units import GIB
from moe_autotune.planning.notes import find_notes
from moe_autotune.planning.plan import make_plan
from moe_autotune.planning.what_if.remedies import find_remedies
from moe_autotune.readers.files.presets import list_presets
from moe_autotune.readers.job import read_job
from moe_autotune.report.memory_bar import memory_parts


@functools.cache
def planned(line):
    job = read_job({"server_args": line}, Path())
    return make_plan(job, job.gpu)


def kinds(line):
    plan = planned(line)
    return plan.verdict, sorted({reason.kind for reason in plan.reasons if reason.verdict is plan.verdict})


# From vLLM 0.35's own model classes on the meta device, and its own cache planner. Loading adds a little.
@pytest.mark.parametrize(
    ("line", "weights_gib", "request_bytes"),
    [
        ("qwen3-235b-a22b --gpu H200 -tp 4", 109.55, 1_971_322_880),
        ("qwen3-235b-a22b-fp8 --gpu H200 -dp 4 -ep", 61.55, 7_885_291_520),
        ("qwen3-30b-a3b-fp8 --gpu H200 -tp 8 -ep --kv-cache-dtype fp8", 3.67, 503_316_480),
        ("qwen3.5-122b-a10b --gpu H200 -tp 4", 56.97, 3_342_336_000),
        ("deepseek-v3 --gpu H200 -tp 8 -dcp 8", 79.31, 1_439_170_560),
        ("deepseek-v3.2 --gpu H200 -tp 8 --kv-cache-dtype fp8", 80.19, 7_875_461_120),
        ("deepseek-v3.2-nvfp4 --gpu B200 -tp 8", 48.33, 7_075_921_920),
        ("glm-5.2-nvfp4 --gpu B200 -dp 8 -ep", 82.23, 50_017_075_200),
        ("glm-5.2-fp8 --gpu H200 -tp 2 -dp 4 -ep", 96.55, 97_127_497_728),
        ("gemma-4-26b-a4b --gpu H200", 47.40, 8_946_974_720),
        ("gemma-4-26b-a4b --gpu H200 -tp 4", 13.13, 3_578_920_960),
        ("llama-4-scout --gpu H200 -tp 4 --max-model-len 131072", 52.69, 2_516_582_400),
        ("nemotron-3-nano-30b-a3b --gpu H200", 58.82, 1_777_729_536),
        ("gpt-oss-120b --gpu B200 -tp 8", 8.65, 755_859_456),
        ("deepseek-v4-flash --gpu H200 -tp 4 -ep", 37.74, 10_802_142_720),
    ],
)
def test_weights_and_one_request_are_vllms(line, weights_gib, request_bytes):
    memory = planned(f"{line} --language-model-only").memory
    assert 0.995 < memory.weights_bytes / GIB / weights_gib < 1.015
    assert memory.request.size_bytes == request_bytes


# From start-up logs that their owners published, on vLLM 0.10 to 0.20.
@pytest.mark.parametrize(
    ("line", "cache_gib"),
    [
        ("gemma-4-26b-a4b --gpu A100 --enforce-eager --max-model-len 128K", 21.5),
        ("minimax-m2.5 --gpu RTX-PRO-6000 -tp 4", 23.62),
        ("nemotron-3-nano-30b-a3b --gpu H100 --max-num-batched-tokens 16K --no-enable-extensible-kv-cache", 7.37),
        ("qwen3-235b-a22b-fp8 --gpu H100 -tp 4", 8.11),
    ],
)
def test_the_range_holds_published_caches(line, cache_gib):
    least_bytes, most_bytes = planned(f"--gpu-memory-utilization 0.9 {line}").memory.kv_cache_range_bytes
    assert least_bytes <= cache_gib * GIB <= most_bytes


@pytest.mark.parametrize(
    ("line", "verdict", "expected"),
    [
        ("deepseek-r1 --gpu H200 -tp 8", "fits", []),
        ("gpt-oss-120b --gpu H100 -tp 2", "fits", []),
        ("deepseek-r1 --gpu H100 -tp 8", "does_not_fit", ["weights"]),
        ("glm-5.2-fp8 --gpu H200 -tp 8", "does_not_fit", ["kv_cache"]),
        ("glm-5.2-fp8 --gpu H200 -tp 8 --max-model-len auto", "fits", []),
        ("glm-5.2-fp8 --gpu H200 -tp 8 --max-model-len 450K", "at_risk", ["kv_cache"]),
        ("glm-5.2-fp8 --gpu H200 --engine sglang --tp 8", "fits", []),  # it cuts the longest request
        ("qwen3.5-35b-a3b --gpu H100 --max-model-len 4K", "does_not_fit", ["kv_cache"]),
        ("qwen3.5-35b-a3b --gpu H100 --max-model-len 4K --max-num-seqs 64", "fits", []),
        ("deepseek-v3-128k", "does_not_fit", ["workspace"]),
        ("qwen3-30b-a3b --gpu H100 --kv-cache-memory-bytes 1G", "does_not_fit", ["kv_cache"]),
        ("qwen3-30b-a3b --gpu H100 --kv-cache-memory-bytes 8G", "fits", []),
        ("qwen3-30b-a3b --gpu H100 --kv-cache-memory-bytes 30G", "does_not_fit", ["kv_cache"]),
        ("mixtral-8x7b --gpu H100 --cpu-offload-gb 40", "fits", []),
        ("mixtral-8x7b --gpu H100 --engine sglang --tp 2 --mem-fraction-static 0.5", "does_not_fit", ["weights"]),
        ("mixtral-8x7b --gpu H200 --engine sglang --mem-fraction-static 0.98", "at_risk", ["workspace"]),
        ("qwen3-30b-a3b --gpu H100 --memory-budget 2GiB --tune-max-num-tokens auto", "fits", []),
    ],
)
def test_verdicts(line, verdict, expected):
    assert kinds(line) == (verdict, expected)


def test_memory_for_tuning_does_not_decide_a_verdict():
    plan = planned("mixtral-8x7b --gpu H100 --max-num-batched-tokens 16 --memory-budget 200MiB")
    assert not plan.tuning.tunable and plan.verdict == "fits"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("qwen3-30b-a3b --gpu H100 -tp 3", "32 attention heads"),
        ("minimax-m2.5 --gpu H100 -tp 6", "8 KV heads"),
        ("mixtral-8x22b --gpu H200 -tp 24 -ep --hf-overrides.num_local_experts 24", "vocabulary"),
        ("deepseek-v3 --gpu H100 -tp 32", "shards of 576"),
        ("qwen3-30b-a3b-fp8 --gpu H100 -tp 16", "shards of 48"),
        ("qwen3-30b-a3b-fp8 --gpu A100 -tp 4", "split the FP8 blocks"),
        ("gemma-4-26b-a4b --gpu RTX-PRO-6000 -tp 2 --precision nvfp4", "multiple of 64"),
        ("glm-5.2-fp8 --gpu L40S -tp 8", "sparse attention"),
        ("kimi-k2.5-nvfp4 --gpu A100 -tp 16", "--kv-cache-dtype bfloat16"),
        ("qwen3-30b-a3b --gpu H100 --max-model-len 128K", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
        ("qwen3-30b-a3b --gpu H100 -tp 4 -dcp 2", "-dcp"),
        ("qwen3-30b-a3b --gpu H100 --moe-backend flashinfer_trtllm", "on this GPU"),
        ("qwen3-30b-a3b --gpu H100 --moe-backend tritn", "Did you mean triton"),
        ("gpt-oss-120b --gpu B200 --moe-backend flashinfer_cutlass", "on this GPU"),
        ("mixtral-8x7b --gpu B200 --max-num-batched-tokens 9 --max-num-seqs 10", "below --max-num-seqs"),
        ("mixtral-8x7b --gpu B200 --max-num-batched-tokens 9 --no-enable-chunked-prefill", "below the context"),
        ("qwen3-30b-a3b --gpu H100 --engine sglang --tp 8 --ep 4 --moe-backend flashinfer_cutlass", "--ep-size"),
        ("qwen3-235b-a22b-fp8 --gpu H200 --engine sglang --tp 8", "shards of 192"),
        ("deepseek-v3 --gpu H100 --engine sglang --tp 32", "shards of 576"),
    ],
)
def test_a_refusal_names_its_cause(line, words):
    assert kinds(line)[0] == "does_not_fit"
    assert words in " ".join(planned(line).refusals)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 qwen3-30b-a3b --gpu H200 --max-model-len 128K", "flashinfer_cutedsl"),
        ("VLLM_USE_DEEP_GEMM=1 deepseek-v3 --gpu H200 -tp 8", "deep_gemm"),
        ("VLLM_MOE_USE_DEEP_GEMM=0 qwen3-30b-a3b-fp8 --gpu RTX-PRO-6000", "triton"),
        ("VLLM_USE_FLASHINFER_MOE_INT4=1 mixtral-8x7b --gpu B200 --precision int4", "flashinfer_trtllm"),
        ("qwen3-30b-a3b --gpu H100 --enable-lora --moe-backend flashinfer_cutlass", "triton"),
        (
            "gpt-oss-120b --gpu B200 --moe-backend flashinfer_cutlass --quantization-config.moe.activation mxfp8",
            "flashinfer_cutlass",
        ),
        ("gemma-4-26b-a4b --gpu B200 -dp 2 -ep", "triton"),
        ("deepseek-v3 --gpu B200 --engine sglang --tp 8", "flashinfer_trtllm"),
        ("deepseek-v3 --gpu H200 --engine sglang --tp 8 --moe-a2a-backend deepep", "deep_gemm"),
        ("gpt-oss-120b --gpu H200 --engine sglang", "marlin"),
        ("nemotron-3-nano-30b-a3b --gpu H200 --engine sglang", "flashinfer_cutlass"),
    ],
)
def test_variables_and_flags_that_pick_the_kernel(line, name):
    plan = planned(line)
    assert (plan.kernel.name, plan.refusals, plan.job.ignored) == (name, [], ())


@pytest.mark.parametrize(
    ("line", "experts"),
    [
        ("deepseek-v3 --gpu H200", 257),
        ("deepseek-v3 --gpu B200", 256),
        ("deepseek-v3 --gpu B200 --moe-runner-backend triton", 257),
        ("deepseek-v3 --gpu H200 --enable-two-batch-overlap", 256),
        ("deepseek-v3.2 --gpu H200", 256),
        ("deepseek-v3.2 --gpu H200 --enforce-shared-experts-fusion", 257),
        ("glm-5.2-nvfp4 --gpu RTX-PRO-6000", 256),  # its shared expert is left in 16 bits
        ("""deepseek-v3 --gpu H200 --hf-overrides '{"architectures": ["Glm4MoeForCausalLM"]}' --ep 8""", 32),
        ("""qwen3.5-35b-a3b --gpu H200 --hf-overrides '{"architectures": ["Qwen3NextForCausalLM"]}' --ep 8""", 33),
        ("qwen3.5-35b-a3b --gpu H200", 256),
    ],
)
def test_where_sglang_fuses_the_shared_expert(line, experts):
    assert planned(f"--engine sglang --tp 8 {line}").problems[0].num_local_experts == experts


def test_the_extensible_cache_takes_the_whole_gpu_less_its_margin():
    line = "qwen3-30b-a3b --gpu H200"
    default, earlier = planned(line), planned(f"{line} --no-enable-extensible-kv-cache")
    assert earlier.memory.room_bytes == planned(f"{line} --gpu-memory-utilization 0.92").memory.room_bytes
    gained_bytes = default.memory.kv_cache_bytes - earlier.memory.kv_cache_bytes
    usage = default.memory.usage  # the context lies outside a share, but inside the whole
    kept_bytes = 0.75 * usage.peak_bytes + usage.overhead.context_bytes
    assert gained_bytes == pytest.approx(0.08 * default.device.memory_bytes - kept_bytes, abs=2)


def test_a_workspace_that_each_call_allocates_costs_the_cache_more_than_its_size():
    line = "deepseek-v3 --gpu B300 -dp 8 -ep --moe-backend flashinfer_trtllm --max-num-seqs 8 --max-num-batched-tokens"
    small, large = (planned(f"{line} {tokens}").memory for tokens in (4096, 8192))
    assert small.kv_cache_bytes - large.kv_cache_bytes > 1.75 * (large.workspace_bytes - small.workspace_bytes) > 0


@pytest.mark.parametrize(
    ("line", "flags", "more_gib"),
    [
        ("gemma-4-26b-a4b --gpu H200 --language-model-only", "--no-language-model-only", 1.04),  # a log shows 1.1
        # One more layer: its experts, attention, shared expert and the matrix that joins its two inputs.
        (
            "deepseek-v3 --gpu H200 -tp 8",
            "--speculative-config.num_speculative_tokens 2",
            1.312 + 0.033 + 0.005 + 0.191,
        ),
        ("glm-5.2-nvfp4 --gpu B200 -tp 8", "--spec-tokens 1", 2.48),  # left in 16 bits
        ("deepseek-v3 --gpu H200 -tp 8", "--spec-tokens 2 --spec-method ngram", 0),
        ("deepseek-v3 --gpu H200 -tp 8", """-sc '{"model": "an/eagle", "num_speculative_tokens": 2}'""", 0),
        # Half of all but the embedding, the head and the routers.
        ("qwen3-30b-a3b --gpu H200", "--quantization fp8", -27.84),
        ("qwen3-30b-a3b --gpu H200", "--hf-overrides.dtype float32", 0),
        ("qwen3-30b-a3b --gpu H200", "--dtype float32", 56.88),
    ],
)
def test_what_flags_do_to_the_weights(line, flags, more_gib):
    before, after = (planned(each).memory.weights_bytes for each in (line, f"{line} {flags}"))
    assert (after - before) / GIB == pytest.approx(more_gib, abs=0.02)


def test_pipeline_stages_divide_the_layers_and_their_cache():
    whole, halved = (planned(f"qwen3-235b-a22b --gpu H200 -tp 4 {flags}").memory for flags in ("", "-pp 2"))
    assert halved.request.size_bytes * 2 == whole.request.size_bytes
    assert halved.weights_bytes == pytest.approx(whole.weights_bytes / 2, rel=0.001)


@pytest.mark.parametrize(
    ("line", "unknown"),
    [
        ("deepseek-v4-flash --gpu H200 --engine sglang --tp 4", "kv_cache"),
        ("qwen3-30b-a3b --gpu H200 --kv-cache-dtype turboquant_k8v4", "kv_cache"),
        ("--num-experts 8 --top-k 2 --hidden-size 256 --intermediate-size 256 --gpu H200", "weights"),
        ("""qwen3-30b-a3b --gpu H200 --hf-overrides '{"num_hidden_layers": 1, "layer_types": ["new"]}'""", "weights"),
    ],
)
def test_what_cannot_be_sized_is_null_with_a_note_and_never_fits(line, unknown):
    plan = planned(line)
    assert kinds(line) == ("at_risk", [unknown]) and find_remedies(plan) == []
    assert plan.memory.kv_cache_tokens is None and (plan.memory.weights_bytes is None) == (unknown == "weights")
    assert "cannot be sized" in " ".join(find_notes(plan, {}))


SERVERS = st.tuples(
    st.sampled_from(list(list_presets("models"))),
    st.sampled_from(["--gpu H100", "--gpu H200", "--gpu B200", "--gpu A100", "--gpu RTX-PRO-6000"]),
    st.sampled_from(
        [
            *("", "-tp 2", "-tp 8", "-dp 8 -ep", "-tp 2 -dp 2 -ep --enable-eplb", "-pcp 4 -ep", "-tp 4 -pp 2"),
            *("-tp 8 --moe-backend triton", "-tp 4 --gpu-memory-utilization 0.7", "-tp 8 --max-model-len 2M"),
            *("--engine sglang --tp 8", "--engine sglang --tp 2 --mem-fraction-static 0.99"),
        ]
    ),
).map(" ".join)


@settings(max_examples=40)
@given(SERVERS)
def test_typing_any_remedy_gives_fits_on_a_kernel_that_was_not_chosen_for_tuning(line):
    plan = planned(line)
    for remedy in find_remedies(plan):
        after = planned(f"{line} {remedy.change}")
        assert after.verdict == "fits", remedy
        assert after.job.deployment.moe_backend in (plan.job.deployment.moe_backend, "auto") or plan.refusals


@given(SERVERS)
def test_the_bars_parts_fill_the_gpu_and_the_range_holds_the_estimate(line):
    plan = planned(line)
    least_bytes, most_bytes = plan.memory.kv_cache_range_bytes
    assert least_bytes <= plan.memory.kv_cache_bytes <= most_bytes
    parts_bytes = sum(part.size_bytes for part in memory_parts(plan))
    assert parts_bytes >= plan.device.memory_bytes
    assert parts_bytes == plan.device.memory_bytes or plan.verdict != "fits"


def test_changes_are_combined_where_no_one_is_enough():
    line = "qwen3-30b-a3b --gpu H100 --gpu-memory-utilization 0.75 --max-num-seqs 4096 --max-num-batched-tokens 64K"
    first = find_remedies(planned(line))[0].change
    assert first.count("--") > 1 and "-tp" not in first and planned(f"{line} {first}").verdict == "fits"


def test_the_tightest_pipeline_stage_decides():
    """The 61 layers go 20, 21, 20. The first stage is the roomiest, since three of its layers are dense."""
    plan = planned("deepseek-v3 --gpu H100 -tp 4 -pp 3")
    layer_bytes = 256 * 3 * 7168 * 2048 // 4
    assert 21 * layer_bytes < plan.memory.stage.weights_bytes < 22 * layer_bytes
    assert len(plan.memory.stage.layers) == 21
