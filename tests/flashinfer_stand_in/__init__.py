"""FlashInfer's real Python wrapper, runner and tuner on a CPU, with only the compiled CUTLASS module replaced."""

import contextlib
import functools
import os
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moe_autotune.core.formats import Precision
from moe_autotune.runtime.executor import executor_for
from tests.flashinfer_stand_in.binding import Module
from tests.support import B200, H100

with warnings.catch_warnings(record=True):  # its other kernels use deprecated CuTe names
    pytest.importorskip("flashinfer", exc_type=ModuleNotFoundError)
    from flashinfer import fused_moe
    from flashinfer.autotuner import AutoTuner
    from flashinfer.fused_moe import core, prepare

PRECISIONS = (Precision.BF16, Precision.FP16, Precision.FP8, Precision.FP8_BLOCK, Precision.NVFP4, Precision.MXFP4)
_installed = contextlib.ExitStack()


def gpu_for(precision):
    return B200 if precision in (Precision.NVFP4, Precision.MXFP4) else H100


@contextlib.contextmanager
def standing_in(device, **options):
    """Within this, CPU tensors count as being on `device`. Yields the `Module`, which takes the options."""
    module = Module(device, **options)
    spec = SimpleNamespace(build_and_load=module.load)
    replacements = {
        f"gen_cutlass_fused_moe_sm{device.arch}_module": lambda use_fast_build: spec,
        "get_compute_capability": lambda _: divmod(device.arch, 10),
        "device_support_pdl": lambda _: True,
        "is_cuda_version_at_least": lambda _: True,
        "torch": _TorchWithGpu(),
    }
    with (
        mock.patch.multiple(core, **replacements),
        mock.patch.object(prepare, "get_compute_capability", replacements["get_compute_capability"]),
        mock.patch.object(fused_moe, "interleave_moe_weights_for_sm90_mixed_gemm", _interleave_as_on_gpu),
        mock.patch.dict(os.environ, TRTLLM_DG_NVCC_COMPILER=sys.executable),  # only looked for, never run
        mock.patch.object(AutoTuner, "_instance", None),
        mock.patch.object(AutoTuner, "_profile_single_kernel", _profile),
        mock.patch.multiple(
            torch.cuda,
            is_current_stream_capturing=lambda: module.capturing,
            current_device=lambda: 0,
            get_device_name=lambda _: device.name,
        ),
        mock.patch("moe_autotune.core.environment.describe_device", lambda _: device),
    ):
        _forget_modules()
        try:
            yield module
        finally:
            _forget_modules()


def setup_for(device, **options):
    """A `setup` for tuning workers, which keeps the stand-in for the life of the process."""
    return functools.partial(_install, device, options)


def _install(device, options):
    module = _installed.enter_context(standing_in(device, **options))
    # The module's own clock, so that who wins does not depend on the load of the machine.
    clock = SimpleNamespace(perf_counter_ns=module.read_clock_ns)
    _installed.enter_context(mock.patch("moe_autotune.measure.timing.time", clock))


def _forget_modules():
    core.get_cutlass_fused_moe_module.cache_clear()
    executor_for.cache_clear()


def _profile(tuner, runner, inputs, tactic, *_, **kwargs):
    runner(inputs, tactic=tactic, gemm_idx=kwargs["gemm_idx"])
    return 1.0


class _OnGpu(torch.Tensor):
    is_cuda = True


def _interleave_as_on_gpu(weight, quant_type):
    interleaved = prepare.interleave_moe_weights_for_sm90_mixed_gemm(weight.as_subclass(_OnGpu), quant_type)
    return interleaved.as_subclass(torch.Tensor)


class _TorchWithGpu:
    """torch as the wrapper sees it: every device is a GPU, and selecting one does nothing."""

    cuda = SimpleNamespace(device=lambda _: contextlib.nullcontext(), current_device=lambda: 0)

    def device(self, *_):
        return torch.device("cuda", 0)

    def __getattr__(self, name):
        return getattr(torch, name)
