"""`plan`, `sweep` and `selftest` on the live GPUs."""

import json

import pytest
import torch

from moe_autotune.core.units import GIB
from moe_autotune.selftest import stages
from tests.rehearsal.scenario import NAME, SIZES, small_problem
from tests.support import parse_page, run_cli

pytestmark = [pytest.mark.rehearsal, pytest.mark.usefixtures("stand_in_log")]

SWEEP = {
    "models": [{"name": "small", **SIZES}],
    "precisions": ["bf16"],
    "backends": ["triton", "flashinfer_cutlass"],
    "tokens": [1, 40],
    "tune_max_num_tokens": 1,
    "effort": "quick",
}


def test_plan_reads_the_live_gpu_and_what_is_free_on_it():
    def plan():
        return json.loads(run_cli("plan", "qwen3-30b-a3b", "--json").stdout)

    total_bytes = torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    idle = plan()
    assert idle["gpu"] == {"name": NAME, "arch": 90, "sm_count": 132, "memory_bytes": total_bytes}
    held = torch.empty(70 * GIB, dtype=torch.uint8, device="cuda")
    busy = plan()
    del held
    torch.cuda.empty_cache()
    assert busy["gpu"] == idle["gpu"]
    assert busy["budget"]["bytes"] < min(idle["budget"]["bytes"], total_bytes - 70 * GIB)


def test_a_sweep_times_every_case_and_names_the_stand_in(tmp_path):
    (tmp_path / "sweep.yaml").write_text(json.dumps(SWEEP))
    result = run_cli("sweep", tmp_path / "sweep.yaml", "-o", tmp_path)
    assert result.exit_code == 0, result.stderr
    record = json.loads((tmp_path / "results.json").read_text())
    cases = [(row["backend"], row["tokens"], row["status"]) for row in record["rows"]]
    assert cases == [(backend, tokens, "ok") for backend in SWEEP["backends"] for tokens in SWEEP["tokens"]]
    assert all(row["latency_us"] > 0 and row["roofline_us"] > 0 for row in record["rows"])

    assert record["environment"]["device"]["name"] == NAME
    assert NAME in parse_page(tmp_path / "report.html")[1]
    assert NAME in (tmp_path / "results.csv").read_text()


def test_the_self_test_passes_each_kind_of_step_and_names_the_stand_in(tmp_path, monkeypatch):
    # A real model's shapes are too slow to compute on the host.
    monkeypatch.setattr(stages, "_GPU_CASES", [stages._Case("Small", small_problem(), sizes=(1,), tuning_s=10)])
    backends = "triton", "vllm_triton", "sglang_triton", "flashinfer_cutlass"
    wanted = ["Small", "kernels: triton, geglu", *(f"memory: {backend}, fp8_block" for backend in backends)]
    wanted.append("engine: sglang, triton, fp8_block")
    result = run_cli("selftest", *(f"--only={text}" for text in wanted), "--time-limit=20m", "-o", tmp_path)
    report = json.loads((tmp_path / "selftest.json").read_text())
    assert {step["status"] for step in report["steps"]} == {"passed"}, result.stdout
    kinds = {step["name"].partition(":")[0] for step in report["steps"]}
    assert kinds == {"kernels", "memory", "tune", "layer", "graph replay", "latency", "engine"}
    assert (result.exit_code, report["finished"], report["environment"]["device"]["name"]) == (0, True, NAME)
