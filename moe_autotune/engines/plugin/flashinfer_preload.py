"""Gives FlashInfer's tuner, inside an engine, the entries that an export holds.

The tuner then times only what it lacks. The engines' own files cannot do this on several GPUs: their names hash the
server's whole config, and vLLM tunes no operator at all once it finds one.
"""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from moe_autotune.core.variables import ENTRIES_SUBFOLDER
from moe_autotune.engines.plugin.import_watch import when_imported
from moe_autotune.engines.plugin.log import Log

_TUNER_MODULE = "flashinfer.autotuner"
# `load_configs` replaces these, which other operators keep beside their entries.
_KEPT_STATE = ("_namespaced_records", "_dirty_namespaces")


def preload_entries(export: str, log: Log) -> None:
    when_imported(_TUNER_MODULE, functools.partial(_attach, export=export, log=log))


def entries_digest(export: str) -> str:
    entries = hashlib.sha256()
    with contextlib.suppress(OSError, RuntimeError):  # loading them says why
        for path in _entry_files(export):
            entries.update(path.read_bytes())
    return entries.hexdigest()[:12]


def _entry_files(export: str) -> list[Path]:
    return sorted(Path(export, ENTRIES_SUBFOLDER).expanduser().glob("[!.]*.json"))


def _attach(module: ModuleType, export: str, log: Log) -> None:
    try:
        tuner_class = module.AutoTuner
        if not hasattr(tuner_class, "_moe_autotune_preload"):
            tuner_class._moe_autotune_preload = _Preload(tuner_class, export, log)
    except AttributeError as error:  # whatever has changed, the server must still start
        log.warning(f"moe-autotune does not know this FlashInfer's tuner ({error}), so it will tune for itself.")


class _Preload:
    """Loads before the first choice, when the GPU is known, and again whenever the engine loads or clears entries."""

    def __init__(self, tuner_class: Any, export: str, log: Log) -> None:
        self._export = export
        self._log = log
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
        folder = Path(self._export, ENTRIES_SUBFOLDER)
        try:
            with _keeping_state(tuner):
                loaded = [self._load_configs(tuner, str(path)) is not False for path in _entry_files(self._export)]
        except Exception as error:  # a damaged file must cost only its tactics
            self._log.warning(f"moe-autotune cannot read {folder} ({error}), so FlashInfer will tune for itself.")
            return
        if any(loaded):
            self._log.info(f"moe-autotune gave FlashInfer the entries in {folder}.")
        else:
            self._log.warning(f"{folder} has no entries for this GPU and FlashInfer, which will tune for itself.")


@contextlib.contextmanager
def _keeping_state(tuner: Any) -> Iterator[None]:
    kept = {name: getattr(tuner, name).copy() for name in _KEPT_STATE if hasattr(tuner, name)}
    try:
        yield
    finally:
        for name, value in kept.items():
            setattr(tuner, name, value)
