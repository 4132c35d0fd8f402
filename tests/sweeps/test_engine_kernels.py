"""A sweep over an engine's own kernels, on scripted workers."""

import json

from moe_autotune.sweeps.measure import run_series
from moe_autotune.sweeps.series import plan_sweep
from moe_autotune.sweeps.sweep_file import read_sweep
from moe_autotune.tuning.progress import Progress
from moe_autotune.tuning.tuner import Tuner
from tests.advice.machine import Machine
from tests.rehearsal.scenario import SIZES


def test_each_listed_kernel_is_timed_or_has_its_reason(tmp_path):
    backends = ["vllm_layer_triton", "vllm-layer-marlin", "vllm_layer_humming"]
    document = {"models": [SIZES], "precisions": ["int4"], "backends": backends, "tokens": [1, 4]}
    (tmp_path / "sweep.yaml").write_text(json.dumps({**document, "tune_max_num_tokens": 1, "effort": "quick"}))
    sweep = read_sweep(str(tmp_path / "sweep.yaml"))
    cluster = Machine({"marlin": 0.5}, broken={"humming": "no nvcc"}).cluster
    cluster.environment.versions.setdefault("vllm", "1")
    series = run_series(plan_sweep(sweep, cluster), sweep.settings, Tuner(cluster, tmp_path, Progress()))
    rows = {(row.backend, row.tokens): row for each in series for row in each}
    assert [rows[f"vllm_layer_{name}", 4].latency_us for name in ("triton", "marlin")] == [104, 52]
    assert "no nvcc" in rows["vllm_layer_humming", 1].reason
