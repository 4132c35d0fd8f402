"""Advice must leave no server slower, shorter of cache or less repeatable, and must claim no more than was tried."""

import json
import time

import pytest

import moe_autotune
from moe_autotune.advice.record import Status
from tests.advice.machine import Machine
from tests.support import run_cli

BF16 = "vllm serve qwen3-30b-a3b -tp 2"  # CuTe-DSL by default
FP8 = "vllm serve deepseek-v3 -tp 16"  # Triton by default


def row(advice, label):
    return next(each for each in advice.kernels if each.label == label)


@pytest.mark.parametrize(
    ("slower", "factor", "where"),
    [
        ({8}, 1.06, "6% longer than the baseline at 8 tokens"),
        ({64}, 1.03, "at 64 tokens"),
        ({32, 64, 128, 256}, 1.015, "from 32 to 256 tokens"),
    ],
)
def test_a_clear_loss_or_a_small_one_where_a_busy_server_runs_vetoes_any_gain(tmp_path, slower, factor, where):
    machine = Machine({"marlin": lambda tokens: factor if tokens in slower else 0.6})
    advice = machine.tune(tmp_path, FP8, tune_max_num_tokens=512).advice
    assert (advice.decision, row(advice, "marlin").status) == ("keep", Status.MIXED)
    assert where in str(advice)
    assert advice.summary.startswith("Change nothing. Apart from")


def test_a_small_loss_in_one_bucket_is_shown_and_is_no_veto(tmp_path):
    machine = Machine({"marlin": lambda tokens: 1.03 if tokens == 4 else 0.6})
    advice = machine.tune(tmp_path, FP8, tune_max_num_tokens=16).advice
    assert (advice.advised.label, "0.97x at 4" in str(advice)) == ("marlin", True)


@pytest.mark.parametrize(
    "factor", [lambda turn: 1.5 if turn % 4 == 0 else 0.9, lambda turn: 0.5 if turn < 36 else 1], ids=["mean", "fresh"]
)
def test_the_duel_goes_by_the_mean_over_routings_that_chose_nothing(tmp_path, factor):
    machine = Machine(by_routing=lambda name, turn: factor(turn) if name == "marlin" else 1)
    advice = machine.tune(tmp_path, FP8, tune_max_num_tokens=2).advice
    assert (advice.decision, row(advice, "marlin").is_retimed) == ("keep", True)


@pytest.mark.parametrize(
    ("flags", "cap", "advised"), [("", 512, "marlin"), ("", 768, None), (" --enforce-eager", 2, None)]
)
def test_the_hosts_time_counts_where_the_server_has_no_graph(tmp_path, flags, cap, advised):
    machine = Machine({"marlin": 0.8}, hosts={"marlin": 1000})
    advice = machine.tune(tmp_path, FP8 + flags, tune_max_num_tokens=cap).advice
    assert (advice.advised and advice.advised.label) == advised


def test_without_graphs_a_kernel_that_spares_the_host_wins_though_its_graph_is_slower(tmp_path):
    machine = Machine(
        {"marlin": 1.5}, hosts=dict.fromkeys(("triton", "deep_gemm", "humming", "flashinfer_cutlass"), 600)
    )
    advice = machine.tune(tmp_path, FP8 + " --enforce-eager", tune_max_num_tokens=1).advice
    assert (advice.advised.label, advice.advised.gain) == ("marlin", pytest.approx(600 / 151.5))


def test_a_small_gain_does_not_buy_a_large_part_of_the_kv_cache(tmp_path):
    line = "vllm serve qwen3-30b-a3b --max-num-batched-tokens 64K --max-model-len 4096 --no-enable-extensible-kv-cache"
    advice = Machine({"triton+": 0.97}).tune(tmp_path, line, tune_max_num_tokens=2).advice
    triton = row(advice, "triton, tuned")
    assert (advice.decision, triton.status, triton.verdict) == ("keep", Status.MIXED, "fits")
    plans = (moe_autotune.plan(each, gpu="H100").to_dict() for each in (line, line + " --moe-backend triton"))
    before, after = (plan["memory"]["kv_cache_tokens"] for plan in plans)
    assert triton.kv_cache_loss == pytest.approx(1 - after / before, rel=0.01)
    assert f"{triton.kv_cache_loss:.1%} of the KV cache" in triton.reason


@pytest.mark.parametrize(
    ("varying", "options", "status"),
    [
        (("deep_gemm",), {}, Status.BARRED),
        (("deep_gemm",), {"allow_varying": True}, Status.FASTER),
        (("deep_gemm", "triton"), {}, Status.FASTER),
    ],
)
def test_a_kernel_that_is_less_repeatable_than_the_baseline_needs_asking_for(tmp_path, varying, options, status):
    machine = Machine({"deep_gemm": 0.5}, varying=varying)
    advice = machine.tune(tmp_path, FP8, options=options, tune_max_num_tokens=2).advice
    assert row(advice, "deep_gemm").status is status
    assert ("--allow-varying" in str(advice)) == (advice.advised is None)


