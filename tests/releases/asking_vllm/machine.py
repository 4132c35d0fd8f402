"""Lets any release of vLLM believe, on a CPU, that it runs in its own image on an NVIDIA GPU of our choice.

Only its questions about the GPU and about installed libraries are answered for it. That changes a process for good.
"""

import enum
import functools
import importlib
import importlib.util
import logging
import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

from moe_autotune.core.units import GIB

ARCHS = ("75", "80", "86", "89", "90", "100", "103", "120", "121")
# Compiled modules, libraries that its image has, and its chat API. None of them takes part in a choice.
_MOCKED = (
    *("vllm._C", "vllm._moe_C", "vllm._flashmla", "vllm._qutlass", "vllm.vllm_flash_attn._vllm_fa"),
    *("vllm.third_party.deep_gemm", "vllm.third_party.triton_kernels", "vllm.vllm_flash_attn.cute"),
    *("flashinfer", "deep_gemm", "deep_ep", "humming", "triton_kernels", "tokenspeed_mla", "cutlass", "quack"),
    *("vllm.parser", "vllm.entrypoints.chat_utils"),
)
_MOCKED_IF_ABSENT = (
    *("mistral_common", "partial_json_parser", "ijson", "mcp", "anthropic", "uvicorn", "watchfiles", "fastapi"),
    *("starlette", "openai", "openai_harmony", "setproctitle", "cv2", "diskcache", "depyf", "tiktoken", "gguf"),
    *("torchvision", "numba", "sentencepiece"),
)
_INSTALLED = ("has_deep_gemm", "has_triton_kernels", "has_humming", "has_deep_ep")
# Of Humming, vLLM reads the names of its GEMMs, and patches a class.
_HUMMING = {
    "GemmType": enum.StrEnum("GemmType", ("INDEXED", "GROUPED_CONTIGUOUS", "GROUPED_MASKED")),
    "DeviceInfo": type("DeviceInfo", (), {}),
}

gpu = SimpleNamespace(arch=90, name="NVIDIA H100", memory_bytes=80 * GIB)
variables = {}


class _Mocks:
    """An import hook."""

    def __init__(self):
        self._absent = {name for name in _MOCKED_IF_ABSENT if not importlib.util.find_spec(name)}

    def find_spec(self, name, path=None, target=None):
        is_mocked = name.startswith(_MOCKED) or name.partition(".")[0] in self._absent
        return ModuleSpec(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __name__=spec.name, __version__="99.0", __file__="", **_HUMMING)

    def exec_module(self, module):
        pass


@functools.cache
def start():
    os.environ.update(VLLM_PLUGINS="", HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    import torch
    import transformers.utils.import_utils  # noqa: F401  It must not take the mocks for libraries.

    sys.meta_path.insert(0, _Mocks())
    import vllm.platforms
    from vllm.platforms import cuda, interface

    class Platform(cuda.CudaPlatformBase):
        get_device_capability = classmethod(lambda cls, device_id=0: interface.DeviceCapability(*divmod(gpu.arch, 10)))
        get_device_name = classmethod(lambda cls, device_id=0: gpu.name)
        get_device_total_memory = classmethod(lambda cls, device_id=0: gpu.memory_bytes)
        get_cpu_architecture = classmethod(lambda cls: interface.CpuArchEnum.X86)
        is_fully_connected = classmethod(lambda cls, device_ids: True)
        num_compute_units = classmethod(lambda cls, device_id=0: 132)
        device_count = classmethod(lambda cls: 8)

    vllm.platforms._current_platform = Platform()
    torch.cuda.get_device_capability = lambda device=None: divmod(gpu.arch, 10)
    torch.version.cuda = "13.0"
    _answer("vllm.utils.import_utils", lambda name: name.startswith(_INSTALLED))
    _answer("vllm.utils.flashinfer", lambda name: name.startswith(("has_flashinfer", "has_nvidia_artifactory")))
    _answer_for_operators(importlib.import_module("vllm._custom_ops"))
    # Some releases fail to print an int4 scheme as they say why a class does not take it.
    importlib.import_module(
        "vllm.model_executor.layers.quantization.utils.quant_utils"
    ).QuantKey.__str__ = object.__repr__
    # The real one imports compiler passes, which look up compiled operators.
    importlib.import_module("vllm.config").PassConfig.default_fi_allreduce_fusion_max_size_mb = staticmethod(dict)


def _answer(module_name, is_installed):
    module = importlib.import_module(module_name)
    for name in filter(is_installed, list(vars(module))):
        setattr(module, name, lambda *args, **kwargs: True)


def _answer_for_operators(operators):
    """What its C++ says, in a wheel built for CUDA 13 (`csrc/quantization/w8a8/cutlass/scaled_mm_entry.cu`)."""
    operators.cutlass_scaled_mm_supports_fp8 = lambda arch: arch >= 89
    operators.cutlass_scaled_mm_supports_block_fp8 = lambda arch: arch >= 90
    operators.cutlass_scaled_mm_supports_fp4 = lambda arch: arch >= 100
    operators.cutlass_group_gemm_supported = lambda arch: 90 <= arch < 110
    operators.mxfp4_experts_quant_supported = lambda arch: 100 <= arch < 110


def use_gpu(arch, name="NVIDIA GPU", memory_bytes=80 * GIB):
    if (int(arch), name, memory_bytes) != (gpu.arch, gpu.name, gpu.memory_bytes):
        gpu.arch, gpu.name, gpu.memory_bytes = int(arch), name, memory_bytes
        forget()


def forget():
    """vLLM remembers what it has found out about the GPU and its variables."""
    for cached in _caches(len(sys.modules)):
        cached.cache_clear()


@functools.lru_cache(1)
def _caches(modules):
    owners = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("vllm.")]
    found = {id(each): each for owner in owners for each in owner.values() if type(each) is type(_caches)}
    return list(found.values())


def use_variables(values):
    """These, and none of those that were given before."""
    if values != variables:
        for name in variables:
            del os.environ[name]
        variables.clear()
        variables.update(values)
        os.environ.update(values)
        forget()
