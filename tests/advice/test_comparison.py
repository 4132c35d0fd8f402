"""The whole comparison, on scripted workers. The planner, the exporters, the journal and `verify` are the real ones."""

import json
import random
import shlex
from bisect import bisect_left
from pathlib import Path

import pytest

import moe_autotune
from moe_autotune.advice.record import Status
from moe_autotune.core.buckets import bucket_ladder
from moe_autotune.core.variables import ENTRIES_VARIABLE
from moe_autotune.measure.trial import Failure
from moe_autotune.workers.worker import WorkerError
from tests.advice.machine import Machine
from tests.support import B200, H100, TINY_FLAGS, parse_page, run_cli

BF16 = "vllm serve qwen3-30b-a3b -tp 2"  # on an H100: CuTe-DSL by default, or Triton or CUTLASS
FP8 = "vllm serve deepseek-v3 -tp 16"  # Triton by default
KERNELS_ON_HOPPER = {"flashinfer_cutedsl", "triton", "flashinfer_cutlass"}


def rows(advice):
    return {row.label: row for row in advice.kernels}


def check_verify_accepts(advice, gpu="H100", *more):
    program, *words = shlex.split(advice.verify_command)
    result = run_cli(*words[:2], "--gpu", gpu, *more, *words[2:])
    assert (program, result.exit_code) == ("moe-autotune", 0), result.stdout + result.stderr


