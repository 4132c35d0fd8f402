"""The check of pieces, on made-up kernels. `test_plugin_layers.py` and `test_vllm_plugin.py` change the engines'."""

import pytest
import torch

from moe_autotune.engines.plugin import piece_check
from moe_autotune.engines.plugin.piece_check import PieceCheck, Role, Sampler

ROLES = {"hidden": Role.HIDDEN, "ids": Role.IDS, "weights": Role.WEIGHTS, "logits": Role.LOGITS, "out": Role.OUTPUT}


def warm_up_call(tokens=300, dtype=torch.bfloat16, scales=None):
    """As a profile run makes it: every token is the same, and is padding."""
    return {
        "hidden": torch.ones(tokens, 32).to(dtype),
        "ids": torch.full((tokens, 2), -1, dtype=torch.int32),
        "weights": torch.zeros(tokens, 2),
        "logits": torch.zeros(tokens, 256, dtype=torch.bfloat16),
        "out": torch.zeros(tokens, 32, dtype=torch.bfloat16),
        "scales": scales,
    }


def fault_of(kernel, check=None):
    call = warm_up_call()

    def run_small(cutter):
        small = Sampler(ROLES, 8).batch(call, 300, "scales", is_swizzled=False)
        for _, piece in cutter.pieces(small, len(small["hidden"]), ROLES, "scales", is_swizzled=False):
            kernel(piece["out"], piece["hidden"] * (piece["ids"][:, :1] >= 4) * 1e-30)  # half are another rank's
        return small["out"]

    return (check or PieceCheck()).fault("kind", run_small, call["hidden"])


@pytest.mark.parametrize(
    "kernel",
    [
        lambda out, rows: out.copy_(rows),
        lambda out, rows: out.copy_(rows * (1 + 0.15 * torch.randn(rows.shape))),  # FP4, under a scale of its own
        lambda out, rows: out.copy_(torch.cat([-rows[:1], rows[1:]])),  # a tie that broke otherwise
        lambda out, rows: out.copy_(rows.where(rows != 0, out)),  # it writes no row of another rank's
    ],
)
def test_rounding_ties_and_unwritten_rows_are_no_fault(kernel):
    assert fault_of(kernel) is None


@pytest.mark.parametrize(
    "kernel",
    [
        lambda out, rows: out.copy_(rows.flip(0)),
        lambda out, rows: out.copy_(rows / len(rows)),
        lambda out, rows: out.copy_(rows) if len(rows) > 64 else None,
    ],
)
def test_a_kernel_whose_rows_depend_on_the_batch_is_found_out_however_small_its_output(kernel):
    assert "other results than the whole batch" in fault_of(kernel)


def test_a_kernel_that_raises_is_a_fault_and_is_not_tried_again():
    check = PieceCheck()
    assert "division by zero" in fault_of(lambda *_: 1 / 0, check)
    assert "division by zero" in fault_of(torch.Tensor.copy_, check)


def out_of_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("kernel", [lambda out, _: out.zero_(), lambda *_: None, out_of_memory])
def test_a_trial_that_shows_nothing_is_no_fault_and_is_made_again(kernel):
    check = PieceCheck()
    assert fault_of(kernel, check) is None
    assert "other results" in fault_of(lambda out, rows: out.copy_(rows.flip(0)), check)


def test_nothing_is_tried_or_cut_in_a_capture(monkeypatch):
    check = PieceCheck()
    monkeypatch.setattr(piece_check, "is_capturing", lambda _: True)
    assert "captured" in fault_of(lambda *_: pytest.fail("it ran"), check)
    assert not check.has_checked("kind")


@pytest.mark.parametrize(
    ("dtype", "scales", "is_swizzled", "tokens"),
    [
        (torch.bfloat16, None, False, 128),
        (torch.float8_e4m3fn, torch.ones(300, 1), False, 128),
        (torch.uint8, torch.ones(384, 4), True, 160),
    ],
)
def test_the_small_batch_has_tokens_that_differ_and_leaves_the_seed_alone(dtype, scales, is_swizzled, tokens):
    call, state = warm_up_call(dtype=dtype, scales=scales), torch.get_rng_state()
    small = Sampler(ROLES, 8).batch(call, 300, "scales", is_swizzled)
    assert {name: (len(small[name]), small[name].dtype) for name in ROLES} == {
        name: (tokens, call[name].dtype) for name in ROLES
    }
    assert len(small["hidden"].float().unique(dim=0)) == tokens
    assert small["ids"].unique().tolist() == list(range(8)) and (small["ids"][:, 0] != small["ids"][:, 1]).all()
    assert len(small["logits"][0].unique()) == 256
    assert torch.equal(torch.get_rng_state(), state) and (call["hidden"].float() == 1).all()
