"""The installed engines' Triton paths on a GPU, real or stand-in."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from moe_autotune.cache import TacticCache
from moe_autotune.core.buckets import bucket_ladder
from moe_autotune.core.environment import describe_device
from moe_autotune.core.tactic import Tactic
from moe_autotune.engines.triton.space import down_config, up_config
from tests.rehearsal.scenario import failed_trials
from tests.support import TRITON_BACKENDS, run_cli

pytestmark = pytest.mark.gpu

CONFIG = {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4, "num_hidden_layers": 2}
CONFIG |= {"hidden_size": 512, "moe_intermediate_size": 256, "hidden_act": "silu", "torch_dtype": "bfloat16"}
EXPERT_PARALLEL = {"vllm": ("-tp", 2, "-ep"), "sglang": ("--tp-size", 2, "--ep-size", 2)}
LIMITS = {"vllm": "--max-num-batched-tokens", "sglang": "--chunked-prefill-size"}
SLOW = pytest.mark.real_gpu(reason="six buckets take minutes to build, and one takes the same path")

# In a process of its own, started with the export's variables as a server would be.
LOOK_UP = """
import json, sys, torch
from moe_autotune import TacticCache
from moe_autotune.backends import make_runner
cache = TacticCache.load(sys.argv[1])
runner = make_runner(cache.space(cache.recommended), torch.device("cuda"))
runner.prepare()
print(json.dumps([runner.candidates(tokens).default.params for tokens in cache.buckets]))
"""


@pytest.mark.parametrize(
    ("precision", "cap"),
    [("fp8_block", 1), *(pytest.param(name, 32, marks=SLOW) for name in ("bf16", "fp8", "fp8_block"))],
)
@pytest.mark.parametrize("engine", TRITON_BACKENDS)
def test_tune_export_verify_and_load(tmp_path, engine, precision, cap):
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}")
    if precision != "bf16" and describe_device("cuda").arch < 89:
        pytest.skip("needs FP8")
    backend = TRITON_BACKENDS[engine]
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    job = (tmp_path, "--engine", engine, "--precision", precision, *EXPERT_PARALLEL[engine], LIMITS[engine], cap)
    tuned = run_cli("tune", *job, "--backend", backend, "--effort", "quick", "-o", tmp_path / "tuned", "--json")
    assert tuned.exit_code == 0, tuned.stderr
    cache = TacticCache.load(path := json.loads(tuned.stdout)["cache"])
    result = cache.backends[backend]
    assert not failed_trials(result)
    assert result.buckets == bucket_ladder(cap)
    assert all(winner.peak_bytes <= winner.workspace_bytes + 2**20 for winner in result.winners)

    exported = run_cli("export", path, "--engine", engine, "-o", tmp_path / "export", "--json")
    (export,) = json.loads(exported.stdout)["exports"]
    assert run_cli("verify", tmp_path / "export", *job, *export["flags"]).exit_code == 0
    environment = {**os.environ, **export["environment"]}
    done = subprocess.run([sys.executable, "-c", LOOK_UP, path], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = [Tactic(backend, params) for params in json.loads(done.stdout.splitlines()[-1])]
    for config in (up_config, down_config):
        assert [config(tactic.params) for tactic in loaded] == [config(t.params) for t in cache.tactics(backend)]
