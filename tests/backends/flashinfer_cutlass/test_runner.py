"""`TunedMoE` and the runner, through FlashInfer's real wrapper."""

import dataclasses
import os
import sys

import pytest
import torch

from moe_autotune import Activation, CacheError, Problem, Tactic
from moe_autotune.backends import make_runner, make_space
from moe_autotune.backends.flashinfer_cutlass import packing
from moe_autotune.backends.flashinfer_cutlass.space import CutlassSpace
from moe_autotune.cache.selection import problem_differences, staleness
from moe_autotune.core.errors import UnavailableError
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.planning.fit.buckets import plan_buckets
from moe_autotune.runtime import TunedMoE
from tests.flashinfer_stand_in import PRECISIONS, gpu_for, standing_in
from tests.flashinfer_stand_in.binding import TACTIC_COUNTS
from tests.flashinfer_stand_in.layers import ACTIVATIONS, BACKEND, cache_for, ids_for, problem_of
from tests.support import B200, H100

CPU = torch.device("cpu")


def layer_error(problem, tokens=40, ep_rank=0, **cache_options):
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, tokens)
    batch.topk_ids[0] = -1
    expected = reference_moe(problem, weights, batch, problem.first_expert(ep_rank))
    layer = TunedMoE(cache_for(problem, **cache_options), *weights, ep_rank=ep_rank, consume=True)
    return mismatch(problem, layer(*batch), expected)


def runner_for(problem, device):
    runner = make_runner(CutlassSpace(problem, device, may_vary=True), CPU)
    runner.prepare()
    return runner


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_and_activation_equals_the_reference(precision, activation):
    problem = problem_of(precision, activation=activation, has_bias=activation.beta != 0, ep_size=2)
    with standing_in(gpu_for(precision)) as module:
        assert layer_error(problem, ep_rank=1) is None
    assert [call.profile_ids for call in module.calls] == [ids_for(problem, 40)]
    assert not module.profiled


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_awkward_sizes_are_padded(precision, gated):
    activation = Activation(alpha=1.702, beta=1, limit=7) if gated else Activation("relu2", gated=False)
    intermediate = 128 if gated and precision == "fp8_block" else 148
    problem = problem_of(
        precision, hidden_size=212, intermediate_size=intermediate, activation=activation, has_bias=True
    )
    with standing_in(gpu_for(precision)):
        assert layer_error(problem) is None


@pytest.mark.parametrize(("local_experts", "ep_rank"), [(3, 0), (3, 1), (2, 2), (2, 3)])
def test_every_rank_of_an_uneven_split(local_experts, ep_rank):
    with standing_in(B200):
        assert (
            layer_error(problem_of("nvfp4", num_experts=10, ep_size=4, num_local_experts=local_experts), 40, ep_rank)
            is None
        )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_single_tokens_pass_the_check_whatever_their_rounding(precision):
    problem = problem_of(precision, activation=Activation("relu2", gated=False), top_k=1, intermediate_size=512)
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 251)
    with standing_in(gpu_for(precision)):
        out = TunedMoE(cache_for(problem, cap=256), *weights)(*batch)
    expected = reference_moe(problem, weights, batch)
    for copies in (1, 50):
        assert {mismatch(problem, out[[row] * copies], expected[[row] * copies]) for row in range(251)} == {None}


def _swap_nothing(arrange):
    return lambda tensor, rows, columns, swap, consume: arrange(tensor, rows, columns, swap=False, consume=consume)


@pytest.mark.parametrize(
    ("precision", "name", "fault"),
    [
        *((precision, "_arrange", _swap_nothing) for precision in PRECISIONS),
        ("nvfp4", "swizzle_scales", lambda _: torch.clone),
        ("mxfp4", "swizzle_scales", lambda _: torch.clone),
    ],
)
def test_the_stand_in_exposes_wrong_packing(precision, name, fault, monkeypatch):
    monkeypatch.setattr(packing, name, fault(getattr(packing, name)))
    with standing_in(gpu_for(precision)):
        assert "relative error" in layer_error(problem_of(precision))


