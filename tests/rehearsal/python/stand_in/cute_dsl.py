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


def attach(cute):
    cute.compile = _Compiler()
    after_import("cutlass.utils", _answer_for_the_hardware)
    after_import("flashinfer.fused_moe.cute_dsl.moe_utils", _skip_the_download)
    after_import("flashinfer.fused_moe.cute_dsl.sm90_tuner", _offer_few_tactics)
    # vLLM imports this library of CuTe-DSL kernels wherever it finds the DSL.
    for name in ("quack", "quack.compile_utils"):
        sys.modules.setdefault(name, mock.MagicMock(__spec__=ModuleSpec(name, None)))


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


def _skip_the_download(moe_utils):
    moe_utils._get_moe_utils_module = lambda: IdleModule("moe_utils")


def _offer_few_tactics(tuner):
    """Only to save time."""
    runner = tuner.CuteDslFusedMoESm90Runner
    valid_tactics = runner.get_valid_tactics
    runner.get_valid_tactics = lambda *args, **options: valid_tactics(*args, **options)[:_TACTIC_COUNT]
