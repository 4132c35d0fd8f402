"""The advice follows what the installed engine says, and is only for the release that is installed."""

import shlex

import pytest

import moe_autotune
from moe_autotune.advice.record import Status
from moe_autotune.engines.layer.questions import Answer
from tests.advice.machine import Machine
from tests.advice.test_comparison import BF16, check_verify_accepts, rows
from tests.support import B200, run_cli

FEW = {"tune_max_num_tokens": 2}
NO_CUTE = {"auto": Answer(kernel="triton"), "flashinfer_cutedsl": Answer(refusal="no CuTe DSL")}


def test_the_baseline_is_what_the_engine_builds_and_the_expected_kernel_keeps_its_row(tmp_path):
    machine = Machine({"triton+": 0.5}, answers=NO_CUTE)
    advice = machine.tune(tmp_path, BF16, **FEW).advice
    assert (advice.kernels[0].kernel, advice.kernels[0].status) == ("triton", Status.BASELINE)
    assert (advice.advised.label, advice.advised.gain) == ("triton, tuned", pytest.approx(2))
    skipped = rows(advice)["flashinfer_cutedsl"]
    assert (skipped.status, skipped.reason) == (Status.NOT_TIMED, "no CuTe DSL")
    assert "flashinfer_cutedsl" not in machine.started
    assert "runs triton, where `plan` expects flashinfer_cutedsl" in str(advice)
    check_verify_accepts(advice)


def test_the_baselines_kv_cache_is_that_of_the_built_kernel(tmp_path):
    line = "vllm serve qwen3-30b-a3b --max-num-batched-tokens 64K --max-model-len 4096 --no-enable-extensible-kv-cache"
    expected, built = (
        moe_autotune.plan(line + flag, gpu="H100").to_dict()["memory"]["kv_cache_tokens"]
        for flag in ("", " --moe-backend triton")
    )
    advice = Machine({"triton+": 0.9}, answers=NO_CUTE).tune(tmp_path, line, **FEW).advice
    assert advice.kernels[0].kv_cache_tokens == pytest.approx(built, abs=100)
    assert abs(expected - built) > 1000  # or the line above would show nothing
    assert advice.advised.kv_cache_change_tokens == 0


def test_a_varying_kernel_may_replace_only_a_built_baseline_that_varies(tmp_path):
    def status(folder, answers):
        machine = Machine({"flashinfer_cutedsl": 0.5}, device=B200, answers=answers)
        advice = machine.tune(tmp_path / folder, "vllm serve qwen3-30b-a3b", precision="nvfp4", **FEW).advice
        return rows(advice)["flashinfer_cutedsl"].status

    assert status("expected", {}) is Status.BARRED
    assert status("built", {"auto": Answer(kernel="flashinfer_cutlass")}) is Status.FASTER


def test_better_tactics_for_an_unexpected_default_pass_verify(tmp_path):
    machine = Machine({"flashinfer_cutedsl+": 0.5}, device=B200, answers={"auto": Answer(kernel="flashinfer_cutedsl")})
    advice = machine.tune(tmp_path, "vllm serve qwen3-30b-a3b", precision="nvfp4", **FEW).advice
    assert (advice.advised.kernel, advice.advised.flags) == ("flashinfer_cutedsl", ())
    check_verify_accepts(advice, "B200", "--precision", "nvfp4")


def test_a_kernel_that_only_the_engine_accepts_is_timed_too(tmp_path):
    machine = Machine({"deep_gemm": 2}, answers={"deep_gemm": Answer(kernel_class="NewDeepGemmExperts")})
    assert rows(Machine().tune(tmp_path / "rules", BF16, **FEW).advice)["deep_gemm"].status is Status.REFUSED
    assert rows(machine.tune(tmp_path, BF16, **FEW).advice)["deep_gemm"].status is Status.SLOWER


def test_a_renamed_class_goes_by_the_flag_that_gives_it_and_a_new_one_gets_no_advice(tmp_path):
    renamed = Answer(kernel_class="RenamedExperts")
    machine = Machine(answers={"auto": renamed, "flashinfer_cutlass": renamed, "marlin": renamed})
    advice = machine.tune(tmp_path, BF16, **FEW).advice
    assert (advice.kernels[0].kernel, rows(advice)["marlin"].status) == ("flashinfer_cutlass", Status.REFUSED)
    result = Machine(answers={"auto": renamed}).tune(tmp_path, BF16, **FEW)
    assert (result.advice, "would run RenamedExperts" in result.no_advice) == (None, True)


def test_an_engine_that_builds_no_layer_leaves_no_baseline(tmp_path):
    advice = Machine({"triton": 0.1}, answers={"auto": Answer(refusal="none")}).tune(tmp_path, BF16, **FEW).advice
    assert (advice.decision, advice.kernels[0].reason) == ("unknown", "none")


def test_an_engine_that_cannot_be_asked_is_said_to_be(tmp_path):
    line = "sglang serve --model-path qwen3-30b-a3b"
    advice = Machine(answers={"auto": Answer(doubt="no config")}).tune(tmp_path, line, **FEW).advice
    assert "could not be asked for its kernel (no config)" in advice.notes[0]


def test_an_unexpected_runner_that_holds_other_experts_gets_no_advice(tmp_path):
    machine = Machine(device=B200, answers={"auto": Answer(kernel="triton")})
    result = machine.tune(tmp_path, "sglang serve --model-path deepseek-v3 --tp-size 8", **FEW)
    assert (result.advice, result.no_advice.endswith("Add --moe-runner-backend triton.")) == (None, True)


@pytest.mark.parametrize(
    ("installed", "words", "complaint"),
    [
        ("0.29.0", BF16, "need vLLM 0.30.0 or newer, and this is 0.29.0."),
        ("0.36.0", f"{BF16} --engine-version 0.25.0", "need vLLM 0.30.0 or newer, and this is 0.25.0."),
        ("0.36.0", f"{BF16} --engine-version 0.30.0", "Run tune where 0.30.0 is installed"),
        ("0.36.0", f"{BF16} --engine-version 0.30.0 --backend vllm_triton", "leave out --engine-version"),
        ("0.36.0", "docker run vllm/vllm-openai:v0.34.0 qwen3-30b-a3b", "add --engine-version 0.36.0"),
    ],
)
def test_a_release_that_is_too_old_or_not_installed_is_refused(tmp_path, on_machine, installed, words, complaint):
    machine = Machine(versions={"vllm": installed})
    on_machine(machine)
    result = run_cli("tune", "-o", tmp_path, *shlex.split(words))
    assert (result.exit_code, complaint in " ".join(result.stderr.split())) == (2, True), result.stderr
    assert not machine.started and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("installed", "settings"),
    [("0.34.0+cu130", {"engine_version": "0.34"}), ("0.99.0", {}), ("0.1.dev7+g1a2b", {})],
)
def test_the_named_release_a_newer_one_and_a_build_without_a_tag_are_tuned(tmp_path, installed, settings):
    assert Machine(versions={"vllm": installed}).tune(tmp_path, BF16, **FEW, **settings).advice.kernels[0].timings


def test_the_rules_are_those_of_the_workers_release(tmp_path):
    machine = Machine(versions={"vllm": "0.34.0"})
    machine.tune(tmp_path, BF16, **FEW)
    assert any(note.startswith("vLLM 0.34.0 runs") for note in machine.notes)


def test_our_own_kernels_are_tuned_beside_an_engine_that_is_too_old(tmp_path):
    (cache,) = Machine(versions={"vllm": "0.20.0"}).tune(tmp_path, BF16, backend="triton", **FEW)
    assert list(cache.backends) == ["triton"]
