"""Has vLLM's selection code see a GPU of our choice, and every kernel's library, while a block lasts."""

import contextlib
import importlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

_FUSED_MOE = "vllm.model_executor.layers.fused_moe"
_EXPERTS_MODULES = (
    *("triton_moe", "fused_batched_moe", "flashinfer_cutlass_moe", "flashinfer_cutedsl_moe", "cutlass_moe"),
    *("flashinfer_cutedsl_sm90_moe", "flashinfer_cutedsl_batched_moe", "deep_gemm_moe", "batched_deep_gemm_moe"),
    *("trtllm_bf16_moe", "trtllm_fp8_moe", "trtllm_nvfp4_moe", "trtllm_mxfp4_moe", "trtllm_mxint4_moe"),
    *("trtllm_lora_moe", "marlin_moe", "gpt_oss_triton_kernels_moe", "fused_humming_moe"),
    *("triton_cutlass_moe", "triton_deep_gemm_moe", "nvfp4_emulation_moe", "ocp_mx_emulation_moe"),
    *("int4_emulation_moe", "rocm_aiter_moe", "xpu_moe", "cpu_moe", "rdna3_moe", "rdna3_int4_int8_moe"),
)


def experts_modules():
    """Those that the installed release has."""
    names = (f"{_FUSED_MOE}.experts.{name}" for name in _EXPERTS_MODULES)
    return [importlib.import_module(name) for name in names if importlib.util.find_spec(name)]


@contextlib.contextmanager
def seen_as(arch):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability, PlatformEnum

    # What is first imported within the block is forgotten after it.
    for name in ("unquantized", "fp8", "nvfp4", "mxfp4", "int_wna16"):
        importlib.import_module(f"{_FUSED_MOE}.oracle.{name}")
    modules = experts_modules()
    platform = {
        "_enum": PlatformEnum.CUDA,
        "get_device_capability": classmethod(lambda cls, device_id=0: DeviceCapability(*divmod(arch, 10))),
        "num_compute_units": classmethod(lambda cls, device_id=0: 132),
        "supports_fp8": classmethod(lambda cls: arch >= 89),
    }
    by_gpu = {
        "is_deep_gemm_supported": arch >= 90,
        "cutlass_group_gemm_supported": 90 <= arch < 110,
        "is_flashinfer_mxint4_moe_available": False,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(type(current_platform), **platform))
        for module in modules:
            installed = [name for name in vars(module) if name.startswith(("has_flashinfer", "has_hum", "has_triton"))]
            for name, answer in {**dict.fromkeys(installed, True), **by_gpu}.items():
                if hasattr(module, name):
                    stack.enter_context(mock.patch.object(module, name, lambda answer=answer: answer))
        has_mxfp4 = mock.Mock(return_value=100 <= arch < 110)
        stack.enter_context(mock.patch("vllm._custom_ops.mxfp4_experts_quant_supported", has_mxfp4, create=True))
        stack.enter_context(mock.patch.dict(sys.modules, _humming_types()))
        yield


def _humming_types():
    """Humming is not installed, and its classes take only the names of their GEMMs from it."""
    names = ("indexed", "grouped_contiguous", "grouped_masked")
    types = SimpleNamespace(**{name.upper(): SimpleNamespace(value=name) for name in names})
    return {"vllm.utils.humming": SimpleNamespace(GemmType=types)}
