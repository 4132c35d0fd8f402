import json
import shlex

import pytest
from click.testing import CliRunner

import moe_autotune
from moe_autotune.cache.store import store_results
from moe_autotune.cli.main import cli
from moe_autotune.core.environment import Environment
from moe_autotune.core.units import GIB
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.releases import is_flag_fact
from moe_autotune.readers.job import read_job
from tests.readers.log.samples import crash, out_of_memory, sample, until
from tests.support import H100, made_up_cache, run_cli
from tests.test_docs import DOCS, blocks, shows

MODEL = "Qwen/Qwen3-30B-A3B-FP8"
STARTED = sample("vllm_started")
# The same server with the cache that we would expect, so that our arithmetic sees no fault in it.
ROOMY = until("KV cache size").replace("5.00 GiB", "44.00 GiB").replace("32,768", "480,000")


@pytest.fixture
def plan(tmp_path):
    def planned(text, flags="", gpu="H100"):
        (tmp_path / "server.log").write_text(text, encoding="utf-8")
        line = {"server_args": flags} if flags else {}
        return moe_autotune.plan(tmp_path / "server.log", gpu=gpu, **line).to_dict()

    return planned


def changes(record):
    return [remedy["change"] for remedy in record["remedies"]]


def test_a_good_start_is_planned_with_its_own_figures(plan):
    record = plan(STARTED, gpu=None)
    assert (record["verdict"], record["gpu"]["name"]) == ("fits", H100.name)
    assert (record["memory"]["weights_bytes"], record["memory"]["kv_cache_bytes"]) == (31 * GIB, 3 * GIB)
    assert (record["log"]["tuning"], record["log"]["measured"]) == ("defaults", ["weights", "overhead"])
    assert "sesame" not in json.dumps(record)


def test_other_flags_are_judged_with_the_measured_overhead(plan):
    assert moe_autotune.plan(MODEL, gpu="H100", max_model_len=40960).verdict == "fits"
    assert plan(STARTED, "--max-model-len 24K")["verdict"] == "fits"
    longer = plan(STARTED, "--max-model-len 40K")
    assert (longer["verdict"], longer["reasons"][0]["kind"]) == ("does_not_fit", "kv_cache")


@pytest.mark.parametrize(
    ("flags", "gpu", "measured"),
    [("-tp 2", "H100", []), ("", "H200", []), ("--engine-version 0.35.0", "H100", ["weights"])],
)
def test_a_measurement_lapses_with_what_it_was_taken_of(plan, flags, gpu, measured):
    record = plan(STARTED, flags, gpu)
    assert record["log"]["measured"] == measured and record["memory"]["kv_cache_bytes"] > 30 * GIB


def test_a_refusal_that_the_server_got_past_is_dropped(plan):
    assert moe_autotune.plan(MODEL, gpu="H100", max_model_len=65536).verdict == "does_not_fit"
    text = ROOMY.replace("16384", "65536") + "INFO:     Application startup complete.\n"
    assert plan(text)["verdict"] == plan(text, "--max-num-seqs 32")["verdict"] == "fits"


@pytest.mark.parametrize("name", ["vllm_kv_cache", "vllm_workspace", "vllm_refused", "sglang_kv_cache"])
def test_the_remedies_for_a_foreseen_failure_fit(plan, name):
    record = plan(sample(name))
    assert record["verdict"] == "does_not_fit" and record["reasons"][0]["kind"] == record["log"]["cause"]
    assert record["remedies"] and all(remedy["is_sure"] for remedy in record["remedies"])
    assert {plan(sample(name), change)["verdict"] for change in changes(record)} == {"fits"}


IN_EXPERTS = "vllm/model_executor/layers/fused_moe/layer.py"
FREE = "ValueError: Free memory on device cuda:0 (60.0/79.18 GiB) on startup is less than desired GPU memory"
BLOCKS = "ValueError: max_num_seqs (64) exceeds available Mamba cache blocks (50). Each decode sequence"


