"""The entry point that SGLang runs in each of its processes."""

from moe_autotune.core.variables import KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines import sglang
from moe_autotune.engines.plugin.log import Log
from moe_autotune.engines.plugin.start import start_plugin


def register() -> None:
    start_plugin(f"{__package__}.hooks:install", (WORKSPACE_VARIABLE, KERNELS_VARIABLE), Log(sglang.ENGINE))
