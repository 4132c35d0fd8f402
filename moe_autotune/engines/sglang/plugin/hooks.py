"""Where the plugin enters SGLang. Each seam is checked first, and one that has changed is left as it is."""

import pkgutil
from collections.abc import Callable
from typing import Any

from moe_autotune.core.variables import KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines.plugin.log import Log
from moe_autotune.engines.plugin.own_kernels import OwnKernels
from moe_autotune.engines.plugin.request import read_bound
from moe_autotune.engines.plugin.start import read_variable
from moe_autotune.engines.sglang.plugin import kernels, pieces


def install(log: Log) -> None:
    if bound := read_bound(log):
        with log.unless_changed(WORKSPACE_VARIABLE):
            _hook(pieces.TARGET, lambda target: pieces.make_hook(target, bound, log))
    if source := read_variable(KERNELS_VARIABLE):
        ours = OwnKernels(source, log)
        with log.unless_changed(KERNELS_VARIABLE):
            _hook(kernels.TARGET, lambda target: kernels.make_hook(target, ours))
            _hook(kernels.LAYER_TARGET, lambda _: kernels.keep_input)


def _hook(target: str, make_hook: Callable[[Any], Callable[..., Any]]) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hook = make_hook(pkgutil.resolve_name(target))
    HookRegistry.register(target, hook, HookType.AROUND)
