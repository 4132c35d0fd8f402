"""Commands that an engine stops on, and the flags that move SGLang's memory. The rules are those of 1.0.1 and 0.35."""

import re
from pathlib import Path

import pytest

from moe_autotune.planning.notes import find_notes
from moe_autotune.planning.plan import make_plan
from moe_autotune.planning.what_if.changes import fewer_seqs
from moe_autotune.planning.what_if.layouts import rank_layouts
from moe_autotune.planning.what_if.remedies import find_remedies
from moe_autotune.readers.job import read_job

QWEN = "sglang serve qwen3-30b-a3b --gpu H200 --tp 4"
DEEPSEEK = "sglang serve deepseek-v3 --gpu H200"


def planned(line):
    job = read_job({"server_args": line}, Path())
    return make_plan(job, job.gpu)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{QWEN} --dp 4 --enable-dp-attention", "with --attn-dp-size N"),
        (f"{QWEN} --disable-cuda-graph", "--disable-decode-cuda-graph"),
        (f"{QWEN} --cuda-graph-max-bs 16", "--cuda-graph-max-bs-decode"),
        (f"{QWEN} --pp 2", "with --pipeline-parallel-size"),
        (f"{QWEN} --max-model-len=4096", "with --context-length"),
        (f"{QWEN} --context_length 4096", "with --context-length"),
        ("vllm serve qwen3-30b-a3b --gpu H200 --mem-fraction-static 0.8", "with --gpu-memory-utilization"),
        ("vllm serve qwen3-30b-a3b --gpu H200 --kv-cache-dtype bf16", "bfloat16"),
        (f"{QWEN} --kv-cache-dtype fp8", "fp8_e4m3"),
        (f"{QWEN} --dp 2 --attn-dp-size 2", "replicas"),
        (f"{QWEN} --dp 2 --nnodes 2", "span nodes"),
        (f"{QWEN} --nnodes 3", "--nnodes 3"),
        (f"{QWEN} --moe-dp-size 2", "--attn-cp-size"),
        (f"{QWEN} --moe-dense-tp-size 2", "1 or --tp-size"),
        (f"{QWEN} --enable-eplb", "--ep-size"),
        (f"{QWEN} --enable-two-batch-overlap", "--moe-a2a-backend"),
        (f"{QWEN} --moe-a2a-backend deepep", "--moe-runner-backend deep_gemm"),
        (f"{QWEN} --moe-a2a-backend mori", "NVIDIA"),
        (f"{QWEN} --moe-a2a-backend pplx", "DP attention"),
        (f"{QWEN} --page-size 64 --attn-dp-size 4 --chunked-prefill-size 4160", "multiple of 256"),
        (f"{QWEN} --language-model-only", "--language-model-only"),
        (f"{DEEPSEEK} --tp 8 --pp-size 2 --speculative-algorithm NEXTN", "pipeline"),
        (f"{DEEPSEEK} --tp 32 --attn-dp-size 4 --ep 32", "--moe-dense-tp-size 1"),
        (f"{DEEPSEEK} --tp 8 --moe-a2a-backend deepep_v2 --enable-single-batch-overlap", "overlap"),
        ("sglang serve deepseek-v3.2 --gpu H200 --tp 8 --chunked-prefill-size 5000", "page of 64"),
        ("sglang serve deepseek-v3.2 --gpu H200 --tp 8 --kv-cache-dtype fp8_e5m2", "Sparse"),
        ("sglang serve glm-5.2 --gpu A100 --tp 32", "Hopper"),
        ("sglang serve mixtral-8x7b --gpu H200 --tp 4 --attn-dp-size 4", "no DP attention"),
    ],
)
def test_what_stops_the_engine_does_not_fit_and_each_remedy_does(line, words):
    plan = planned(line)
    assert plan.verdict == "does_not_fit" and words in " ".join(plan.refusals)
    for remedy in find_remedies(plan):
        kept = re.sub(rf" ({'|'.join(remedy.replaces)}) \S+", "", line) if remedy.replaces else line
        assert planned(f"{kept} {remedy.change}").verdict == "fits"


