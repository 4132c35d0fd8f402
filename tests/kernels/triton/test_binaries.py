"""The kernels, compiled for real architectures without a GPU."""

import dataclasses
import itertools
import re

import pytest
import torch

from moe_autotune.backends.triton.features import feature_cases
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.triton.binaries import compiling_for, resources
from tests.interpreter import interpreted
from tests.kernels.triton.fresh_process import compiler_process
from tests.support import H100

QWEN = Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768)
DEEPSEEK = Problem(num_experts=256, top_k=8, hidden_size=7168, intermediate_size=2048, precision="fp8_block", ep_size=8)
META = torch.device("meta")


@pytest.fixture(scope="module")
def compiler():
    with compiler_process() as call:
        yield call


def binaries_of(runner, tactic):
    with compiling_for(runner.space.device.arch):
        return runner.layer(tactic).binaries


def build(space, tactic):
    """The tactic's worst figures, and the resources and PTX of its two GEMMs."""
    runner = TritonRunner(space, META)
    gemms = [binary for binary in binaries_of(runner, tactic) if binary.name.endswith("_gemm")]
    return runner.compile(tactic, 1), [(resources(binary), binary.asm["ptx"]) for binary in gemms]


def assert_built_as_estimated(space, tactic, gemms):
    schedule = space.schedule(tactic)
    for gemm, tiling, (used, ptx) in zip(space.gemms, (schedule.up, schedule.down), gemms, strict=True):
        assert 0 < used.shared_bytes <= gemm.shared_bytes(tiling, schedule.inline_quantize) <= space.device.shared_bytes
        assert ("wgmma.mma_async" if space.device.arch == 90 else "tcgen05.mma") in ptx or not gemm.uses_wide_mma(
            tiling
        )
        assert bool(re.search(r"cp.async.bulk.tensor.\dd.shared", ptx)) == tiling.tma
        assert bool(re.search(r"cp.async.bulk.tensor.\dd.global", ptx)) == tiling.tma_store
        assert ("griddepcontrol.wait" in ptx) == space.device.has_pdl
        assert ("setmaxnreg" in ptx) == tiling.warp_specialize
        assert not re.search(r"ld.global.nc", ptx)  # which ptxas may move ahead of a PDL wait
        if gemm.block_scaled and tiling.split_k == 1:  # the scales are the only copies of less than 16 bytes
            assert ("cp.async.ca" in ptx) == (tiling.scales_ahead or tiling.block_m < 64)
    assert not any(re.search(r"\b(atom|red)\.global", ptx) for _, ptx in gemms)  # their order would vary


@pytest.mark.parametrize(
    ("arch", "problem"),
    [(80, QWEN), (89, DEEPSEEK), (90, QWEN), (90, DEEPSEEK), (100, QWEN), (100, DEEPSEEK), (120, QWEN)],
    ids=lambda value: getattr(value, "precision", value),
)
def test_the_leading_tactics_fit_and_do_not_spill(compiler, arch, problem):
    space = TritonSpace(problem, dataclasses.replace(H100, arch=arch))
    has_wide_mma = arch in (90, 100)
    for tactic in [space.default(1), *itertools.islice(space.listing(8192), 2 if has_wide_mma else 1)]:
        worst, gemms = compiler(build, space, tactic)
        assert worst.spill_bytes == 0
        assert worst.registers >= max(used.registers for used, _ in gemms) > 0
        assert_built_as_estimated(space, tactic, gemms)
    assert all(("mma.sync" in ptx) != has_wide_mma for _, ptx in gemms)


