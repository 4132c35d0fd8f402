"""The Python around CuTe-DSL's kernels runs as it is. They are not compiled, and only take time."""

import itertools
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import torch

from stand_in.idle_module import IdleModule
from stand_in.imports import after_import
from stand_in.work import launch, luck

_LEAST_US = 2000  # slower than the other kernels' made-up times, so that a comparison has something to advise
_TACTIC_COUNT = 2
_QUACK_PARTS = ("activation", "compile_utils", "cute_dsl_utils", "sm90_utils")


def attach(cute):
    cute.compile = _Compiler()
    after_import("cutlass.utils", _answer_for_the_hardware)
    after_import("flashinfer.fused_moe.cute_dsl.moe_utils", _skip_the_download)
    after_import("flashinfer.fused_moe.cute_dsl.sm90_tuner", _offer_few_tactics)
    # vLLM imports this library of CuTe-DSL kernels wherever it finds the DSL.
    for name in ("quack", *(f"quack.{part}" for part in _QUACK_PARTS)):
        sys.modules.setdefault(name, mock.MagicMock(__spec__=ModuleSpec(name, None), ParamsBase=object))
    after_import("vllm.vllm_flash_attn.cute.interface", _only_allocate_attention)


class _Compiler:
    def __init__(self):
        self._numbers = itertools.count()

    def __getitem__(self, options):
        return self

    def __call__(self, kernel, *_, **__):
        name = f"cute.{getattr(kernel, '__qualname__', type(kernel).__name__)}"
        duration_us = _LEAST_US * (1 + luck(next(self._numbers)) / 2)
        return lambda *_, **__: launch(name, duration_us)


def _answer_for_the_hardware(utils):
    """The real class compiles a kernel to ask about."""

    def most_active_clusters(_, cluster_size, *__, **___):
        return torch.cuda.get_device_properties().multi_processor_count // cluster_size

    utils.HardwareInfo.__init__ = lambda *_, **__: None
    utils.HardwareInfo.get_max_active_clusters = most_active_clusters


def _only_allocate_attention(interface):
    """FlashAttention 4, which works out its tiles with that library."""

    def attend(queries, keys, values, *_, out=None, return_lse=False, **__):
        launch("flash_attention_4")
        if out is None:
            out = queries.new_empty(*queries.shape[:-1], values.shape[-1])
        sums = queries.new_empty(queries.shape[-2], len(queries), dtype=torch.float32) if return_lse else None
        return out, sums, None, None, None

    interface._flash_attn_fwd = attend


def _skip_the_download(moe_utils):
    moe_utils._get_moe_utils_module = lambda: IdleModule("moe_utils")


def _offer_few_tactics(tuner):
    """Only to save time."""
    runner = tuner.CuteDslFusedMoESm90Runner
    valid_tactics = runner.get_valid_tactics
    runner.get_valid_tactics = lambda *args, **options: valid_tactics(*args, **options)[:_TACTIC_COUNT]
