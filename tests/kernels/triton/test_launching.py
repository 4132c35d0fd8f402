"""The path that a GPU takes, through Triton's real launcher and down to a stand-in for the CUDA driver."""

import ctypes
import itertools
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from triton import knobs
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_autotune.backends.triton.features import as_an_engine_quantizes, feature_cases
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.kernels.triton.launches import Sequencer
from moe_autotune.kernels.weights import hidden_dtype
from tests.interpreter import interpreted
from tests.kernels.triton.fresh_process import compiler_process
from tests.support import H100

pytestmark = [interpreted, pytest.mark.skipif(not shutil.which("gcc"), reason="Triton's launcher needs gcc")]

_STREAM = 77
_PDL_ATTRIBUTE = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_ATTRIBUTE_BYTES = 72


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("num_attributes", ctypes.c_uint),
    )


@pytest.fixture(scope="module")
def serving_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source, library = Path(__file__).with_name("libcuda.c"), folder / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    with compiler_process(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder / "cache")) as call:
        yield call


def _install_driver():
    library = ctypes.CDLL(str(Path(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1")), ctypes.RTLD_GLOBAL)
    cuda = CudaDriver()
    cuda.get_current_device, cuda.get_current_stream = lambda: 0, lambda device: _STREAM
    cuda.get_device_capability = lambda device: (9, 0)
    driver.set_active(cuda)
    return ctypes.c_void_p.in_dll(library, "on_launch")


def _expected_params(launch):
    """The C type and value of each parameter that the kernel must be given."""
    for param, arg in zip(launch.kernel.params, launch.args, strict=True):
        if isinstance(arg, TensorDescriptor):
            yield ctypes.c_uint64, arg.base.data_ptr()
            yield from ((ctypes.c_int32, size) for size in arg.shape)
            yield from ((ctypes.c_int64, stride) for stride in arg.strides)
        elif isinstance(arg, torch.Tensor):
            yield ctypes.c_uint64, arg.data_ptr()
        elif arg is not None and not param.is_constexpr:
            yield ctypes.c_int32, arg


def serve(case, sizes, profiled):
    """Compile as if with no GPU, then run pieces of batches, as two layers and two ranks."""
    space, problem, schedule = case.space, case.space.problem, case.space.schedule(case.tactic)
    TritonRunner(space, torch.device("meta")).compile(case.tactic, 1)
    hits, pending, seen, wanted, heard = [], [], [], [], []
    knobs.runtime.launch_enter_hook.calls[:] = [heard.append] * profiled
    knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_LaunchConfig), ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, name, params):
        launch, config = pending.pop(0), config.contents
        expected = list(_expected_params(launch))
        values = [kind.from_address(params[index]).value for index, (kind, _) in enumerate(expected)]
        places = (config.attributes + index * _ATTRIBUTE_BYTES for index in range(config.num_attributes))
        pdl = any(ctypes.c_int.from_address(place).value == _PDL_ATTRIBUTE for place in places)
        seen.append((tuple(config.grid), config.block[0], config.stream, pdl, values))
        wanted.append((launch.grid, 32 * launch.warps, _STREAM, schedule.pdl, [value for _, value in expected]))
        return 0

    _install_driver().value = ctypes.cast(on_launch, ctypes.c_void_p).value
    runner = TritonRunner(space, torch.device("cpu"))
    whole = synthetic_batch(problem, 2 * max(sizes))
    if case.quantized_hidden:
        whole = as_an_engine_quantizes(problem, None, whole)
    wide = whole._replace(topk_ids=whole.topk_ids.long(), topk_weights=whole.topk_weights.to(hidden_dtype(problem)))
    layers = [
        (runner.pack(synthetic_weights(problem)), torch.empty(runner.workspace_bytes(max(sizes)), dtype=torch.uint8))
        for _ in range(2)
    ]
    calls = list(itertools.product(sizes, (whole, wide), layers))
    for index, (tokens, batch, (packed, workspace)) in enumerate(calls):
        rows, out = slice(index, index + tokens), torch.empty_like(whole.hidden, dtype=hidden_dtype(problem))
        call = batch.rows(rows), out[rows], workspace, problem.first_expert(index % 2)
        pending += Sequencer(problem, schedule, packed, H100.sm_count, case.quantized_hidden).launches(packed, *call)
        # Triton's own Python takes longer than a decode step's kernels, so only a profiler may go through it.
        with mock.patch.object(CompiledKernel, "__getitem__", CompiledKernel.__getitem__ if profiled else None):
            runner.run(case.tactic, packed, *call)
    assert len(heard) == len(seen) * profiled
    assert not pending
    assert seen == wanted
    binaries = runner.layer(case.tactic, packed, case.quantized_hidden).binaries
    last = binaries[-1].src
    out_place = last.fn.arg_names.index("out")
    assumes_alignment = bool(last.attrs.get((out_place,)))
    return hits, len(seen) // len(calls), assumes_alignment


@pytest.mark.parametrize(
    ("name", "sizes", "launches"),
    [
        ("fp8_block, TMA, persistent", (16, 1, 17, 513), 5),
        ("fp8_block, no sort, swap-AB, TMA, PDL, separate quantization", (16, 1, 17), 5),
        ("fp8_block, FP8 hidden states", (16, 1, 17), 4),
        ("TMA stores, subtiles, unflattened", (1, 513), 4),
        ("late wait", (1, 513), 4),
        ("fp16, odd sizes", (16, 1, 17, 512), 4),
    ],
)
def test_serving_finds_every_binary_built_and_passes_the_right_arguments(serving_process, name, sizes, launches):
    case = next(case for case in feature_cases(H100) if case.name == name)
    hits, launches_per_call, assumes_alignment = serving_process(serve, case, sizes, False)
    assert launches_per_call == launches
    assert all(hits)
    assert 2 <= len(hits) <= launches  # from the disk once, whatever the size, rank and offset
    assert assumes_alignment == (case.space.problem.hidden_size % 8 == 0)


def test_a_profiler_hears_of_every_launch(serving_process):
    case = next(case for case in feature_cases(H100) if case.name == "TMA")
    _, launches_per_call, _ = serving_process(serve, case, (16, 1), True)
    assert launches_per_call == 4