@pytest.mark.parametrize(
    "name",
    [
        "fp8, exact sums",
        "fp8 per channel, no sort",
        "fp8 per channel, ragged, bias",
        "geglu",
        "relu2",
        "swap-AB",
    ],
)
def test_features_that_no_leading_tactic_has_compile(compiler, name):
    case = next(case for case in feature_cases(H100) if case.name == name)
    assert_built_as_estimated(case.space, case.tactic, compiler(build, case.space, case.tactic)[1])


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("fp8_block, scales ahead", 90),
        ("fp8_block, split-K, strided, late wait", 90),
        ("no sort, split-K, bias, late wait", 100),
        ("late wait", 90),
        ("TMA stores, subtiles, unflattened", 100),
        ("TMA stores, persistent", 90),
        ("specialised warps", 100),
    ],
)
def test_each_option_changes_the_code_as_meant_and_does_not_spill(compiler, name, arch):
    case = next(case for case in feature_cases(dataclasses.replace(H100, arch=arch)) if case.name == name)
    if "needs Triton" in (case.skipped or ""):
        pytest.skip(case.skipped)
    worst, gemms = compiler(build, case.space, case.tactic)
    assert worst.spill_bytes == 0
    assert_built_as_estimated(case.space, case.tactic, gemms)


def launch_keys(space, tactics):
    """Each step, with all that Triton would compile its launch for."""
    pairs = set()
    for tactic in tactics:
        launches = TritonRunner(space, META).layer(tactic).meta_launches(1)
        for step, launch in zip(space.builds(tactic, 1), launches, strict=True):
            kinds = tuple(map(_kind, launch.kernel.params, launch.args))
            pairs.add((step, (launch.kernel.__name__, kinds, launch.warps, launch.stages, launch.registers)))
    return pairs


def _kind(param, arg):
    if param.is_constexpr or arg is None:
        return arg
    if hasattr(arg, "block_shape"):
        return arg.base.dtype, *arg.block_shape
    assert param.do_not_specialize or isinstance(arg, torch.Tensor), f"{param.name} would be compiled in"
    return getattr(arg, "dtype", int)


@pytest.mark.parametrize("problem", [QWEN, DEEPSEEK], ids=lambda problem: problem.precision)
def test_two_steps_are_equal_exactly_where_they_are_one_build(compiler, problem):
    space = TritonSpace(problem, H100)
    tactics = [tactic for tokens in (1, 8192) for tactic in space.listing(tokens)]
    pairs = compiler(launch_keys, space, tactics)
    assert len({step for step, _ in pairs}) == len({key for _, key in pairs}) == len(pairs) > 100


def copies_to_shared_memory(space, tokens, transposed):
    shapes = {"gate_up_weight": (128, 1536, 2048), "down_weight": (128, 2048, 768)}
    weights = {name: torch.empty(shape, dtype=torch.bfloat16, device=META) for name, shape in shapes.items()}
    if transposed:
        weights = {name: weight.mT.contiguous().mT for name, weight in weights.items()}
    with compiling_for(space.device.arch):
        binaries = TritonRunner(space, META).layer(space.default(tokens), weights).binaries
    return [binary.asm["ptx"].count("cp.async.cg") for binary in binaries]


@pytest.mark.parametrize("tokens", [1, 8192])
def test_transposed_weights_are_pipelined_like_contiguous_ones(compiler, tokens):
    transposed, contiguous = (
        compiler(copies_to_shared_memory, TritonSpace(QWEN, H100), tokens, on) for on in (True, False)
    )
    assert transposed == contiguous
    assert sum(transposed) > 0


def hash_after(space, first, then):
    """The cache key of a tactic's up GEMM, in a process that met another tactic first."""
    runner = TritonRunner(space, META)
    binaries_of(runner, first)
    return next(binary.hash for binary in binaries_of(runner, then) if binary.name == "up_gemm")


def test_a_build_is_found_whichever_kernel_a_process_met_first():
    space = TritonSpace(DEEPSEEK, H100)
    inline, separate = space.default(1), space.default(1).changed({"inline_quantize": False})
    hashes = set()
    for first in (inline, separate):
        with compiler_process() as call:
            hashes.add(call(hash_after, space, first, separate))
    assert len(hashes) == 1


def test_spills_are_reported(compiler):
    space = TritonSpace(DEEPSEEK, H100)
    too_large = space.default(8192).changed({"down_block_m": 128, "down_warps": 4})
    assert compiler(build, space, too_large)[0].spill_bytes > 0


@interpreted
def test_compiling_under_the_interpreter_says_what_to_unset():
    space = TritonSpace(QWEN, H100)
    with pytest.raises(UnavailableError, match="TRITON_INTERPRET"):
        TritonRunner(space, META).compile(space.default(1), 1)
