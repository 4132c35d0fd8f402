"""Holds the planner to torch's real caching allocator: a job that is given what `plan` asked for never runs out."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moe_autotune.backends import make_space
from moe_autotune.core.environment import describe_device
from moe_autotune.core.errors import MoeAutotuneError
from moe_autotune.core.units import MIB
from moe_autotune.selftest import checks

pytestmark = pytest.mark.rehearsal


# On Blackwell our kernels refuse the rehearsal's release of Triton.
@pytest.mark.parametrize(
    ("gpu", "seed", "without"),
    [("H100", 1, []), pytest.param("B200", 2, ["triton"], marks=pytest.mark.slow)],
    ids=["H100", "B200"],
)
def test_no_drawn_job_runs_out_of_what_was_planned_but_each_kind_does_with_less(gpu, seed, without, tmp_path):
    (tmp_path / "ledger").touch()  # a GPU of its own, which no other test's memory can come and go on
    settings = {"REHEARSE_VALUES": "0", "REHEARSE_GPU": gpu, "REHEARSE_LEDGER": str(tmp_path / "ledger")}
    command = [sys.executable, "-m", "tests.rehearsal.allocator_jobs", f"--seed={seed}", "--tuning=8", "--serving=20"]
    command += ["--without", *without]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env={**os.environ, **settings}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    records = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"kind"')]
    assert len(records) == 28
    assert [record["job"] for record in records if record["ran_out"]] == []
    controls = [record["ran_out_with_less"] for record in records if "ran_out_with_less" in record]
    assert controls == [True] * (8 - len(without))


def test_the_self_test_counts_pages_that_no_tensor_uses(monkeypatch):
    space = make_space("triton", checks.SMALL, describe_device("cuda"))
    monkeypatch.setattr("torch.cuda.max_memory_reserved", lambda _: 900 * MIB)
    with pytest.raises(MoeAutotuneError, match="more memory than estimated"):
        checks.backend_memory(space, "cuda:0")
