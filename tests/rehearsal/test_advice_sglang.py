"""`tune sglang serve --model-path MODEL` to its advice."""

import pytest

from tests.rehearsal.advice import advice_for

pytestmark = [pytest.mark.rehearsal, pytest.mark.usefixtures("stand_in_log")]


def test_every_contender_is_checked_and_timed_inside_sglangs_layer(tmp_path):
    advice = advice_for(tmp_path, "H100", serve=("sglang", "serve", "--model-path"))
    baseline, *others = [row for row in advice["kernels"] if row["status"] != "refused"]
    assert (baseline["kernel"], baseline["status"]) == ("triton", "baseline")
    assert {row["kernel"] for row in others} == {"triton", "flashinfer_cutlass"}
    assert all(row["timings"] for row in others), others
    # The stand-in's timings follow the number of launches, of which our kernels have the fewest.
    assert "MOE_AUTOTUNE_KERNELS=" in advice["command"]
