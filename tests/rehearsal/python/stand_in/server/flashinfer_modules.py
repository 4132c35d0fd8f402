"""FlashInfer's Python and its tuner run as they are, over modules whose kernels only take time."""

import functools
import re
import sys
from types import SimpleNamespace

import torch

from stand_in import flashinfer_module, flashinfer_trtllm
from stand_in.idle_module import IdleModule
from stand_in.work import launch

_CUTLASS_MODULES = {"fused_moe_90", "fused_moe_100"}
# These read downloaded headers as soon as they describe their build.
_DOWNLOADING = re.compile(r"gen_.*(trtllm|moe_utils).*_module")


def attach(flashinfer):
    flashinfer.jit.core.JitSpec.build_and_load = _load
    for name, module in list(sys.modules.items()):
        if name.startswith("flashinfer."):
            _skip_downloads(module)
    trtllm_moe = flashinfer_trtllm.Module(others=IdleModule("trtllm_moe"))
    flashinfer.fused_moe.core.gen_trtllm_gen_fused_moe_sm100_module = functools.partial(_describe_build, trtllm_moe)


def _load(spec):
    return _cutlass_module() if spec.name in _CUTLASS_MODULES else IdleModule(spec.name)


def _skip_downloads(module):
    for name in filter(_DOWNLOADING.fullmatch, list(vars(module))):
        setattr(module, name, functools.partial(_describe_build, IdleModule(name)))
    if "setup_cubin_loader" in vars(module):
        module.setup_cubin_loader = lambda *_: None


def _describe_build(module, /, *_, **__):
    return SimpleNamespace(build_and_load=lambda: module, get_library_path=str, get_library_paths=list)


@functools.cache
def _cutlass_module():
    """It checks each call. Its workspace has the size that our own formula gives."""
    from moe_autotune.core.environment import describe_device

    binding = flashinfer_module.import_binding()
    check = binding._Runner.run_moe

    def check_and_launch(runner, *arguments):
        check(runner, *arguments)
        call = runner.module.calls.pop()
        if call.workspace is None:  # the C++ then allocates one for the call
            torch.empty(runner.needed_bytes(call), dtype=torch.uint8, device="cuda")
        settings = {
            "tokens": call.tokens,
            "tactic": list(call.profile_ids),
            "has_workspace": call.workspace is not None,
        }
        launch("cutlass_fused_moe", flashinfer_module.duration_us(call), **settings)

    binding._Runner.run_moe = check_and_launch
    binding.Module.interleave_moe_weights_for_sm90_mixed_gemm = lambda *_: None
    return binding.Module(describe_device("cuda"), computes=False)
