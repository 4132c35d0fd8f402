"""Each remedy, applied as it is printed, passes the engine's own parser, which then has the values that we planned."""

import contextlib
import io
import shlex

import pytest

import moe_autotune
from moe_autotune.readers.job import read_job
from moe_autotune.readers.launch.command_line import read_arguments
from tests.engines import parsers

LINES = {
    "vllm": [
        ("H100", "qwen3-30b-a3b --kernel-config.moe_backend deep_gemm"),
        ("H100", """qwen3-30b-a3b --kernel-config '{"moe_backend": "deep_gemm"}'"""),
        ("H100", "qwen3-30b-a3b --moe-backend deep_gemm"),
        ("H100", "qwen3-30b-a3b --max-model-len 128K"),
        ("H100", "qwen3-30b-a3b -tp 3"),
        ("H100", "qwen3-30b-a3b --gpu-memory-utilization 0.78 --max-num-seqs 1024"),
        ("H100", "qwen3-235b-a22b -dp 2 -ep --enable-eplb --eplb-config.num_redundant_experts 32"),
        ("H200", "deepseek-v3 -dp 8 -ep --max-num-batched-tokens 131072"),
        ("H200", "deepseek-v3 -tp 8 --no-enable-chunked-prefill"),
        ("B200", "glm-5.2-nvfp4 -pcp 4 -ep --max-num-batched-tokens 32768 --moe-backend flashinfer_cutlass"),
    ],
    "sglang": [
        ("H100", "qwen3-30b-a3b --kv-cache-dtype fp8"),
        ("H100", "qwen3-30b-a3b --context-length 131072"),
        ("H100", "qwen3-30b-a3b --mem-fraction-static 0.99"),
        ("H100", "qwen3-235b-a22b-fp8 --tp-size 8"),
        ("H100", "deepseek-v3 --tp-size 4 --ep-size 4"),
        ("H200", "deepseek-v3 --tp-size 8 --attn-dp-size 8 --chunked-prefill-size 262144"),
    ],
}
# Our field of the deployment, and the parser's.
FIELDS = {
    "vllm": {
        name: name
        for name in (
            *("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"),
            *("prefill_context_parallel_size", "decode_context_parallel_size", "enable_eplb", "moe_backend"),
            *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_dtype"),
        )
    },
    "sglang": {
        **{"tensor_parallel_size": "tp_size", "pipeline_parallel_size": "pp_size", "ep_size": "ep_size"},
        **{"max_model_len": "context_length", "kv_cache_dtype": "kv_cache_dtype", "moe_backend": "moe_runner_backend"},
        **{"gpu_memory_utilization": "mem_fraction_static", "max_num_batched_tokens": "chunked_prefill_size"},
    },
}


def parsed(engine, commands):
    """For each, the parser's values or its complaint. It runs in the engine's process."""
    answers = []
    for model, *words in commands:
        with contextlib.redirect_stderr(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            given = vars(parsers._parser(engine).parse_args(["--model", model, *words]))
        if complaint := printed.getvalue().partition(": error: ")[2]:
            answers.append(complaint)
            continue
        if given.get("moe_backend") == "auto":  # as in EngineArgs.create_engine_config
            given["moe_backend"] = given["kernel_config"].moe_backend
        answers.append({ours: given[theirs] for ours, theirs in FIELDS[engine].items()})
    return answers


def applied(line, remedy):
    """The variables, and the engine's words."""
    removed = {name.partition(".")[0] for name in remedy["replaces"]}
    own = [each.words for each in read_arguments(shlex.split(line)) if each.words[0].partition(".")[0] not in removed]
    added = shlex.split(remedy["change"])
    variables = [word for word in added if "=" in word]
    return variables, [*(word for words in own for word in words), *added[len(variables) :]]


@pytest.mark.parametrize("engine", LINES)
def test_each_remedy_passes_the_parser_and_fits(engine, engine_process, tmp_path):
    commands, deployments = [], []
    for gpu, line in LINES[engine]:
        remedies = moe_autotune.plan(f"{engine} serve {line}", gpu=gpu).to_dict()["remedies"]
        assert remedies, line
        for variables, words in (applied(line, remedy) for remedy in remedies):
            mended = shlex.join([*variables, engine, "serve", *words])
            assert moe_autotune.plan(mended, gpu=gpu).verdict == "fits" or "DIR" in mended, mended
            commands.append(words)
            deployments.append(read_job({"server_args": mended}, tmp_path).deployment)
    for words, deployment, answer in zip(commands, deployments, engine_process(parsed, engine, commands), strict=True):
        assert answer == {name: getattr(deployment, name) for name in FIELDS[engine]}, words


def test_a_variable_that_is_set_already_must_go_first():
    plan = moe_autotune.plan("glm-5.2-pcp4", env={"MOE_AUTOTUNE_WORKSPACE": "40GiB"})
    first, *_ = plan.to_dict()["remedies"]
    assert (first["change"], first["replaces"]) == ("MOE_AUTOTUNE_WORKSPACE=auto", ["MOE_AUTOTUNE_WORKSPACE"])
    assert "in place of your MOE_AUTOTUNE_WORKSPACE" in str(plan)


def test_the_remedy_of_our_plugin_also_lists_it():
    remedies = moe_autotune.plan("glm-5.2-pcp4", env={"VLLM_PLUGINS": "other"}).to_dict()["remedies"]
    ours = [remedy["change"] for remedy in remedies if "MOE_AUTOTUNE" in remedy["change"]]
    assert ours == ["MOE_AUTOTUNE_CACHE=DIR VLLM_PLUGINS=other,moe_autotune"]


def test_a_longer_context_comes_with_the_engines_warning():
    assert "NaN" in str(moe_autotune.plan("qwen3-30b-a3b", gpu="H100", max_model_len="128K"))