@pytest.mark.parametrize(
    "line",
    [
        "qwen3-30b-a3b --gpu H200 --engine sglang -tp 4 -dp 4 --enable-dp-attention --max-model-len 4096",
        "vllm serve qwen3-30b-a3b --gpu H200 --max_model_len 4096 --nnodes 1",
        f"{QWEN} --moe-dp-size 2 --attn-cp-size 2",
        f"{QWEN} --enable-eplb --ep 4 --enable-two-batch-overlap --attn-dp-size 4",
        f"{QWEN} --moe-a2a-backend deepep --moe-runner-backend deep_gemm",
        f"{QWEN} --moe-a2a-backend deepep --quantization fp8",
        f"{DEEPSEEK} --tp 32 --attn-dp-size 4 --ep 32 --moe-dense-tp-size 1 --nnodes 4",
        f"{DEEPSEEK} --tp 8 --pp-size 2 --speculative-algorithm EAGLE --disaggregation-mode prefill",
        f"SGLANG_ENABLE_PP_SPEC=1 {DEEPSEEK} --tp 8 --pp-size 2 --speculative-algorithm EAGLE",
        "sglang serve deepseek-v4-flash --gpu B200 --tp 4 --moe-a2a-backend deepep",
    ],
)
def test_their_neighbours_are_not_refused(line):
    assert planned(line).refusals == []


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("sglang serve mixtral-8x7b --gpu H200", "--attn-dp-size"),
        (f"{DEEPSEEK} --speculative-algorithm EAGLE", "--pp-size"),
    ],
)
def test_no_layout_that_sglang_stops_on_is_said_to_fit(line, flag):
    plan = planned(line)
    fitting = [each.flags for each in rank_layouts(plan.job, plan.device, 16) if each.plan.verdict == "fits"]
    assert fitting and not any(flag in flags for flags in fitting)


# One minus the MiB that `handle_mem_fraction_static` reserves, over the GPU's.
@pytest.mark.parametrize(
    ("flags", "reserved_mib"),
    [
        ("--cuda-graph-max-bs-decode 32", 512 + 12288 + 1024 + 64 + 768 + 1536),
        ("--disable-decode-cuda-graph --disable-prefill-cuda-graph", 512 + 12288 + 1024 + 18432),
        ("--disaggregation-mode prefill", 512 + 12288 + 1024 + 1536),
        ("--disaggregation-mode decode", 512 + 3072 + 1024 + 1024 + 18432),
    ],
)
def test_the_default_static_share_follows_the_graphs_and_the_role(flags, reserved_mib):
    plan = planned(f"{DEEPSEEK} --tp 8 --attn-dp-size 8 {flags}")
    share = plan.job.deployment.memory_share(plan.job.model, plan.device)
    assert share == round(1 - reserved_mib * 2**20 / plan.device.memory_bytes, 3)


def test_fewer_requests_are_counted_over_all_attention_ranks():
    first = next(fewer_seqs(planned(f"{DEEPSEEK} --tp 8 --attn-dp-size 8 --max-running-requests 4096")))
    assert first.text == "--max-running-requests 3072"


def test_a_given_pool_of_states_comes_out_of_the_cache():
    line = "sglang serve qwen3.5-122b-a10b --gpu H200 --tp 4 --max-mamba-cache-size"
    assert (planned(f"{line} 500").verdict, planned(f"{line} 8000").verdict) == ("fits", "does_not_fit")


def test_sparse_attention_has_an_fp8_cache_on_blackwell():
    line = "sglang serve deepseek-v3.2 --gpu B200 --tp 8"
    assert planned(line).memory.request == planned(f"{line} --kv-cache-dtype fp8_e4m3").memory.request


def test_unread_flags_that_move_memory_are_owned_up_to():
    assert planned(f"{DEEPSEEK} --tp 8 --enable-prefill-cp --cp-strategy zigzag").verdict == "at_risk"
    assert "leaves out --enable-symm-mem" in " ".join(find_notes(planned(f"{QWEN} --enable-symm-mem"), {}))


def test_a_script_need_not_settle_its_count_of_nodes(tmp_path):
    (tmp_path / "serve.sh").write_text("sglang serve --model-path qwen3-30b-a3b --tp 4 --nnodes $SLURM_NNODES\n")
    assert read_job({"model": "serve.sh"}, tmp_path).deployment.nnodes == 1
