"""Where a whole SGLang reads a result back from the GPU, or goes round torch to reach the driver."""

import functools
import importlib.util
import os
import sys
from pathlib import Path

import torch

from stand_in.imports import after_import, attach_after_import
from stand_in.server import deep_gemm

SAMPLED_TOKEN = 7
_SETTINGS = {
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",  # that wheel is a stand-in
    # Or a server that fails waits a minute for these.
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",  # it would call each GEMM with every batch size
}


def attach(_sglang):
    os.environ.update(_SETTINGS)
    _borrow_deep_gemm()
    attach_after_import("sglang.kernels.jit.utils.compile.loader", "sglang_operators")
    after_import("cuda.bindings.runtime", _answer_for_the_runtime)
    after_import("cutlass.cute.experimental", _skip_compiling)
    after_import("sglang.srt.utils.device", _answer_for_nvidia_smi)
    after_import("sglang.srt.model_executor.model_runner", _compute_while_loading)
    after_import("sglang.srt.layers.sampler", _sample_one_token)


def _borrow_deep_gemm():
    """vLLM's copy takes the place of SGLang's wheel, without which SGLang would choose other kernels."""
    folder = Path(importlib.util.find_spec("vllm").origin).parent / "third_party" / "deep_gemm"
    spec = importlib.util.spec_from_file_location("deep_gemm", folder / "__init__.py")
    module = sys.modules["deep_gemm"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    deep_gemm.attach(module)


def _answer_for_the_runtime(runtime):
    """NVIDIA's Python bindings have a CUDA runtime of their own linked in, which only a real driver can start."""
    success, status = runtime.cudaError_t.cudaSuccess, runtime.cudaStreamCaptureStatus

    def capture_info(stream):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            is_capturing = torch.cuda.is_current_stream_capturing()
        return success, status(int(is_capturing)), None

    runtime.cudaStreamGetCaptureInfo = capture_info
    runtime.cudaGraphUpload = lambda *_: (success,)


def _skip_compiling(experimental):
    """On Blackwell its dense layers run kernels that this second compiler of CuTe-DSL builds."""
    experimental.compile = lambda *args, **options: sys.modules["cutlass.cute"].compile(*args, **options)


def _answer_for_nvidia_smi(device):
    """It would describe a real GPU, if there is one."""

    def total_mib():
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total / 2**20

    device.get_nvgpu_memory_capacity = total_mib


def _compute_while_loading(model_runner):
    """Loading reads small tensors back, such as scales and the map of experts."""
    from stand_in.torch_operators import with_values

    load = model_runner.ModelRunner.load_model

    @functools.wraps(load)
    def load_with_values(runner):
        with with_values():
            return load(runner)

    model_runner.ModelRunner.load_model = load_with_values


def _sample_one_token(sampler):
    """Each request gets the same token, since the sampler's kernels wrote none."""
    sample = sampler.Sampler.forward

    @functools.wraps(sample)
    def sample_fixed_token(*args, **options):
        ids = sample(*args, **options)
        return ids.copy_(torch.full_like(ids, SAMPLED_TOKEN, device="cpu"))  # a copy really happens

    sampler.Sampler.forward = sample_fixed_token
