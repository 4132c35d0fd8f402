"""`tune sglang serve --model-path MODEL` to its advice, `verify`, and then the advised server."""

import shlex

import pytest

from tests.rehearsal.advice import advice_for
from tests.rehearsal.log import clean_log
from tests.rehearsal.server import serving
from tests.rehearsal.sglang_server import QUICK_FLAGS, launches_for, only_models

pytestmark = [pytest.mark.rehearsal, pytest.mark.usefixtures("stand_in_log")]

LAYERS = 2
SGLANGS_GEMM, OUR_GEMMS = "fused_moe_kernel", ["up_gemm", "down_gemm"]


@pytest.fixture(scope="module")
def advice(tmp_path_factory):
    """Its only bucket is that of one token."""
    folder = tmp_path_factory.mktemp("tune")
    serve = ("sglang", "serve", "--model-path")
    with clean_log(folder):
        return advice_for(folder, "H100", serve=serve, num_hidden_layers=LAYERS)


def test_every_contender_is_checked_and_timed_inside_sglangs_layer(advice):
    baseline, *others = [row for row in advice["kernels"] if row["status"] != "refused"]
    assert (baseline["kernel"], baseline["status"]) == ("triton", "baseline")
    assert {row["kernel"] for row in others} == {"triton", "flashinfer_cutlass"}
    assert all(row["timings"] for row in others), others
    # The stand-in's timings follow the number of launches, of which our kernels have the fewest.
    assert "MOE_AUTOTUNE_KERNELS=" in advice["command"]


def test_the_advised_server_runs_our_kernels_in_their_bucket_and_its_own_above_it(advice, tmp_path):
    with serving([*shlex.split(advice["command"]), *QUICK_FLAGS], tmp_path, **only_models("qwen3_moe")) as server:
        launches = launches_for(server, prompt_tokens=100, new_tokens=3)
    assert "moe-autotune runs its own kernels on batches of 1 token" in server.log
    # The prompt gives the first token. Each of the others is a replay of the graph for one token.
    gemms = [launch.name for launch in launches if launch.name in (SGLANGS_GEMM, *OUR_GEMMS)]
    assert gemms == [SGLANGS_GEMM] * 2 * LAYERS + OUR_GEMMS * 2 * LAYERS
