"""The main job, from a config file to a layer."""

import json

import pytest

from moe_autotune import TacticCache
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.runtime import TunedMoE
from tests.support import DEVICES, TINY, TINY_FLAGS, run_cli

CONFIG = {
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "hidden_act": "silu",
    "torch_dtype": "bfloat16",
}


@pytest.mark.parametrize("device", DEVICES)
def test_tune_then_show_then_serve(tmp_path, device):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    folder, backend = tmp_path / "out [1]", "cpu" if device == "cpu" else "triton"
    args = "tune", tmp_path, "--device", device, "--backend", backend, "--tune-max-num-tokens", 6, "--effort", "quick"
    first = json.loads(run_cli(*args, "-o", folder, "--json").stdout)
    assert [bucket["tokens"] for bucket in first["buckets"]] == [1, 2, 4, 6]
    assert all(0 < bucket["latency_us"] <= bucket["default_latency_us"] for bucket in first["buckets"])
    assert all(0 < bucket["peak_bytes"] <= bucket["workspace_bytes"] for bucket in first["buckets"])

    second = run_cli(*args, "-o", folder)
    assert f"0 trials run, {first['trials_run']} reused" in second.stdout
    assert second.stdout.startswith(run_cli("show", folder).stdout)
    assert all(word in second.stdout for word in ("out [1]", "Bucket", "Winner", "Latency", "Gain", "Workspace"))

    weights, batch = synthetic_weights(TINY, device), synthetic_batch(TINY, 5, device)
    layer = TunedMoE(TacticCache.load(first["cache"]), *weights)
    assert mismatch(TINY, layer(*batch), reference_moe(TINY, weights, batch)) is None


def test_an_uneven_split_gets_two_caches_and_the_cpu_is_announced(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    result = run_cli("tune", *TINY_FLAGS, "-tp", 3, "-ep", "--tune-max-num-tokens", 1, "-o", tmp_path, "--json")
    caches = map(TacticCache.load, json.loads(result.stdout)["caches"])
    assert [cache.problem.num_local_experts for cache in caches] == [6, 5]
    assert "No CUDA device was found" in result.stderr


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--effort", "thorugh"], 2, "Did you mean thorough"),
        (["--time-budget", "soon"], 2, "such as 90s"),
        (["--seed", "-1"], 2, "seed"),
        (["--routing", "zipf"], 2, "balanced"),
        (["--deny", "native"], 2, "must look like"),
        (["--deny", "gemn=native"], 2, "Did you mean gemm"),
        (["--precision", "fp8"], 2, "--precision bf16"),
        (["--backend", "triton"], 2, "runs on cuda devices only"),
        (["--memory-budget", "1KiB"], 1, "one token needs"),
        (["--device", "cuda"], 2, "--device cpu"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_anything_is_written(tmp_path, monkeypatch, flags, status, words):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    result = run_cli("tune", *TINY_FLAGS, "-o", tmp_path / "out", *flags)
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr
    assert not (tmp_path / "out").exists()


def test_an_output_that_is_a_file_is_refused_and_kept(tmp_path):
    (tmp_path / "file").write_text("mine")
    result = run_cli("tune", *TINY_FLAGS, "--device", "cpu", "-o", tmp_path / "file")
    assert (result.exit_code, (tmp_path / "file").read_text()) == (2, "mine")
    assert "choose another folder" in result.stderr
