"""Running code as soon as a library's module has been imported, without importing it."""

import collections
import importlib
import sys
from importlib.machinery import PathFinder

_waiting = collections.defaultdict(list)


def after_import(name, attach):
    """Call `attach` with the module of that name: now if it is imported already, and otherwise when it is."""
    if name in sys.modules:
        attach(sys.modules[name])
        return
    _waiting[name].append(attach)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def attach_after_import(name, part):
    """The same for the `attach` of a module in `stand_in`, which is imported only then."""
    after_import(name, lambda module: importlib.import_module(f"stand_in.{part}").attach(module))


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_attach(module):
            execute(module)
            for attach in _waiting[name]:
                attach(module)

        spec.loader.exec_module = execute_and_attach
        return spec