@pytest.mark.parametrize(
    ("precision", "right", "wrong"),
    [("fp8", "fc2_quant", "fc1_quant"), ("nvfp4", "fc2_quant", "fc1_quant"), ("nvfp4", "fc1_dequant", "fc2_dequant")],
)
def test_the_stand_in_exposes_a_wrong_scale(precision, right, wrong, monkeypatch):
    names = [wrong if name == right else name for name in packing.QUANT_SCALES[precision]]
    monkeypatch.setitem(packing.QUANT_SCALES, precision, names)
    with standing_in(gpu_for(precision)):
        assert "relative error" in layer_error(problem_of(precision))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_pieces_share_one_workspace_and_take_the_top_tactic(precision):
    problem = problem_of(precision)
    with standing_in(gpu_for(precision)) as module:
        assert layer_error(problem, tokens=150, cap=16, piece_tokens=64) is None
    assert [(call.tokens, call.profile_ids) for call in module.calls] == [(50, ids_for(problem, 16))] * 3
    assert len({call.workspace.untyped_storage().data_ptr() for call in module.calls}) == 1


@pytest.mark.parametrize(("arch", "precision"), sorted(TACTIC_COUNTS.keys() - {(90, "fp8_block"), (90, "mxfp4")}))
@pytest.mark.parametrize("deterministic", [False, True])
def test_candidates_are_each_gemms_ids_once(arch, precision, deterministic):
    first, second = TACTIC_COUNTS[arch, precision]
    device, problem = {90: H100, 100: B200}[arch], problem_of(precision, deterministic=deterministic)
    with standing_in(device):
        runner = runner_for(problem, device)
        candidates = runner.candidates(64)
    gemm1, gemm2 = (
        [change[name] for change in stage] for name, stage in zip(("gemm1", "gemm2"), candidates.stages, strict=True)
    )
    # The first of each range is what the default, -1, stands for.
    assert sorted(gemm1) == list(range(1, first))
    assert sorted(gemm2) == list(range(first + 1, first + (first if deterministic else second)))
    assert candidates.opaque
    assert candidates == runner.space.candidates(64)  # what `tactics` lists without FlashInfer


def test_candidates_follow_the_module_and_skip_what_cannot_launch():
    with standing_in(B200, tactic_counts=(3, 4), unlaunchable_ids=(2, 5)):
        stages = runner_for(problem_of("nvfp4"), B200).candidates(1).stages
    assert stages == (({"gemm1": 1},), ({"gemm2": 4}, {"gemm2": 6}))


def test_the_layer_compiles_whole():
    problem = problem_of("nvfp4")
    with standing_in(B200):
        layer, batch = TunedMoE(cache_for(problem), *synthetic_weights(problem)), synthetic_batch(problem, 9)
        assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(*batch), layer(*batch))


def test_deterministic_mode_never_fuses_finalize():
    with standing_in(H100) as module:
        assert layer_error(problem_of("bf16", deterministic=True)) is None
    assert [call.fused_finalize for call in module.calls] == [False]


def test_ids_of_another_build_are_refused_before_serving():
    problem = problem_of("bf16")
    with standing_in(H100, tactic_counts=(50, 60)), pytest.raises(CacheError, match="gemm2 ids are 50 to 109"):
        TunedMoE(cache_for(problem), *synthetic_weights(problem))


@pytest.mark.parametrize("field", ["flashinfer", "arch", "deterministic"])
def test_caches_are_keyed_on_version_architecture_and_options(field):
    cache = cache_for(problem_of("bf16"))
    problem, here = dataclasses.replace(cache.problem, deterministic=field == "deterministic"), cache.environment
    if field == "flashinfer":
        here = dataclasses.replace(here, versions={**here.versions, "flashinfer": "0.6.17"})
    if field == "arch":
        here = dataclasses.replace(here, device=dataclasses.replace(H100, arch=100))
    differences = problem_differences(cache.problem, problem) + staleness(cache.recommended, cache.environment, here)
    assert [line.split(":")[0] for line in differences] == [field]


