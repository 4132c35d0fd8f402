import json
import re
import shlex
import subprocess
import sys

import pytest

from moe_autotune.core.units import GIB
from tests.support import H100, run_cli

CUTLASS = "flashinfer_cutlass"


def ask(line):
    return json.loads(run_cli("plan", *shlex.split(line), "--json").stdout)


def screen(line):
    result = run_cli("plan", *shlex.split(line))
    return result.exit_code, " ".join(result.stdout.split())


def test_pcp4_has_no_cache_left_and_ways_out_that_keep_its_kernel():
    status, text = screen("glm-5.2-pcp4")
    assert status == 1 and "nothing is left for it" in text
    assert "flashinfer_cutlass needs 24.43 GiB for 131,072 tokens" in text
    for way_out in (re.search(r"--max-num-batched-tokens \d+", text)[0], "MOE_AUTOTUNE_CACHE=DIR"):
        after = ask(f"glm-5.2-pcp4 {way_out}")
        assert way_out in text and (after["verdict"], after["kernel"]["name"]) == ("fits", CUTLASS)


def test_the_record_has_the_kernel_the_memory_and_the_reasons():
    plan = ask("glm-5.2-fp8 --gpu H200 -tp 8")
    assert [reason["kind"] for reason in plan["reasons"]] == ["kv_cache"]
    assert (plan["kernel"]["name"], plan["kernel"]["backend"]) == ("triton", "vllm_triton")
    assert plan["kernel"]["alternatives"] == [CUTLASS, "deep_gemm", "marlin", "humming"]
    memory = plan["memory"]
    assert memory["kv_cache_tokens"] == memory["kv_cache_bytes"] * 2**20 // memory["request_bytes"]
    assert memory["workspace_bytes"] == plan["backends"]["vllm_triton"]["engine"]["profile_run_workspace_bytes"]


def test_the_cap_moves_the_tuners_buffer_but_not_the_workspace():
    raised, stock = (
        ask(f"glm-5.2-tp2-pcp2 {flag}")["backends"][CUTLASS]["engine"] for flag in ("", "--tune-max-num-tokens 8192")
    )
    assert raised["profile_run_workspace_bytes"] == stock["profile_run_workspace_bytes"] == 13_116_194_176
    assert raised["tuner_bytes"] > 3 * stock["tuner_bytes"]
    assert (raised["verdict"], stock["verdict"]) == ("does_not_fit", "at_risk")
    assert 8192 <= raised["safe_tune_max_num_tokens"] < 16384
    status, text = screen("glm-5.2-tp2-pcp2")
    assert (
        status == 1 and "12.22 GiB for 65,536 tokens, whatever the cap" in text and "9.68 GiB for the workspace" in text
    )


def test_a_raised_cap_is_at_risk_where_the_cache_is_sized_before_tuning():
    line = "glm-5.2-pcp4 -tp 2 -pcp 2 --no-enable-extensible-kv-cache --tune-max-num-tokens"
    raised, text = ask(f"{line} 32768"), screen(f"{line} 32768")[1]
    assert (ask(f"{line} 8192")["verdict"], raised["verdict"]) == ("fits", "at_risk")
    # 8% of 178.35 GiB, and the profile run's 12.22 GiB of workspace and 1.73 GiB of input and output.
    assert "12.22 GiB for 65,536 tokens, whatever the cap" in text and "of the 28.21 GiB that the KV cache" in text
    assert "tunes after its KV cache" in text
    cap = raised["backends"][CUTLASS]["engine"]["safe_tune_max_num_tokens"]
    assert [ask(f"{line} {n}")["verdict"] for n in (cap, cap + 256)] == ["fits", "at_risk"]


@pytest.mark.parametrize(
    "flag", ["--no-enable-flashinfer-autotune", "--no-enable-chunked-prefill", "--no_enable_expert_parallel"]
)
def test_a_negated_switch_reads_the_same_typed_as_pasted(flag):
    line = f"vllm serve qwen3-30b-a3b -tp 2 --enable-expert-parallel {flag}"
    assert ask(f"--gpu H100 {line}") == ask(f"--gpu H100 '{line}'") != ask("--gpu H100 qwen3-30b-a3b -tp 2 -ep")


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve mixtral-8x7b -tp 2;",
        "cd /srv&&vllm serve mixtral-8x7b --port $PORT -tp 2&",
        "vllm serve mixtral-8x7b --api-key 'a;b&c#d' -tp 2|tee log",
        "docker run --gpus all registry.example/vllm-openai:v1 --model mixtral-8x7b -tp 2",
        "docker run --entrypoint python3 vllm/vllm-openai -m vllm.entrypoints.openai.api_server mixtral-8x7b -tp 2",
    ],
)
def test_the_shells_own_words_change_nothing(line):
    assert ask(f"--gpu H100 {shlex.quote(line)}")["shard"]["tp_size"] == 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("vllm serve mixtral-8x7b --port 1 $EXTRA", "'$EXTRA', and no variable is expanded"),
        ("vllm serve mixtral-8x7b --port 1 & vllm serve mixtral-8x7b -tp 2", "more than one server"),
    ],
)
def test_a_line_that_cannot_be_read_whole_is_refused(line, words):
    result = run_cli("plan", "--gpu", "H100", line)
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_an_empty_setting_is_listed(tmp_path):
    (tmp_path / "job.yaml").write_text("model: mixtral-8x7b\ngpu: B200\nmemory_budget:\n")
    assert ask(str(tmp_path / "job.yaml"))["ignored"] == ["memory_budget (empty)"]