def test_a_tuned_kernel_is_timed_with_its_export_and_advised_with_those_settings(tmp_path):
    machine = Machine({"triton": 1.5, "triton+": 0.8, "flashinfer_cutlass": 1.3})
    advice = machine.tune(
        tmp_path, "DB_PWD=hunter2 " + BF16 + " --api-key hunter2 --served-model-name 'my model'"
    ).advice
    assert (advice.decision, advice.advised.label, advice.advised.backend) == ("change", "triton, tuned", "vllm_triton")
    words = shlex.split(advice.whole_command)
    assert set(words[:2]) == {"DB_PWD=hunter2", f"VLLM_TUNED_CONFIG_FOLDER={advice.export}"}
    assert words[2:] == [
        *shlex.split(BF16),
        *("--api-key", "hunter2", "--served-model-name", "my model", "--moe-backend", "triton"),
    ]
    assert list(Path(advice.export).glob("E=128,N=384,*.json"))
    assert {row.kernel for row in advice.kernels if row.timings} == KERNELS_ON_HOPPER
    phases = {timing.tokens: timing.phase for timing in advice.advised.timings}
    assert (tuple(phases), phases[256], phases[512]) == (bucket_ladder(8192), "decode", "prefill")
    first = advice.advised.timings[0]
    assert (first.layer_us, first.baseline_layer_us, first.step_us) == pytest.approx((80.8, 101, 48 * 80.8))
    assert advice.advised.gain == pytest.approx(1.25)
    assert all("hunter2" not in path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "hunter2" not in str(advice) + json.dumps(advice.to_dict())
    assert not machine.alive and "runs batches above" not in str(advice)
    check_verify_accepts(advice)


def test_a_kernel_without_tactics_is_advised_with_its_flag_alone(tmp_path):
    line = "vllm serve qwen3-30b-a3b"
    advice = Machine({"marlin": 0.7}).tune(tmp_path, line, precision="int4", tune_max_num_tokens=2).advice
    assert advice.kernels[0].kernel == "humming"
    assert advice.command == "vllm serve qwen3-30b-a3b --moe-backend marlin"
    check_verify_accepts(advice, "H100", "--precision", "int4")


def test_our_own_kernels_compete_with_the_settings_of_their_exporter(tmp_path):
    machine = Machine({"triton+": 0.9, "triton++": 0.6, "ours": 0.6})
    advice = machine.tune(tmp_path, BF16, tune_max_num_tokens=2).advice
    assert advice.advised.label == "moe-autotune's triton"
    assert advice.advised.environment.keys() == {"MOE_AUTOTUNE_KERNELS", "VLLM_TUNED_CONFIG_FOLDER"}
    check_verify_accepts(advice)
    advice = Machine().tune(tmp_path / "no win", BF16, tune_max_num_tokens=2).advice
    assert "in no bucket" in rows(advice)["moe-autotune's triton"].reason


def test_better_tactics_for_the_default_kernel_need_no_flag(tmp_path):
    machine = Machine({"flashinfer_trtllm+": 0.9}, device=B200)
    advice = machine.tune(tmp_path, BF16, tune_max_num_tokens=2).advice
    assert advice.command == f"{ENTRIES_VARIABLE}={advice.export} {BF16}"
    entries = json.loads(Path(advice.export, "flashinfer_entries", "flashinfer_trtllm.json").read_text())
    assert entries["('moe', 2)"] == ["Runner", [16, 1], ["policy"]]
    check_verify_accepts(advice, "B200")


def test_a_kernel_that_the_command_names_is_the_baseline(tmp_path):
    advice = (
        Machine({"flashinfer_cutedsl": 0.5})
        .tune(tmp_path, BF16 + " --moe_backend=triton", tune_max_num_tokens=2)
        .advice
    )
    assert (advice.kernels[0].kernel, advice.kernels[0].status) == ("triton", "baseline")
    assert (advice.command, advice.verify_command) == (f"{BF16} --moe-backend flashinfer_cutedsl", None)


@pytest.mark.parametrize("seed", range(3))
def test_noise_and_drift_are_no_gain(tmp_path, seed):
    noise = random.Random(seed)
    # The device ends up twice as fast as when the baseline was first timed.
    machine = Machine(drift=lambda samples: noise.uniform(0.9, 1.1) * (0.5 + 0.5 * 0.99**samples))
    advice = machine.tune(tmp_path, FP8, tune_max_num_tokens=16).advice
    assert (advice.decision, advice.advised, advice.command) == ("keep", None, FP8)
    assert advice.summary.startswith("Change nothing")
    assert rows(advice)["marlin"].is_retimed


def test_a_kernel_far_behind_is_not_timed_again(tmp_path):
    machine = Machine({"marlin": 2.0})
    row = rows(machine.tune(tmp_path, FP8, tune_max_num_tokens=16).advice)["marlin"]
    assert (row.status, row.is_retimed, row.gain) == (Status.SLOWER, False, pytest.approx(0.5))
    assert machine.started.count("marlin") == 1


def test_a_loser_that_runs_out_of_memory_early_does_not_shorten_the_winner(tmp_path):
    def cutlass(tokens):
        if tokens > 1024:
            raise WorkerError(Failure.OUT_OF_MEMORY, "out of memory")
        return 1.3

    advice = Machine({"triton": 1.5, "triton+": 0.8, "flashinfer_cutlass": cutlass}).tune(tmp_path, BF16).advice
    assert advice.advised.label == "triton, tuned"
    assert "runs batches above" not in str(advice) and "--allow-untuned-sizes" not in advice.verify_command
    check_verify_accepts(advice)


@pytest.mark.parametrize(
    ("kernel", "limit"),
    [
        ("flashinfer_cutlass", {"tune_max_num_tokens": 2}),
        ("triton", {"memory_budget": "2.2GiB", "options": {"effort": "none"}}),
    ],
)
def test_a_change_that_may_slow_the_batches_above_the_comparison_is_not_advised(tmp_path, kernel, limit):
    advice = Machine({kernel: 0.5}).tune(tmp_path, BF16, **limit).advice
    (row,) = (row for row in advice.kernels if row.backend and row.label.startswith(kernel))
    assert (advice.command, row.status) == (BF16, Status.BARRED)
    assert f"only up to {advice.sizes[-1].tokens} tokens" in row.reason


@pytest.mark.parametrize(
    ("line", "stock_verdict"),
    [
        (f"{BF16} --max-num-batched-tokens 2 --max-num-seqs 2", "fits"),
        (
            "vllm serve glm-5.2-nvfp4 -pcp 4 -ep --max-num-batched-tokens 32K --max-model-len 32K "
            "--moe-backend flashinfer_cutlass",
            "does_not_fit",
        ),
    ],
)
def test_the_cutlass_plugin_is_advised_if_every_batch_was_timed_or_only_it_starts(tmp_path, line, stock_verdict):
    advice = Machine({"flashinfer_cutlass+": 0.5}, device=B200).tune(tmp_path, line, tune_max_num_tokens=2).advice
    assert (advice.kernels[0].verdict, advice.advised.label) == (stock_verdict, "flashinfer_cutlass, tuned")


def test_the_sizes_that_matter_decide_a_mixed_case_from_the_journal(tmp_path):
    machine = Machine({"marlin": lambda tokens: 0.5 if tokens <= 256 else 1.2})
    advice = machine.tune(tmp_path, FP8, tune_max_num_tokens=512).advice
    assert (advice.decision, rows(advice)["marlin"].status) == ("keep", Status.MIXED)
    assert any("--sizes decode" in note for note in advice.notes)

    samples = machine.samples
    advice = machine.tune(tmp_path, FP8, sizes="decode", tune_max_num_tokens=512).advice
    assert (advice.advised.label, advice.advised.gain) == ("marlin", pytest.approx(2))
    assert any("At 512 tokens it is slower" in note for note in advice.notes)
    assert any("runs batches above 512 tokens" in note for note in advice.notes)
    assert machine.samples == samples


@pytest.mark.parametrize("fault", [{"broken": {"flashinfer_cutedsl": "no CuTe"}}, {"wrong": ("flashinfer_cutedsl",)}])
def test_without_the_default_no_gain_is_claimed(tmp_path, fault):
    advice = Machine({"triton": 0.1}, **fault).tune(tmp_path, BF16, tune_max_num_tokens=16).advice
    assert (advice.decision, advice.advised, advice.command) == ("unknown", None, BF16)
    assert advice.kernels[0].status is Status.NOT_TIMED
    assert advice.kernels[0].reason in ("no CuTe", "wrong result: relative error 1")
    assert rows(advice)["triton"].timings
    assert not any(row.gain or any(timing.gain for timing in row.timings) for row in advice.kernels)


def test_a_kernel_that_fails_is_a_row_with_its_reason(tmp_path):
    machine = Machine({"triton+": 0.1, "humming": 0.1}, broken={"humming": "no Humming"}, wrong=("triton+",))
    advice = machine.tune(tmp_path, FP8, tune_max_num_tokens=16).advice
    assert advice.decision == "keep"
    assert (rows(advice)["humming"].status, rows(advice)["humming"].reason) == (Status.NOT_TIMED, "no Humming")
    assert rows(advice)["triton, tuned"].reason.startswith("wrong result")
    assert rows(advice)["flashinfer_trtllm"].status is Status.REFUSED


def test_a_kernel_whose_tuning_fails_is_timed_as_shipped(tmp_path):
    machine = Machine({"triton": 0.5}, broken={"vllm_triton": "no compiler"})
    advice = machine.tune(tmp_path, BF16, tune_max_num_tokens=16).advice
    assert advice.command == f"{BF16} --moe-backend triton"
    check_verify_accepts(advice)


def test_a_deny_rule_is_not_held_to_the_kernels_that_are_timed_as_shipped(tmp_path):
    machine = Machine({"triton": 0.5}, broken={"vllm_triton": "no compiler"})
    advice = machine.tune(tmp_path, BF16, options={"deny": ["num_warps=8"]}, tune_max_num_tokens=2).advice
    assert advice.command == f"{BF16} --moe-backend triton"


def test_a_size_at_which_the_servers_tuner_gave_up_is_left_out(tmp_path):
    advice = Machine({"triton+": 0.5}, doubted=(16,)).tune(tmp_path, BF16, tune_max_num_tokens=32).advice
    assert [size.tokens for size in advice.sizes] == [1, 2, 4, 8, 32]
    assert advice.decision == "change"
    assert any("left out: 16" in note for note in advice.notes)
    advice = Machine({"triton+": 0.5}, doubted=(1, 2)).tune(tmp_path / "none", BF16, tune_max_num_tokens=2).advice
    assert advice.decision == "unknown"
    assert rows(advice)["triton"].reason == "there is no baseline to time it against"


@pytest.mark.parametrize(("machine", "budget"), [({"most_workers": 1}, None), ({}, "3.5GiB")])
def test_workers_that_cannot_share_the_gpu_take_turns(tmp_path, machine, budget):
    machine = Machine({"triton+": 0.5}, **machine)
    settings = {"memory_budget": budget} if budget else {}
    advice = machine.tune(tmp_path, BF16, tune_max_num_tokens=16, **settings).advice
    assert advice.advised.gain == pytest.approx(2)
    assert machine.started.count("flashinfer_cutedsl") > 4


def test_the_kv_cache_is_the_planners_and_a_worse_plan_is_never_advised(tmp_path):
    def plan(line):
        return moe_autotune.plan(line, gpu="H100").to_dict()

    speeds = {"triton+": 0.5, "flashinfer_cutlass+": 2}
    line = "vllm serve qwen3-30b-a3b --max-num-batched-tokens 64K --max-model-len 4096 --gpu-memory-utilization 0.95"
    advice = Machine(speeds).tune(tmp_path, line, tune_max_num_tokens=16).advice
    before, after = plan(line)["memory"], plan(advice.command)["memory"]
    change = after["kv_cache_tokens"] - before["kv_cache_tokens"]
    assert advice.advised.kv_cache_change_tokens == pytest.approx(change, abs=100)
    assert change < -1000

    # The least memory in which the default still fits.
    shares = [f"{line} --gpu-memory-utilization {share / 1000}" for share in range(700, 1000)]
    tight = shares[bisect_left(shares, True, key=lambda each: plan(each)["verdict"] == "fits")]
    assert plan(tight + " --moe-backend triton")["verdict"] != "fits"
    advice = Machine(speeds).tune(tmp_path, tight, tune_max_num_tokens=16).advice
    assert (advice.decision, rows(advice)["triton, tuned"].status) == ("keep", Status.BARRED)


def test_a_flag_that_would_change_how_tokens_travel_is_not_advised(tmp_path):
    line = "vllm serve qwen3-30b-a3b -dp 2 -ep"
    advice = Machine({"triton+": 0.5}, device=B200).tune(tmp_path, line, tune_max_num_tokens=16).advice
    assert advice.decision == "keep"
    assert "--all2all-backend" in rows(advice)["triton, tuned"].reason
    line += " --all2all-backend allgather_reducescatter"
    assert Machine({"triton+": 0.5}, device=B200).tune(tmp_path, line, tune_max_num_tokens=16).advice.advised


def test_a_kernel_that_is_known_to_cost_the_model_accuracy_is_not_advised(tmp_path):
    machine = Machine({"deep_gemm": 0.5}, device=B200)
    advice = machine.tune(tmp_path, "vllm serve qwen3.5-35b-a3b", precision="fp8_block", tune_max_num_tokens=1).advice
    assert (advice.decision, rows(advice)["deep_gemm"].status) == ("keep", Status.BARRED)


def test_a_flag_that_the_draft_model_inherits_comes_with_a_warning(tmp_path):
    line = FP8 + """ --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""
    advice = Machine({"deep_gemm": 0.5}).tune(tmp_path, line, tune_max_num_tokens=1).advice
    assert advice.command.endswith("--moe-backend deep_gemm")
    assert any("--speculative-config" in note for note in advice.notes)


def test_the_int4_kernel_that_vllm_keeps_behind_a_variable_is_pointed_out(tmp_path):
    def advice_for(line):
        machine = Machine({"flashinfer_trtllm": 0.5}, device=B200)
        return machine.tune(tmp_path, line, precision="int4", tune_max_num_tokens=1).advice

    advice = advice_for("vllm serve qwen3-30b-a3b")
    assert advice.decision == "keep"
    assert any("VLLM_USE_FLASHINFER_MOE_INT4=1" in note and "--moe-backend marlin" in note for note in advice.notes)
    advice = advice_for("VLLM_USE_FLASHINFER_MOE_INT4=1 vllm serve qwen3-30b-a3b --moe-backend marlin")
    assert advice.command.startswith("VLLM_USE_FLASHINFER_MOE_INT4=1 ")
    assert advice.command.endswith("--moe-backend flashinfer_trtllm")


def test_sglang_is_compared_on_one_layer_whatever_the_runner_would_fuse(tmp_path):
    line = "sglang serve --model-path deepseek-v3 --tp-size 8"
    advice = Machine({"deep_gemm": 0.5}, device=B200).tune(tmp_path, line, tune_max_num_tokens=16).advice
    assert advice.kernels[0].kernel == "flashinfer_trtllm"
    assert advice.command == f"{line} --moe-runner-backend deep_gemm --disable-shared-experts-fusion"
    check_verify_accepts(advice, "B200")

    machine = Machine({"triton+": 0.5, "triton++": 0.6, "ours": 0.6}, device=B200)
    result = machine.tune(tmp_path / "triton", line, tune_max_num_tokens=16)
    assert "another stream" in rows(result.advice)["triton, tuned"].reason
    assert result.advice.command.endswith("--moe-runner-backend triton --disable-shared-experts-fusion")
    assert {cache.problem.num_experts for cache in result} == {256}  # a table for 257 would go unread
    check_verify_accepts(result.advice, "B200")

    line += " --moe-runner-backend triton"
    advice = Machine({"flashinfer_trtllm": 0.5}, device=B200).tune(tmp_path, line, tune_max_num_tokens=16).advice
    assert advice.decision == "keep"
    assert "--disable-shared-experts-fusion" in rows(advice)["flashinfer_trtllm"].reason


def test_the_command_the_json_the_page_and_python_give_one_advice(tmp_path, on_machine):
    on_machine(Machine({"triton+": 0.5}))
    line = BF16.split()
    tmp_path /= "<script>"
    arguments = "tune", "-o", tmp_path, "--tune-max-num-tokens", 512, *line
    record = json.loads(run_cli(*arguments, "--json").stdout)
    command = record["advice"]["command"]
    assert {"cache", "caches", "device", "backend", "limited_by", "trials_run", "buckets"} <= record.keys()
    assert record["backend"] in ("triton", "flashinfer_cutlass")  # what `TunedMoE` would run, as before

    printed = run_cli(*arguments).stdout
    assert printed.endswith(f"Serve with:\n  {command}\n")
    assert all(word in printed for word in ("decode", "prefill", "Per step (48 MoE layers)", "2.00x", "KV cache"))
    result = moe_autotune.tune(shlex.join(line), output=tmp_path, tune_max_num_tokens=512)
    assert result.advice.to_dict() == record["advice"]
    assert str(result.advice) in printed
    assert isinstance(result[0], moe_autotune.TacticCache)

    shown = run_cli("show", tmp_path, "--html", tmp_path / "report.html", "--json")
    assert json.loads(shown.stdout)["advice"] == [record["advice"]]
    pages = list(tmp_path.glob("*.html"))
    assert len(pages) == 2
    for page in pages:
        tags, text = parse_page(page)
        assert command in text
        assert "script" not in tags

    next(tmp_path.glob("*.advice.json")).write_text("{")
    shown = run_cli("show", tmp_path)
    assert (shown.exit_code, "Cannot use" in shown.stderr) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([*BF16.split(), "--backend", "vllm_triton"], "--backend"),
        ([*BF16.split(), "--moe-backend", "deep_gemm"], "would not start"),
        ([*BF16.split(), "-dp", "2", "-ep", "--all2all-backend", "deepep_low_latency"], "batched"),
    ],
)
def test_a_run_that_cannot_advise_says_why_and_only_tunes(tmp_path, on_machine, arguments, reason):
    machine = Machine()
    on_machine(machine)
    result = run_cli("tune", "-o", tmp_path, "--tune-max-num-tokens", 2, "--json", *arguments)
    record = json.loads(result.stdout)
    assert (record["advice"], reason in record["no_advice"], reason in result.stderr) == (None, True, True)
    assert not list(tmp_path.glob("*.advice.json"))
    assert "flashinfer_cutedsl" not in machine.started


def test_without_an_engine_it_says_so(tmp_path, monkeypatch):
    versions = {name: version for name, version in Machine().cluster.environment.versions.items() if name != "vllm"}
    monkeypatch.setattr("tests.advice.machine.installed_versions", lambda: versions)
    result = Machine().tune(tmp_path, BF16, tune_max_num_tokens=2)
    assert (result.advice, "vLLM is not installed" in result.no_advice) == (None, True)
    assert "triton" in result[0].backends


def test_a_size_beyond_the_cap_is_refused_before_anything_runs(tmp_path, on_machine):
    machine = Machine(device=H100)
    on_machine(machine)
    result = run_cli("tune", "-o", tmp_path, *TINY_FLAGS, "--tune-max-num-tokens", 64, "--sizes", "8,4k")
    assert (result.exit_code, "--tune-max-num-tokens" in result.stderr, machine.started) == (2, True, [])