@pytest.mark.parametrize("is_allowed", [False, True])
def test_cutlass_adds_with_atomics_only_where_the_server_does_or_the_user_allows_it(tmp_path, is_allowed):
    line = BF16 + " --moe-backend triton"
    machine = Machine({"flashinfer_cutlass": 0.5})
    result = machine.tune(tmp_path, line, options={"allow_varying": is_allowed}, tune_max_num_tokens=1)
    (tactic,) = result[0].tactics("flashinfer_cutlass")
    assert tactic.params.get("fused_finalize", True) == is_allowed
    machine = Machine({"flashinfer_cutlass": 0.5}, finds_nothing=True)
    advice = machine.tune(
        tmp_path / "shipped", line, options={"allow_varying": is_allowed}, tune_max_num_tokens=1
    ).advice
    assert row(advice, "flashinfer_cutlass").status is (Status.FASTER if is_allowed else Status.BARRED)


def test_a_folder_that_holds_only_defaults_is_not_advised(tmp_path):
    advice = Machine({"triton": 0.5}, finds_nothing=True).tune(tmp_path, BF16, tune_max_num_tokens=2).advice
    assert (advice.command, advice.advised.label) == (f"{BF16} --moe-backend triton", "triton")
    assert advice.export not in str(advice)
    advice = Machine(finds_nothing=True).tune(tmp_path / "same", BF16, tune_max_num_tokens=2).advice
    assert (advice.decision, advice.export in str(advice)) == ("keep", False)
    assert advice.summary.startswith("Change nothing. No kernel beats")


def test_a_search_that_was_cut_short_is_said_and_nothing_is_ruled_out(tmp_path):
    advice = Machine().tune(tmp_path, BF16, options={"time_budget": "100s"}, tune_max_num_tokens=2).advice
    assert (advice.decision, "No kernel beats" in advice.summary) == ("unknown", False)
    assert "vllm_triton's search is unfinished in 2 of 2 buckets" in advice.notes[0]
    assert row(advice, "triton").is_retimed, "the searches gave way to the duels"


def test_a_skipped_tuner_is_said_and_nothing_is_ruled_out(tmp_path):
    advice = Machine(broken={"vllm_triton": "no compiler"}).tune(tmp_path, BF16, tune_max_num_tokens=2).advice
    assert (advice.decision, "skipped" in advice.summary, "beats" in advice.summary) == ("keep", True, False)
    assert "vllm_triton" in advice.notes[0] and "no compiler" in advice.notes[0]


@pytest.mark.parametrize("budget_s", [1, 20, 120, 400])
def test_the_time_budget_holds_in_a_comparison_and_a_short_one_is_warned_of_first(tmp_path, monkeypatch, budget_s):
    machine = Machine({"triton": 0.5})
    monkeypatch.setattr(time, "monotonic", lambda: machine.samples / 4)  # a screening takes a second
    advice = machine.tune(tmp_path, BF16, options={"time_budget": f"{budget_s}s"}, tune_max_num_tokens=8).advice
    assert time.monotonic() <= budget_s + 16  # the longest trial is one bucket's finals
    warnings = [index for index, note in enumerate(machine.notes) if "too short for a comparison" in note]
    assert bool(warnings) == (budget_s < 400)
    assert all("will be compared with" in machine.notes[index - 1] for index in warnings), "it follows the line-up"
    assert advice.decision == ("change" if budget_s >= 400 else "unknown")
    assert "cut short" in str(advice) or budget_s >= 400
    assert not machine.alive


def test_advice_that_decided_nothing_does_not_destroy_the_last_that_did(tmp_path):
    Machine({"triton+": 0.5}).tune(tmp_path, BF16, tune_max_num_tokens=2)
    Machine().tune(tmp_path, BF16, options={"time_budget": "0.001s", "seed": 1}, tune_max_num_tokens=2)
    decisions = [json.loads(path.read_text())["decision"] for path in sorted(tmp_path.glob("*.advice.json*"))]
    assert decisions == ["unknown", "change"]


def test_a_dry_run_says_when_there_will_be_no_advice_or_too_little_time(tmp_path):
    def dry_run(*words):
        return run_cli("tune", "--dry-run", "--json", "--gpu", "H100", "-o", tmp_path, *BF16.split(), *words)

    result = dry_run("-dp", "2", "-ep", "--all2all-backend", "deepep_low_latency")
    assert "There will be no advice" in result.stderr
    assert "batched" in json.loads(result.stdout)["no_advice"]
    result = dry_run("--time-budget", "1m")
    assert ("too short" in result.stderr, json.loads(result.stdout)["no_advice"]) == (True, None)


@pytest.mark.parametrize(("gain", "decision"), [(1.015, "keep"), (1.03, "change")])
def test_a_steady_gain_under_two_percent_changes_no_server(tmp_path, gain, decision):
    machine = Machine({"marlin": 1 / gain}, finds_nothing=True)
    assert machine.tune(tmp_path, FP8, tune_max_num_tokens=2).advice.decision == decision
