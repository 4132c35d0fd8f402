"""The variables, flags and advice that make an export of CUTLASS tactics take effect."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from moe_autotune.backends.flashinfer_cutlass.call_forms import BACKEND
from moe_autotune.cache import TacticCache
from moe_autotune.core.formats import Precision
from moe_autotune.core.variables import CACHE_VARIABLE
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.engine import Engine
from moe_autotune.export.flashinfer_files import FILE_NAME, STORE_NAME
from moe_autotune.export.flashinfer_keys import cutlass_use, finalize_forms
from moe_autotune.server.change import Change


class Written(NamedTuple):
    caches: Sequence[TacticCache]
    folder: Path
    has_store: bool
    is_merged: bool  # into the engine's own files

    @property
    def is_unfused(self) -> bool:
        return False in finalize_forms(self.caches)


def switches(engine: str, written: Written) -> tuple[Change, list[str]]:
    """What to change, and what to say of it."""
    if engine in ENGINES:
        return _for_engine(ENGINES[engine], written)
    variables = {}
    advice = [f"Call under flashinfer.autotune(False, cache={str(written.folder / FILE_NAME)!r})."]
    if written.has_store:
        variables[str(cutlass_use(engine).store_variable)] = str(written.folder / STORE_NAME)
        advice.append("Or set the variable and call under flashinfer.autotune_v2(mode='replay').")
    if written.is_unfused:
        advice.append("Pass use_fused_finalize=False, as these tactics were tuned.")
    return Change(variables=variables), advice


def _for_engine(engine: Engine, written: Written) -> tuple[Change, list[str]]:
    use = engine.cutlass
    change, advice = engine.naming(BACKEND), []
    mxfp4_devices = [cache.environment.device for cache in written.caches if cache.problem.precision is Precision.MXFP4]
    if use.mxfp4_change and any(device.has_fp4 for device in mxfp4_devices):
        change |= use.mxfp4_change
    if use.fused_finalize_variable:
        change |= Change(variables={use.fused_finalize_variable: "0" if written.is_unfused else "1"})
        if not written.is_unfused:
            advice.append(
                f"These tactics need fused finalize, whose results vary between runs. To keep {engine.title}'s "
                f"default, tune again for {engine.title}, without {use.fused_finalize_variable}."
            )
    if written.is_merged:
        return change, advice
    if engine.has_cutlass_plugin:
        plugin, plugin_advice = _for_plugin(engine, written)
        return change | plugin, advice + plugin_advice
    advice.append(
        f"Not in effect yet: {engine.title} names its store after a hash of its settings. Start it once with "
        f"these settings, then export again with --merge-into {use.store_folder}."
    )
    return change, advice


def _for_plugin(engine: Engine, written: Written) -> tuple[Change, list[str]]:
    title, store_variable = engine.title, engine.cutlass.store_variable
    variables = {CACHE_VARIABLE: str(written.folder)}
    advice = [f"{CACHE_VARIABLE} turns on the plugin, so install moe-autotune beside {title} on every node."]
    is_on_one_gpu = all(cache.problem.tp_size == cache.problem.ep_size == 1 for cache in written.caches)
    if store_variable and written.has_store and is_on_one_gpu and not written.is_unfused:
        variables[store_variable] = str(written.folder / STORE_NAME)
    advice.append(f"Never put {FILE_NAME} in place of {title}'s own file: it would then tune no other operator.")
    return Change(settings={"uses_plugin": True}, variables=variables), advice
