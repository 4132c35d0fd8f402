import dataclasses
import itertools

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st

from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.buckets import bucket_ladder
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.core.tactic import Tactic
from moe_autotune.kernels.synthetic import synthetic_weights
from moe_autotune.kernels.triton.launches import Sequencer
from moe_autotune.kernels.weights import ExpertWeights
from tests.support import H100

QWEN = Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768)
PRECISIONS = [
    {"precision": "bf16"},
    {"precision": "fp8"},
    {"precision": "fp8", "per_channel": True},
    {"precision": "fp8_block"},
]


@st.composite
def spaces(draw):
    experts, widths = draw(st.integers(1, 1024)), st.integers(1, 20_000) | st.sampled_from([64, 768, 2880, 7168])
    problem = Problem(
        num_experts=experts,
        top_k=draw(st.integers(1, min(experts, 40))),
        hidden_size=draw(widths),
        intermediate_size=draw(widths),
        activation=draw(st.sampled_from([Activation(), Activation("relu2", gated=False)])),
        has_bias=draw(st.booleans()),
        ep_size=draw(st.integers(1, min(experts, 16))),
        **draw(st.sampled_from(PRECISIONS)),
    )
    space = TritonSpace(problem, dataclasses.replace(H100, arch=draw(st.sampled_from([90, 80, 86, 89, 100, 120]))))
    assume(not space.unsupported())
    return space


def launches(space, tactic, tokens):
    return TritonRunner(space, torch.device("meta")).layer(tactic).meta_launches(tokens)


@given(spaces())
@example(TritonSpace(Problem(num_experts=1, top_k=1, hidden_size=100, intermediate_size=768), H100))
def test_every_bucket_has_a_plain_default_that_it_admits(space):
    for tokens in bucket_ladder(2**17):
        default = space.default(tokens)
        assert space.rejects(default, tokens) is None
        assert not any(
            on for name, on in default.params.items() if name.endswith(("tma", "swap_ab", "persistent", "pdl"))
        )


@given(spaces(), st.sampled_from([1, 16, 700, 8192]))
def test_each_gemm_is_offered_tilings_that_fit_and_leave_the_other_alone(space, tokens):
    candidates = space.candidates(tokens)
    sorting = candidates.default.changed(
        {"sort": True} | ({"inline_quantize": False} if space.problem.format.is_fp8 else {})
    )
    for prefix in ("up_", "down_"):
        stage = next(stage for stage in candidates.stages if all(name.startswith(prefix) for name in stage[0]))
        assert not any(space.rejects(sorting.changed(change), tokens) for change in stage)


@given(spaces(), st.integers(1, 5000))
def test_the_workspace_estimate_is_what_the_kernels_are_given(space, tokens):
    weights = {f"{gemm}_weight": torch.empty(1, 2, 2, device="meta") for gemm in ("gate_up", "down")}
    sequencer = Sequencer(space.problem, space.schedule(space.default(tokens)), weights, 1)
    size = space.workspace_bytes(tokens)
    parts = [
        part
        for part in sequencer.carve(torch.empty(size, dtype=torch.uint8, device="meta"), tokens)
        if part is not None
    ]
    assert sum(part.nbytes for part in parts) == size <= space.workspace_bytes(tokens + 1)
    assert all(part.storage_offset() * part.element_size() % 256 == 0 for part in parts)


def test_the_16_bit_workspace_is_two_bytes_per_route_and_column():
    routes = 4096 * QWEN.top_k
    assert TritonSpace(QWEN, H100).workspace_bytes(4096) == 2 * routes * (2048 + 768) + 4 * (routes + 128)


@pytest.mark.parametrize(("precision", "most"), list(zip(PRECISIONS, [4, 5, 6, 5], strict=True)), ids=str)
def test_launch_counts(precision, most):
    space = TritonSpace(dataclasses.replace(QWEN, **precision), H100)
    counts = [len(launches(space, space.default(tokens), tokens)) for tokens in (1, 4, 64, 8192)]
    assert counts == [3, 3, most, most]


