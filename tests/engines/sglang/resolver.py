"""SGLang's own resolution of a command's arguments, in any release that is first on the path. It needs no GPU."""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import importlib.abc
import io
import logging
import os
import pickle
import sys
import traceback
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch
import transformers

# Compiled kernels and optional libraries, which settle no argument.
_ABSENT = (
    *("sgl_kernel", "deep_gemm", "deep_ep", "triton_kernels", "flashinfer", "vllm", "cutlass", "tilelang", "torchao"),
    *("IPython", "outlines", "decord", "torchcodec", "flash_attn", "quack", "openai_harmony", "kernels", "humming"),
    *("torchvision", "orjson", "openai", "fastapi", "starlette", "uvicorn", "sentencepiece", "gguf", "setproctitle"),
    *("partial_json_parser", "tiktoken", "soundfile", "scipy", "interegular"),
    "sglang.srt.entrypoints.openai.protocol",
)
_DEVICE_MODULES = ("sglang.srt.utils.common", "sglang.srt.utils.device", "sglang.srt.platforms")
_FIELDS = (
    *("mem_fraction_static", "chunked_prefill_size", "page_size", "moe_runner_backend", "attention_backend"),
    *("kv_cache_dtype", "max_running_requests", "disable_shared_experts_fusion"),
)


class _AbsentModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        is_absent = name in _ABSENT or name.partition(".")[0] in _ABSENT
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __path__=[], __name__=spec.name, __version__="99.0.0", __file__="")

    def exec_module(self, module):
        pass


class Resolver:
    """One for a process, whose torch it makes claim a GPU."""

    def __init__(self):
        self._gpu = SimpleNamespace(arch=90, memory_mib=80 * 1024)
        _let_old_releases_import()
        self._claim_a_gpu()
        msgspec.structs.fields = functools.cache(msgspec.structs.fields)  # or it takes a third of the time
        self._module = importlib.import_module("sglang.srt.server_args")
        self.parser = argparse.ArgumentParser()
        self._module.ServerArgs.add_cli_args(self.parser)
        logging.disable(logging.CRITICAL)

    def has_flag(self, flag):
        return flag in self.parser._option_string_actions

    def choices(self, flag):
        return list(self.parser._option_string_actions[flag].choices)

    def resolve(self, words, arch, memory_mib, variables=()):
        """What the release makes of the words, or under `refused` the error that stops it."""
        self._change_gpu(arch, memory_mib)
        with mock.patch.dict(os.environ, variables), contextlib.redirect_stderr(io.StringIO()) as errors:
            try:
                return self._resolve([str(word) for word in words])
            except SystemExit:
                return {"refused": errors.getvalue().partition(": error: ")[2].strip()[:200]}
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                return {"refused": f"{type(error).__name__}: {error}"[:200], "at": f"{place.filename}:{place.lineno}"}

    def _resolve(self, words):
        if context := sys.modules.get("sglang.srt.runtime_context"):
            getattr(context, "reset_context", lambda: None)()
        arguments = self._module.ServerArgs.from_cli_args(self.parser.parse_args(words))
        getattr(arguments, "resolve_once", lambda: None)()
        arguments.check_server_args()
        values = arguments.resolved_dict() if hasattr(arguments, "resolved_dict") else vars(arguments)
        return {name: values.get(name) for name in _FIELDS} | _graphs(values)

    def _change_gpu(self, arch, memory_mib):
        if arch != self._gpu.arch:
            for cache in _caches_of_the_gpu(len(sys.modules)):
                cache.cache_clear()
        self._gpu.arch, self._gpu.memory_mib = arch, memory_mib
        for name in _DEVICE_MODULES:
            if hasattr(module := sys.modules.get(name), "get_nvgpu_memory_capacity"):
                module.get_nvgpu_memory_capacity = lambda: self._gpu.memory_mib

    def _claim_a_gpu(self):
        def properties(*_):
            major, minor = divmod(self._gpu.arch, 10)
            sizes = {"total_memory": self._gpu.memory_mib * 2**20, "multi_processor_count": 132}
            return mock.MagicMock(major=major, minor=minor, **sizes)

        torch.version.cuda = "13.0"
        torch.cuda.is_available = lambda: True
        torch.cuda.device_count = lambda: 8
        torch.cuda.current_device = lambda: 0
        torch.cuda.get_device_capability = lambda *_, **__: divmod(self._gpu.arch, 10)
        torch.cuda.get_device_name = lambda *_, **__: "NVIDIA GPU"
        torch.cuda.get_device_properties = properties


@functools.lru_cache(maxsize=1)
def _caches_of_the_gpu(_num_modules):
    """The memos in which a release keeps what kind of GPU it has. They are sought again after each import."""
    modules = [module for name, module in sys.modules.items() if name.startswith(_DEVICE_MODULES)]
    return {each for module in modules for each in vars(module).values() if type(each) is type(_caches_of_the_gpu)}


def _let_old_releases_import():
    """They register configs that a later transformers has of its own, and read sizes that it keeps for each layer."""
    importlib.import_module("transformers.models.auto.processing_auto")  # which must first see what is really there
    sys.meta_path.insert(0, _AbsentModules())
    sys.modules.setdefault("dill", pickle)
    transformers.PreTrainedConfig.allow_global_per_layer_attribute_access = True
    register = transformers.AutoConfig.register
    transformers.AutoConfig.register = lambda name, config, exist_ok=True: register(name, config, exist_ok=True)


def _graphs(values):
    """The largest graph of each phase, or 0 where it has none."""
    if not (phases := values.get("cuda_graph_config")):
        has_prefill = not (values["disable_piecewise_cuda_graph"] or values["disable_cuda_graph"])
        return {
            "graph_seqs": 0 if values["disable_cuda_graph"] else values["cuda_graph_max_bs"],
            "graph_tokens": values["piecewise_cuda_graph_max_tokens"] if has_prefill else 0,
        }
    phases = phases if isinstance(phases, dict) else dataclasses.asdict(phases)
    decode, prefill = phases["decode"], phases["prefill"]
    return {
        "graph_seqs": 0 if decode["backend"] == "disabled" else decode["max_bs"],
        "graph_tokens": 0 if prefill["backend"] == "disabled" else prefill["max_bs"],
    }
