"""A backend and an exporter from another package, which pip really installs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
USE = """
import json, moe_autotune
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.runtime import TunedMoE
from tests.support import run_cli

sizes = {"num_experts": 4, "top_k": 2, "hidden_size": 32, "intermediate_size": 16}
(cache,) = moe_autotune.tune(**sizes, backend="tiny", device="cpu", tune_max_num_tokens=2)
weights, batch = synthetic_weights(cache.problem), synthetic_batch(cache.problem, 5)
layer = TunedMoE.from_folder("tuned", cache.problem, *weights)
commands = [("export", "tuned", "--engine", "tiny_server", "-o", "exported"), ("verify", "exported"), ("show", "tuned")]
print(json.dumps({
    "backend": layer.backend,
    "mismatch": mismatch(cache.problem, layer(*batch), reference_moe(cache.problem, weights, batch)),
    "version": cache.environment.versions["tiny-moe"],
    "statuses": [run_cli(*words).exit_code for words in commands],
}))
"""


def test_an_outside_backend_is_tuned_served_and_exported_and_a_broken_one_costs_only_itself(tmp_path):
    source = shutil.copytree(ROOT / "tests/outside_backend", tmp_path / "source")
    install = "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", "site", source
    subprocess.run([sys.executable, "-m", *install], cwd=tmp_path, check=True, capture_output=True)
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT)])}
    done = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"backend": "tiny", "mismatch": None, "version": "1.0", "statuses": [0, 0, 0]}
    assert len(json.loads((tmp_path / "exported/orders.json").read_text())) == 2
    assert "Leaving out the backend broken" in done.stderr