def test_buckets_share_binaries():
    space = TritonSpace(QWEN, H100)
    leaders = [(tactic, n) for n in bucket_ladder(8192) for tactic in itertools.islice(space.listing(n), 2)]
    gemms = [launch.args[-5:] for pair in leaders for launch in launches(space, *pair) if launch.stages > 1]
    assert len(gemms) == 84
    assert len(set(gemms)) <= 30


def test_every_feature_is_offered():
    space = TritonSpace(dataclasses.replace(QWEN, precision="fp8", ep_size=2, num_local_experts=0), H100)
    offered = [tactic.params for tokens in (1, 8192) for tactic in space.listing(tokens)]
    assert [name for name in offered[0] if len({params[name] for params in offered}) < 2] == []


@pytest.mark.parametrize(
    ("changes", "tokens", "reason"),
    [
        ({"sort": False}, 17, "at most 128 routes"),
        ({"sort": False, "up_block_m": 64}, 1, "up_block_m <= 32"),
        ({"up_block_m": 48}, 1, "up_block_m is 48"),
        ({"up_tma": 1}, 1, "up_tma is 1"),
        ({"up_block_m": 128, "up_block_n": 128, "up_block_k": 256}, 64, "shared memory"),
        ({"up_block_n": 256}, 64, "256 weight rows"),
        ({"split_k": 2}, 1, "parameters must be"),
        ({}, 2**28, "routes or tiles"),
    ],
)
def test_rejections_say_why(changes, tokens, reason):
    space = TritonSpace(QWEN, H100)
    assert reason in space.rejects(space.default(64).changed(changes), tokens)
    assert space.rejects(Tactic("triton", {}), tokens)


@pytest.mark.parametrize(
    ("problem", "arch", "reason"),
    [(QWEN, 89, "sm_90"), (dataclasses.replace(QWEN, hidden_size=2880), 90, "divides 2880")],
)
def test_tma_needs_hopper_and_whole_tiles(problem, arch, reason):
    space = TritonSpace(problem, dataclasses.replace(H100, arch=arch))
    assert reason in space.rejects(space.default(1).changed({"up_tma": True, "up_block_k": 128}), 1)


@pytest.mark.parametrize(
    ("changes", "arch", "reason"),
    [
        ({"precision": "nvfp4"}, 100, "no nvfp4"),
        ({"precision": "fp8"}, 80, "sm_89"),
        ({"num_experts": 2048, "num_local_experts": 0}, 90, "1,024"),
    ],
)
def test_unsupported_problems_say_why(changes, arch, reason):
    space = TritonSpace(dataclasses.replace(QWEN, **changes), dataclasses.replace(H100, arch=arch))
    assert reason in space.unsupported()


@pytest.mark.parametrize(("precision", "transposed"), [("fp8_block", False), ("bf16", False), ("bf16", True)])
def test_packing_copies_nothing(precision, transposed):
    problem = Problem(num_experts=2, top_k=1, hidden_size=64, intermediate_size=32, precision=precision, has_bias=True)
    weights = synthetic_weights(problem)
    if transposed:
        weights = ExpertWeights(*(dataclasses.replace(part, weight=part.weight.mT.contiguous().mT) for part in weights))
    packed = TritonRunner(TritonSpace(problem, H100), torch.device("cpu")).pack(weights)
    assert all(packed[name] is tensor for name, tensor in weights.tensors().items())


def test_a_view_with_unaligned_rows_is_copied():
    problem = Problem(num_experts=2, top_k=1, hidden_size=64, intermediate_size=32)
    weights = synthetic_weights(problem)
    view = torch.nn.functional.pad(weights.down.weight, (0, 1))[..., :32]
    weights = weights._replace(down=dataclasses.replace(weights.down, weight=view))
    packed = TritonRunner(TritonSpace(problem, H100), torch.device("cpu")).pack(weights)["down_weight"]
    assert packed.is_contiguous() and torch.equal(packed, view)