@pytest.mark.parametrize(
    ("extra_bytes", "report"), [(0, None), (4096, "4,096 bytes more"), (-1280, "1,280 bytes less")]
)
def test_the_larger_workspace_figure_is_used_and_any_difference_reported(extra_bytes, report):
    problem = problem_of("fp8")
    with standing_in(H100, extra_workspace_bytes=extra_bytes):
        runner = runner_for(problem, H100)
        assert runner.workspace_bytes(64) == runner.space.workspace_bytes(64) + max(extra_bytes, 0)
        assert [report in note for note in runner.notes(64)] == ([True] if report else [])
        assert layer_error(problem, tokens=64) is None


def test_block_fp8_is_never_asked_about_more_than_it_runs():
    problem = problem_of("fp8_block")
    with standing_in(H100):
        layer = TunedMoE(cache_for(problem, cap=16), *synthetic_weights(problem))
        layer(*synthetic_batch(problem, 500))
        assert runner_for(problem, H100).workspace_bytes(16) == len(layer.workspace)
    assert len(layer.workspace) == make_space(BACKEND, problem, H100).workspace_bytes(16)


def test_block_fp8_survives_a_larger_layer_in_the_same_process():
    problem = problem_of("fp8_block")
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 16)
    with standing_in(H100):
        small = TunedMoE(cache_for(problem, cap=16), *weights)
        before = small(*batch)
        TunedMoE(cache_for(problem, cap=256), *weights)
        with pytest.warns(UserWarning, match="Another block FP8 layer"):
            assert torch.equal(small(*batch), before)


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (RuntimeError("Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist"), "needs nvcc"),
        (RuntimeError("Ninja build failed.\n[1/9] c++ a.cu\n/bin/sh: 1: /cuda/bin/nvcc: not found\n"), "needs nvcc"),
        (
            RuntimeError("Ninja build failed.\n[1/9] nvcc a.cu\nnvcc fatal : Unsupported gpu architecture\n"),
            "Unsupported",
        ),
    ],
)
def test_a_failed_build_gives_one_line(error, line):
    with standing_in(H100, build_error=error), pytest.raises(UnavailableError, match=line) as raised:
        runner_for(problem_of("bf16"), H100)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("remedy", ["bin/nvcc", "cache/gemm_256_128/nvcc_kernel.cubin"])
def test_block_fp8_needs_nvcc_even_when_the_module_loads(remedy, tmp_path):
    (tmp_path / remedy).parent.mkdir(parents=True)  # a failed compilation leaves its folder
    with standing_in(H100):  # which restores the variables
        del os.environ["TRTLLM_DG_NVCC_COMPILER"]
        os.environ.update(CUDA_HOME=str(tmp_path), TRTLLM_DG_CACHE_DIR=str(tmp_path), TRTLLM_DG_ENABLED="1")
        runner_for(problem_of("fp8"), H100)
        with pytest.raises(UnavailableError, match="bin/nvcc for fp8_block"):
            runner_for(problem_of("fp8_block"), H100)
        (tmp_path / remedy).touch(mode=0o755)
        assert layer_error(problem_of("fp8_block")) is None


def test_a_broken_installation_gives_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.fused_moe", None)
    with pytest.raises(UnavailableError, match="cannot import FlashInfer"):
        runner_for(problem_of("bf16"), H100)


def test_the_glm_batch_runs_in_eight_pieces_and_3_1_gib():
    problem = Problem(num_experts=256, top_k=8, hidden_size=6144, intermediate_size=2048, precision="nvfp4", ep_size=4)
    plan = plan_buckets(make_space(BACKEND, problem, B200), 8192, 131_072, 14 * 2**30)
    assert (plan.buckets[-1], plan.piece_tokens) == (8192, 131_072 // 8)
    with standing_in(B200):
        assert (
            runner_for(problem, B200).workspace_bytes(plan.piece_tokens) == plan.runtime_workspace_bytes < 3.1 * 2**30
        )


@pytest.mark.parametrize(
    "params", [{"gemm1": 0}, {"gemm1": "1", "gemm2": -1}, {"gemm1": 7, "gemm2": 7}, {"gemm1": True, "gemm2": -2}]
)
def test_malformed_tactics_are_rejected(params):
    assert make_space(BACKEND, problem_of("bf16"), H100).rejects(Tactic(BACKEND, params), 1)