def test_a_backend_that_sglang_refuses_decides_nothing():
    text = screen("deepseek-v3 --gpu H200 --engine sglang --tp 8 --memory-budget 2GiB --details")[1]
    assert "AT RISK on SGLang" in text and ". sglang_triton needs" in text
    assert f"SGLang ignores --moe-runner-backend {CUTLASS} for this job, and runs triton." in text
    assert "Remove" not in text


def test_a_million_tokens_end_at_the_budget_or_the_cap():
    plan = ask("deepseek-v3-128k")
    assert plan["tokens"]["serving"] == 2**20
    assert plan["backends"][CUTLASS]["limited_by"] == "memory"
    assert plan["backends"][CUTLASS]["tuning_bytes"] <= plan["budget"]["bytes"]
    text = screen("deepseek-v3-128k --tune-max-num-tokens 8192 --details")[1]
    assert "to 8,192 tokens, ended by the cap" in text
    assert "up to 1,048,576 tokens, stay untuned and take the top bucket's tactic" in text


def test_block_fp8_under_dp_needs_far_more_than_the_batch_limit_suggests():
    """vLLM's issue 47127 reports 26.21 GiB at a limit of 8,192 tokens. Sixteen DP ranks give that figure."""
    engine = ask("glm-5.2-fp8 --gpu H100 -dp 16 -ep --max-num-batched-tokens 8192")["backends"][CUTLASS]["engine"]
    assert f"{engine['profile_run_workspace_bytes'] / GIB:.2f}" == "26.21"


def test_a_small_deployment_gets_no_bucket_beyond_its_batches():
    backend = ask("qwen3-30b-a3b --gpu H100 --max-num-batched-tokens 2000")["backends"]["triton"]
    assert (backend["buckets"][-1], backend["limited_by"]) == (2000, "reachable_tokens")


def test_the_index_warning_goes_by_gathered_tokens():
    alone, gathered = (ask(f"deepseek-v3 --gpu B200 -ep {flags}") for flags in ("-tp 8", "-dp 8"))
    assert alone["tokens"]["int32_overflow_from"] == 2**31 // (8 * 7168) + 1
    assert "2^31" in " ".join(gathered["notes"]) and "2^31" not in " ".join(alone["notes"])


