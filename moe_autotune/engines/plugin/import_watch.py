"""Changing a module once the engine has imported it. To import it sooner could start CUDA before a fork."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

Attach = Callable[[ModuleType], None]


def when_imported(name: str, attach: Attach) -> None:
    if name in sys.modules:
        attach(sys.modules[name])
    elif not any(isinstance(finder, _ImportWatch) and finder.name == name for finder in sys.meta_path):
        sys.meta_path.insert(0, _ImportWatch(name, attach))


class _ImportWatch:
    def __init__(self, name: str, attach: Attach) -> None:
        self.name = name
        self._attach = attach
        self._is_finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _execute(self, exec_module: Attach, module: ModuleType) -> None:
        exec_module(module)
        self._attach(module)
