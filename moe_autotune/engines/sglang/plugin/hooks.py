"""Where the plugin enters SGLang. Each seam is checked first, and one that has changed is left as it is."""

import pkgutil
from collections.abc import Callable
from typing import Any

from moe_autotune.core.variables import KERNELS_SUBFOLDER, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines import sglang
from moe_autotune.engines.plugin.log import Log
from moe_autotune.engines.plugin.own_kernels import OwnKernels
from moe_autotune.engines.plugin.request import read_bound, read_caches
from moe_autotune.engines.plugin.seams import why_unusable
from moe_autotune.engines.plugin.start import read_variable
from moe_autotune.engines.sglang.plugin import kernels as sglang_kernels
from moe_autotune.engines.sglang.plugin import pieces as sglang_pieces

Function = Callable[..., Any]


def install(log: Log) -> None:
    if bound := read_bound(log):
        _hook(sglang_pieces.TARGET, lambda target: sglang_pieces.make_hook(target, bound, log), WORKSPACE_VARIABLE, log)
    if source := read_variable(KERNELS_VARIABLE):
        caches = read_caches(KERNELS_VARIABLE, source, KERNELS_SUBFOLDER, log)
        kernels = OwnKernels(caches, sglang.ENGINE, log)
        _hook(sglang_kernels.TARGET, lambda target: sglang_kernels.make_hook(target, kernels), KERNELS_VARIABLE, log)
        _hook(sglang_kernels.LAYER_TARGET, lambda _: sglang_kernels.keep_input, KERNELS_VARIABLE, log)


def _hook(target: str, make_hook: Callable[[Function], Function], variable: str, log: Log) -> None:
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        hook = make_hook(pkgutil.resolve_name(target))
        HookRegistry.register(target, hook, HookType.AROUND)
    except Exception as error:  # whatever has changed, the server must still start
        log.warning(f"moe-autotune is off for {variable}, because {why_unusable(sglang.ENGINE, error)}.")
