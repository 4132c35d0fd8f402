"""Gives torch's real caching allocator an exact amount of a stand-in GPU, in a process that computes no values."""

import contextlib
import ctypes
import gc
import importlib
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from moe_autotune.core.environment import describe_device
from moe_autotune.core.units import MIB, round_up
from tests.flashinfer_stand_in import binding, core


def start_afresh(options):
    """An allocator that holds nothing, with these options."""
    core.get_cutlass_fused_moe_module.cache_clear()  # under block FP8, its runner remembers the largest batch
    gc.collect()
    gc.freeze()  # or each job would walk through all of the engines' modules again
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    # Libraries cache a few tiny tensors. More than their segments would give this job more room than it should have.
    assert torch.cuda.memory_reserved() <= 4 * MIB, torch.cuda.memory_summary()
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:False,{options}")


@contextlib.contextmanager
def only_free(size_bytes):
    """Take all but that much from the driver, where the allocator cannot see it or get it back."""
    runtime, ballast = ctypes.CDLL(None), ctypes.c_void_p()
    excess_bytes = torch.cuda.mem_get_info()[0] - size_bytes
    assert excess_bytes > 0, "the job is larger than the stand-in GPU"
    assert runtime.cudaMalloc(ctypes.byref(ballast), ctypes.c_size_t(excess_bytes)) == 0
    assert torch.cuda.mem_get_info()[0] <= size_bytes
    try:
        yield
    finally:
        runtime.cudaFree(ballast)


def runs_out(work):
    try:
        work()
    except torch.OutOfMemoryError:
        return True
    return False


def import_engines():
    """Now, since a failed optional import keeps its callers' frames, and with them a job's tensors."""
    importlib.import_module("vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe")
    # SGLang's settings import these for multimodal models. transformers must first find that they are absent.
    importlib.import_module("transformers.models.auto.processing_auto")
    for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional", "sentencepiece"):
        sys.modules.setdefault(name, mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None)))


def leave_out_kernels():
    """The engines' Triton kernels allocate nothing, so they are not built. FlashInfer's module is the tests' own."""

    class AllocatingRunner(binding._Runner):
        def run_moe(self, *arguments):
            super().run_moe(*arguments)
            call = self.module.calls.pop()
            if call.workspace is None:  # the compiled module takes one from torch's allocator, for this call
                sizes = (call.tokens, call.hidden, call.inter, call.experts * call.ep_size, call.ids.shape[1])
                self.most_rows = 0
                size_bytes = self.get_workspace_size(*sizes, call.tp_size, 0, call.ep_size, 0, False, call.activation)
                torch.empty(size_bytes, dtype=torch.uint8, device="cuda")

    run = JITFunction.run

    def run_only_ours(kernel, *arguments, **options):
        return run(kernel, *arguments, **options) if kernel.__module__.startswith("moe_autotune") else None

    JITFunction.run = run_only_ours
    torch.Tensor.copy_ = _unless_large(torch.Tensor.copy_)
    torch.Tensor.zero_ = _unless_large(torch.Tensor.zero_)
    _leave_out_sglangs_operators()
    sys.modules["flashinfer"].mxfp8_quantize = _mxfp8_results
    sys.modules["flashinfer"].block_scale_interleave = _interleaved
    binding._Runner = AllocatingRunner
    binding.Module.interleave_moe_weights_for_sm90_mixed_gemm = lambda *_: None  # its caller allocates the result
    spec = SimpleNamespace(build_and_load=lambda: binding.Module(describe_device("cuda"), computes=False))
    core.gen_cutlass_fused_moe_sm90_module = core.gen_cutlass_fused_moe_sm100_module = lambda *_: spec


def _interleaved(scales):
    """This and the next allocate what FlashInfer's functions return. Those need a compiler."""
    return scales.new_empty(round_up(len(scales), 128) * round_up(scales.shape[1], 4))


def _mxfp8_results(values, is_sf_swizzled_layout, **_):
    rows = round_up(len(values), 128) if is_sf_swizzled_layout else len(values)
    scales = values.new_empty(rows * values.shape[1] // 32, dtype=torch.uint8)
    return torch.empty_like(values, dtype=torch.float8_e4m3fn), scales


def _unless_large(write):
    """The stand-in really copies and clears, which would take as much host memory."""
    return lambda tensor, *rest: tensor if tensor.is_cuda and tensor.nbytes > 8 * MIB else write(tensor, *rest)


class _NoOperators(ModuleType):
    """Compiled operators that do nothing. Unlike a mock, this keeps no argument alive."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: None


def _leave_out_sglangs_operators():
    """They need nvcc, or a wheel for another torch. The Python round them makes every allocation."""
    sys.modules["sgl_kernel"] = _NoOperators("sgl_kernel")
    importlib.import_module("sglang.kernels.jit.utils").load_jit = lambda name, *_, **__: _NoOperators(str(name))
    layer = importlib.import_module("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe")
    layer._use_moe_sum_reduce_torch_compile = lambda _: False