def test_padded_rows_of_low_latency_kernels_are_counted():
    def workspace(flags):
        return ask(f"deepseek-v3 --gpu H200 -dp 8 -ep {flags}")["backends"]["vllm_triton"]["engine"][
            "serving_workspace_bytes"
        ]

    # 2,048 rows for each of 32 experts are as many as 8,192 tokens make.
    assert workspace("--all2all-backend deepep_low_latency") == workspace("--max-num-batched-tokens 1024")


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("mixtral-8x7b --gpu H100 --memory-budget 1MiB --details", 1, "tuning even one token takes a budget of"),
        ("deepseek-v3 --gpu H100", 1, "-tp 8 -dp 2 -ep 16 GPUs"),
        ("mixtral-8x7b --gpu H100 --precision int4 --details", 0, "flashinfer_cutlass has no int4 kernels"),
        ("glm-5.2-nvfp4 --gpu B300 -tp 4 --details", 0, "estimates on sm103"),
        ("gpt-oss-120b --gpu B200", 0, "intermediate size from 2880 to 2944 and hidden size from 2880 to 3072"),
        ("deepseek-v3 --gpu B300 -dp 6 -ep", 0, "42 from rank 4 on"),
        ("qwen3-30b-a3b --gpu B200 --moe-backend deep_gemm", 1, " will refuse to start"),
        ("qwen3-30b-a3b --gpu B200 --moe-backend b12x", 0, "is not checked"),
        ("qwen3-30b-a3b --gpu B200 --moe-backend marlin", 0, "since vLLM ignores --moe-backend marlin"),
        ("qwen3-30b-a3b --gpu B200 --moe-backend triton", 0, "By itself vLLM picks flashinfer_trtllm"),
        ("qwen3-30b-a3b --gpu RTX-PRO-6000 --tune-max-num-tokens 64", 0, "Unpatched, it goes to 8,192"),
        (
            "glm-5.2-tp2-pcp2 --tune-max-num-tokens 8192 --expandable-segments",
            1,
            "40.0 MiB of rounding, a call takes 13.98",
        ),
        ("qwen3-30b-a3b --gpu A100", 0, "times each kernel and says which to serve with"),
        ("qwen3-30b-a3b --gpu H100 -dp 2 -ep --all2all-backend deepep_low_latency", 0, "cannot be timed on one GPU"),
        ("qwen3-235b-a22b-fp8 --gpu H100 -tp 8", 0, "runs on blocks of 64"),
        ("deepseek-v3-128k --backend vllm_triton", 1, "stay untuned and take the engine's default tactic."),
        ("deepseek-v3-128k --details", 1, "the top bucket's tactic (in vllm_triton, the engine's default)"),
        ("mixtral-8x7b --gpu B200 --num-gpu-blocks-override 60", 0, "The plan leaves out --num-gpu-blocks-override"),
        ("gpt-oss-120b --gpu H100 -tp 2 --engine-version 0.35", 0, "FITS. vLLM 0.35.0 should start on 2 x NVIDIA H100"),
        ("deepseek-v3 --gpu H200 -dp 8", 0, "Each of the 8 DP ranks has its own"),
        ("deepseek-v3 --gpu H200 --engine sglang --tp 8", 0, "(257 in all, with 1 fused shared)"),
        ("glm-5.2-fp8 --gpu H200 --engine sglang --tp 8", 0, "SGLang cuts the longest request to fit"),
        ("qwen3-30b-a3b --gpu B200 --served-model-name x --port 1", 0, "Ignored --served-model-name, --port"),
    ],
)
def test_what_the_screen_says(line, status, words):
    got_status, text = screen(line)
    assert words in text
    assert got_status == status


def test_a_model_that_no_backend_runs_still_has_its_shape():
    plan = ask("mixtral-8x7b --gpu H100 -tp 2 --precision int4")
    assert (plan["verdict"], plan["shard"]["intermediate_size"], plan["tokens"]["serving"]) == ("fits", 7168, 8192)
    assert all(backend["unsupported"] for backend in plan["backends"].values())


def test_a_backend_that_vllm_refuses_is_not_advised():
    changes = [remedy["change"] for remedy in ask("deepseek-v3 --gpu H200 -dp 6 -ep --memory-budget 8GiB")["remedies"]]
    assert changes and not any("MOE_AUTOTUNE_CACHE" in change or CUTLASS in change for change in changes)


def test_without_a_preset_the_live_gpu_gives_the_budget(monkeypatch):
    monkeypatch.setattr("moe_autotune.readers.gpus.find_live_gpu", lambda: (H100, 60 * GIB))
    budget = ask("qwen3-30b-a3b")["budget"]
    assert budget["source"] == "live_device" and 2 * GIB < budget["bytes"] < 6 * GIB


def test_the_keys_are_shown_and_a_name_stays_text(tmp_path):
    path = tmp_path / "\x1b[31m$x^{.json"
    path.write_text('{"num_local_experts": 8, "experts_per_token": 2, "hidden_size": 256, "intermediate_size": 128}')
    result = run_cli("plan", path, "--gpu", "H100", "--plot", tmp_path / "plan.svg")
    assert "?[31m$x^{: 8 experts" in result.stdout and "num_local_experts; experts_per_token" in result.stdout
    assert "<svg" in (tmp_path / "plan.svg").read_text()


@pytest.mark.parametrize("preset", ["glm-5.2-pcp4", "glm-5.2-tp2-pcp2", "deepseek-v3-128k"])
@pytest.mark.parametrize("columns", [80, 110])
def test_the_screen_keeps_to_the_terminal(monkeypatch, preset, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = run_cli("plan", preset).stdout.splitlines()
    # A change stays on one line, to be copied.
    assert max(len(line) for line in lines if "ALLOC_CONF" not in line) <= columns and len(lines) <= 48


def test_planning_loads_nothing_heavy():
    probe = (
        "import sys; from moe_autotune.cli.main import cli; cli(['plan', 'glm-5.2-pcp4'], standalone_mode=False); "
        "print(sorted({'torch', 'triton', 'numpy', 'matplotlib', 'rich', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout.endswith("\n[]\n")
