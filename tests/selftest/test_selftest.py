import functools
import json
import time

import pytest

from moe_autotune.backends import make_space
from moe_autotune.backends.cpu.space import CpuSpace
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import MoeAutotuneError, UnavailableError
from moe_autotune.core.versions import installed_versions
from moe_autotune.selftest import checks
from moe_autotune.selftest.run import run_steps
from moe_autotune.selftest.stages import _CPU_CASES, plan_stages
from moe_autotune.selftest.step import Finding, Step
from tests.support import CPU, H100, TINY, run_cli
from tests.workers.troublemaker import Troublemaker

FINE = functools.partial(Finding, "fine")


def test_one_fault_hides_nothing_and_what_is_unavailable_is_skipped():
    maker = Troublemaker()
    steps = [
        Step("crash", maker.segfault),
        Step("hang", maker.hang, limit_s=1),
        Step("absent", functools.partial(maker.throw, UnavailableError("no nvcc"))),
        Step("known", FINE, skipped="needs sm_100"),
        Step("good", FINE),
    ]
    results = {result.name: result for result in run_steps(steps, time.monotonic() + 300, processes=2)}
    statuses = [results[step.name].status for step in steps]
    assert statuses == ["failed", "failed", "skipped", "skipped", "passed"]
    assert results["absent"].detail == "no nvcc"


def test_steps_beyond_the_time_limit_are_skipped_and_never_passed(monkeypatch):
    monkeypatch.setattr("moe_autotune.selftest.run._LEAST_USEFUL_S", 0.5)
    steps = [Step("build", Troublemaker().hang, builds_library=True), Step("late", FINE)]
    build, late = run_steps(steps, time.monotonic() + 1.5)
    assert (build.status, late.status) == ("skipped", "skipped")
    assert "first build" in build.detail


def test_without_a_gpu_it_runs_what_can_run(tmp_path, monkeypatch):
    small_cases = [case._replace(problem=TINY) for case in _CPU_CASES]
    monkeypatch.setattr("moe_autotune.selftest.stages._CPU_CASES", small_cases)
    only = [word for text in ("kernels", "cpu", "layer", "graph") for word in ("--only", text)]
    result = run_cli("selftest", "--device", "cpu", *only, "-o", tmp_path, "--json")
    report = json.loads((tmp_path / "selftest.json").read_text())
    assert (result.exit_code, json.loads(result.stdout), report["finished"]) == (0, report, True)
    assert {step["name"].partition(",")[0]: step["status"] for step in report["steps"]} == {
        "kernels: cpu": "passed",
        "kernels: triton": "skipped",
        "memory: cpu": "passed",
        "tune: cpu": "passed",
        "layer: Granite 3.0 1B": "passed",
        "graph replay: Granite 3.0 1B": "skipped",
        "latency: cpu": "passed",
    }


def test_a_run_that_passes_nothing_is_no_success(tmp_path):
    assert run_cli("selftest", "--device", "cpu", "--only", "graph", "-o", tmp_path).exit_code == 1
    assert run_cli("selftest", "--device", "cpu", "--only", "typo", "-o", tmp_path).exit_code == 2


def test_a_gpu_with_the_core_packages_gets_every_kind_of_step(tmp_path):
    core = {
        name: version for name, version in installed_versions().items() if name not in ("vllm", "sglang", "flashinfer")
    }
    steps = [step for stage in plan_stages(Environment(H100, core), "cuda:0", tmp_path) for step in stage.steps]
    runnable = [step.name for step in steps if not step.skipped]
    assert {name.partition(":")[0] for name in runnable} == {
        "kernels",
        "memory",
        "tune",
        "layer",
        "graph replay",
        "latency",
    }
    assert sum(name.startswith("kernels: triton") for name in runnable) > 20
    assert not any("vllm" in name or "flashinfer" in name for name in runnable)


def test_each_kernel_of_an_installed_engine_is_a_step_and_flashinfers_come_last(tmp_path):
    versions = {**installed_versions(), "vllm": "1", "sglang": "1"}
    stages = plan_stages(Environment(H100, versions), "cuda:0", tmp_path)
    names = [step.name for stage in stages for step in stage.steps if step.name.startswith("engine")]
    wanted = (
        "vllm, marlin, int4",
        "vllm, deep_gemm, fp8_block",
        "sglang, triton, bf16",
        "vllm, flashinfer_cutlass, bf16",
    )
    assert {f"engine: {name}" for name in wanted} <= set(names)
    assert names == sorted(names, key=lambda name: "flashinfer" in name)


def test_the_memory_check_fails_on_an_estimate_that_is_too_low(monkeypatch):
    monkeypatch.setattr(CpuSpace, "workspace_bytes", lambda self, tokens: 1000)
    with pytest.raises(MoeAutotuneError, match="more memory than estimated"):
        checks.backend_memory(make_space("cpu", checks.SMALL, CPU), "cpu")


@pytest.mark.gpu
@pytest.mark.real_gpu(reason="a real model's shapes are too slow to compute on the host")
def test_the_self_test_passes_on_this_gpu(tmp_path):
    result = run_cli("selftest", "--only", "memory: triton", "--only", "Qwen3", "--time-limit", "4m", "-o", tmp_path)
    assert result.exit_code == 0, result.stdout


@pytest.mark.gpu
@pytest.mark.real_gpu(reason="a worker for each precision is slow, and the rehearsal has its own cases")
@pytest.mark.skipif("vllm" not in installed_versions(), reason="needs vLLM")
def test_vllms_own_layers_give_right_results_on_this_gpu(tmp_path):
    result = run_cli("selftest", "--only=engine: vllm, triton", "--only=engine: vllm, marlin", "-o", tmp_path)
    assert result.exit_code == 0, result.stdout


def test_the_gpus_free_memory_is_read_while_no_other_step_runs(tmp_path):
    stages = plan_stages(Environment(H100, installed_versions()), "cuda:0", tmp_path)
    assert [stage.parallel for stage in stages for step in stage.steps if "CUDA itself" in step.name] == [False] * 2
