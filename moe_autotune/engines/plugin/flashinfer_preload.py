"""The plugin that gives FlashInfer's tuner, inside vLLM or SGLang, the entries that an export holds.

The tuner then times only what it lacks. The engines' own files cannot do this on several GPUs: their names hash the
server's whole config, and vLLM tunes no operator at all once it finds one.
"""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from moe_autotune.core.variables import ENTRIES_VARIABLE
from moe_autotune.engines.vllm.plugin.keys import AUTOTUNE_FILES, salt_key

Attach = Callable[[ModuleType], None]

ENTRIES_SUBFOLDER = "flashinfer_entries"

_TUNER_MODULE = "flashinfer.autotuner"
# `load_configs` replaces these, which other operators keep beside their entries.
_KEPT_STATE = ("_namespaced_records", "_dirty_namespaces")
_logger = logging.getLogger("moe_autotune")


def register() -> None:
    """The engines' entry point. It imports nothing, because importing FlashInfer can start CUDA before a fork."""
    if not os.environ.get(ENTRIES_VARIABLE, "").strip():
        return
    _when_imported(_TUNER_MODULE, _attach)
    _when_imported(AUTOTUNE_FILES, _salt_autotune_files)


def _when_imported(name: str, attach: Attach) -> None:
    if name in sys.modules:
        attach(sys.modules[name])
    elif not any(isinstance(finder, _ImportWatch) and finder.name == name for finder in sys.meta_path):
        sys.meta_path.insert(0, _ImportWatch(name, attach))


class _ImportWatch:
    """Attaches to a module as soon as the engine has imported it."""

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


def _salt_autotune_files(module: ModuleType) -> None:
    entries = hashlib.sha256()
    with contextlib.suppress(OSError, RuntimeError):  # loading them says why
        for path in _entry_files():
            entries.update(path.read_bytes())
    try:
        salt_key(module, entries.hexdigest()[:12])
    except AttributeError as error:
        _logger.warning("moe-autotune does not know this vLLM's autotune files (%s). Delete them to roll back.", error)


def _entries_folder() -> Path:
    return Path(os.environ.get(ENTRIES_VARIABLE, "").strip(), ENTRIES_SUBFOLDER)


def _entry_files() -> list[Path]:
    return sorted(_entries_folder().expanduser().glob("[!.]*.json"))


def _attach(module: ModuleType) -> None:
    try:
        tuner_class = module.AutoTuner
        if not hasattr(tuner_class, "_moe_autotune_preload"):
            tuner_class._moe_autotune_preload = _Preload(tuner_class)
    except AttributeError as error:  # whatever has changed, the server must still start
        _logger.warning("moe-autotune does not know this FlashInfer's tuner (%s), so it will tune for itself.", error)


class _Preload:
    """Loads before the first choice, when the GPU is known, and again whenever the engine loads or clears entries."""

    def __init__(self, tuner_class: Any) -> None:
        self._is_due = True
        self._load_configs = tuner_class.load_configs
        choose_one, clear_cache = tuner_class.choose_one, tuner_class.clear_cache
        tuner_class.choose_one = self._after_loading(choose_one)
        tuner_class.load_configs = self._making_due(self._load_configs)
        tuner_class.clear_cache = self._making_due(clear_cache)
        # On one GPU, SGLang captures its decode graphs in a context that would hide all entries from files.
        tuner_class._isolate_legacy_configs = False

    def _after_loading(self, method: Any) -> Any:
        @functools.wraps(method)
        def call(tuner: Any, *args: Any, **options: Any) -> Any:
            if self._is_due:
                self._is_due = False
                self._load(tuner)
            return method(tuner, *args, **options)

        return call

    def _making_due(self, method: Any) -> Any:
        @functools.wraps(method)
        def call(*args: Any, **options: Any) -> Any:
            self._is_due = True
            return method(*args, **options)

        return call

    def _load(self, tuner: Any) -> None:
        folder = _entries_folder()
        try:
            with _keeping_state(tuner):
                loaded = [path for path in _entry_files() if self._load_configs(tuner, str(path)) is not False]
        except Exception as error:  # a damaged file must cost only its tactics
            _logger.warning("moe-autotune cannot read %s (%s), so FlashInfer will tune for itself.", folder, error)
            return
        if not loaded:
            _logger.warning("%s has no entries for this GPU and FlashInfer, which will tune for itself.", folder)


@contextlib.contextmanager
def _keeping_state(tuner: Any) -> Iterator[None]:
    kept = {name: getattr(tuner, name).copy() for name in _KEPT_STATE if hasattr(tuner, name)}
    try:
        yield
    finally:
        for name, value in kept.items():
            setattr(tuner, name, value)
