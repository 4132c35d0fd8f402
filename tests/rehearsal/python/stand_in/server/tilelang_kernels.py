"""TileLang's kernels, which DeepSeek-V4 and its heirs use, only take time. Their callers allocate the outputs."""

import sys
from importlib.machinery import ModuleSpec
from unittest import mock

from stand_in.work import launch


def attach():
    tilelang = mock.MagicMock(__spec__=ModuleSpec("tilelang", None), jit=_jit)
    sys.modules.setdefault("tilelang", tilelang)
    sys.modules.setdefault("tilelang.language", tilelang.language)


def _jit(function=None, **_):
    return _Kernel(function) if function else _jit


class _Kernel:
    def __init__(self, function):
        self.__name__, self.func = function.__name__, function

    def __call__(self, *_, **__):
        launch(f"tilelang.{self.__name__}")

    def compile(self, *_, **__):
        return self