@pytest.mark.parametrize(
    ("text", "remedy", "is_sure"),
    [
        (ROOMY + crash(out_of_memory(), "capture_model"), "--gpu-memory-utilization 0.9", False),
        (until("from scratch") + crash(out_of_memory(), "load_model"), "-tp 2", False),
        (ROOMY + crash("RuntimeError: illegal", "flashinfer_autotune"), "--no-enable-flashinfer-autotune", False),
        (ROOMY + crash("RuntimeError: illegal", "capture_model"), "--enforce-eager", False),
        (ROOMY + crash("RuntimeError: illegal", "apply", path=IN_EXPERTS), "--moe-backend ", False),
        (until("non-default") + crash("OSError: [Errno 98] Address already in use"), "--port PORT", False),
        (until("non-default") + crash(FREE, "init_device"), "--gpu-memory-utilization 0.75", True),
        (ROOMY + crash(BLOCKS, "initialize_from_config"), "--max-num-seqs 48", True),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_failure_that_the_arithmetic_misses_has_remedies_too(plan, text, remedy, is_sure):
    record = plan(text)
    assert record["verdict"] == "does_not_fit"
    assert changes(record)[0].startswith(remedy) and record["remedies"][0]["is_sure"] == is_sure
    if remedy.startswith(("--gpu", "-tp", "--max")):
        assert plan(text, changes(record)[0])["verdict"] == ("fits" if is_sure else "at_risk")


# 768 does not divide by 5.
OTHERWISE_REFUSED = sample("vllm_refused").replace("'moe_backend': 'deep_gemm'", "'tensor_parallel_size': 5")
NO_LAYOUT = OTHERWISE_REFUSED.replace("moe_backend='deep_gemm' is not supported", "32 is not divisible by 5")


def test_a_refused_layout_that_cannot_be_has_a_verdict_and_remedies(plan, tmp_path):
    record = plan(NO_LAYOUT)
    assert (record["verdict"], record["log"]["cause"], record["log"]["is_changed"]) == (
        "does_not_fit",
        "refused",
        False,
    )
    assert "does not divide among 5 ranks" in record["reasons"][-1]["reason"]
    screen = run_cli("plan", tmp_path / "server.log", "--gpu", "H100", "--details")
    assert screen.exit_code == 1 and "-tp 4" in screen.stdout and "> ValueError" in screen.stdout
    mended = [plan(NO_LAYOUT, change) for change in changes(record)]
    assert [(each["verdict"], each["log"]["is_changed"]) for each in mended] == [("fits", True)] * 3
    assert record.keys() == mended[0].keys() and record["memory"] is None


def test_a_layout_that_cannot_be_is_bad_input_unless_the_log_was_refused_with_it(plan):
    got_past = STARTED.replace("'max_num_seqs'", "'tensor_parallel_size': 5, 'max_num_seqs'")
    for text, flags in ((sample("vllm_refused"), "-tp 5"), (got_past, ""), (OTHERWISE_REFUSED, "-tp 4")):
        with pytest.raises(moe_autotune.InputError, match="does not divide among 5 ranks"):
            plan(text, flags)


def test_mending_one_refusal_does_not_cure_another_that_the_log_shows(plan):
    error = "ValueError: Please pass the argument `trust_remote_code=True`"
    text = until("non-default").replace("16384", "65536") + crash(error)
    assert changes(plan(text))[0] == "--trust-remote-code"
    assert plan(text, "--max-model-len 16384")["verdict"] == "at_risk"


def test_mending_our_refusal_does_not_cure_a_logged_one_about_something_else(plan):
    text = sample("vllm_refused").replace("moe_backend='deep_gemm' is", "Model architectures ['X'] are")
    assert plan(sample("vllm_refused"), "--moe-backend triton")["verdict"] == "fits"
    assert plan(text, "--moe-backend triton")["verdict"] == "at_risk"


def test_a_remedy_for_a_layout_keeps_expert_parallelism(plan):
    text = (
        "[2026-12-01 10:00:00] server_args=ServerArgs(model_path='Qwen/Qwen3-30B-A3B', tp_size=6, ep_size=6)\n"
        "[2026-12-01 10:00:01 TP0] Scheduler hit an exception:\nValueError: 128 is not divisible by 6\n"
    )
    assert "--tp-size 4 --ep-size 4" in changes(plan(text))


@pytest.mark.parametrize(
    "error", ["ZeroDivisionError: integer modulo by zero", "ValueError: parallel topology is inconsistent"]
)
def test_a_log_whose_ep_does_not_divide_its_tp_gets_a_verdict(plan, error):
    text = (
        "[2026-12-01 10:00:00] server_args=ServerArgs(model_path='Qwen/Qwen3-30B-A3B', tp_size=2, ep_size=4)\n"
        f"[2026-12-01 10:00:01 TP0] Scheduler hit an exception:\n{error}\n"
    )
    assert plan(text)["verdict"] == "does_not_fit"


def test_a_change_that_frees_nothing_cures_nothing(plan):
    for text in (sample("vllm_workspace"), ROOMY + crash(out_of_memory(), "capture_model")):
        assert plan(text, "--kv-cache-dtype fp8")["verdict"] == "does_not_fit"


def test_only_a_path_in_the_hubs_cache_names_the_model(plan):
    cached = "/root/hub/models--Qwen--Qwen3-30B-A3B-FP8/snapshots/0a"
    assert plan(STARTED.replace(MODEL, cached))["model"]["name"] == MODEL
    with pytest.raises(moe_autotune.InputError, match="Add --model"):
        plan(STARTED.replace(MODEL, "/models/Qwen3-30B-A3B-FP8/"))


def test_only_what_the_log_lacks_is_asked_for_and_its_failure_is_still_told(plan):
    text = sample("vllm_kv_cache").replace("Qwen/Qwen3-30B-A3B", "/mnt/weights")
    with pytest.raises(moe_autotune.InputError, match=r"(?s)/mnt/weights.*Add --model.*2\.7 GiB was left"):
        plan(text)
    with pytest.raises(moe_autotune.InputError, match=r"(?s)Add --gpu.*2\.7 GiB was left"):
        plan(text, "--model qwen3-30b-a3b", gpu=None)
    assert plan(text, "--model qwen3-30b-a3b")["log"]["measured"] == ["weights", "overhead"]


def test_without_its_arguments_vllms_summary_gives_the_main_ones(plan):
    summary = (
        f"(EngineCore pid=2) INFO 12-01 10:00:05 [core.py:1] Initializing a V1 LLM engine (v0.30.0) with config: "
        f"model='{MODEL}', dtype=torch.bfloat16, max_seq_len=8192, tensor_parallel_size=2, enforce_eager=True\n"
        "(Worker_TP0_EP0 pid=3) INFO 12-01 10:00:10 [model_runner.py:1] Loading model from scratch...\n"
    )
    record = plan(summary)
    assert (record["shard"]["ep_size"], record["memory"]["max_model_len"]) == (2, 8192)
    assert record["log"]["outcome"] == "unfinished" and "missing or cut" in record["log"]["notes"][0]


def test_a_log_can_be_piped_in():
    result = CliRunner().invoke(cli, ["plan", "-", "--gpu", "H100"], input=sample("vllm_workspace").encode("utf-16"))
    screen = " ".join(result.output.split())
    assert result.exit_code == 1 and "vLLM stopped in the profile run" in screen
    assert "> torch.OutOfMemoryError" in screen and "Weights: 56.88 GiB (planned without the log: 56." in screen


def test_layouts_take_the_logs_word_for_its_own_layout(tmp_path):
    (log := tmp_path / "any-name.json").write_text(STARTED, encoding="utf-8")
    assert "32,800" in run_cli("layouts", log, "--num-gpus", 1).stdout


def test_verify_says_whether_the_server_loaded_our_table(tmp_path):
    (log := tmp_path / "server.log").write_text(STARTED, encoding="utf-8")
    (problem,) = read_job({"model": str(log)}, tmp_path).problems()
    cache = made_up_cache(problem, H100, "vllm_triton")
    store_results(
        tmp_path / "caches", problem, Environment(H100, {"vllm": "0.36.0", "triton": "3.8.0"}), cache.backends
    )
    assert run_cli("export", tmp_path / "caches", "--engine", "vllm", "-o", tmp_path / "out").exit_code == 0
    (table,) = (tmp_path / "out").glob("E=*.json")
    (other := tmp_path / table.name).write_text("{}")

    def failures(text):
        log.write_text(text, encoding="utf-8")
        answer = json.loads(run_cli(*shlex.split(f"verify {tmp_path}/out {log} --allow-untuned-sizes --json")).stdout)
        assert bool(answer["loaded"]) == ("Using configuration" in text and str(other) not in text)
        return [failure["kind"] for failure in answer["failures"]]

    def reading(path):
        return STARTED.replace("Using default MoE config.", f"Using configuration from {path} for MoE layer.\n")

    assert failures(reading(table)) == failures(reading(f"/tuned/{table.name}")) == []
    assert failures(STARTED) == failures(reading(other)) == ["unloaded"]
    assert failures(reading(table).replace("0.36.0", "0.33.0")) == ["stale"]
    assert failures(until("from scratch") + crash(out_of_memory(), "load_model")) == ["failed"]


def test_the_manuals_screen_is_the_real_one():
    (example,) = blocks(DOCS / "plan.md", "text")
    screen = CliRunner().invoke(cli, ["plan", "-", "--gpu", "H100"], input=sample("vllm_workspace")).output
    assert shows(example, screen), screen


def test_sglangs_release_follows_from_the_names_of_its_arguments(plan):
    releases = ENGINES["sglang"].releases
    flags = filter(is_flag_fact, releases.facts("flags", releases.named("0.5.14")))
    unset = "".join(f", {flag[2:].replace('-', '_')}=None" for flag in flags if flag != "--model-path")
    text = f"[2026-12-01 10:00:00] server_args=ServerArgs(model_path='{MODEL}'{unset})\n"
    assert plan(text)["release"] == {"version": "0.5.14", "source": "log", "is_known": True}
    assert plan(text, "--engine-version 0.5.15")["release"]["version"] == "0.5.15"
    assert plan(sample("sglang_started"))["release"]["source"] != "log"  # it has too few
