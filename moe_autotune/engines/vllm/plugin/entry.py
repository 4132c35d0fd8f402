"""The entry point that vLLM runs in each of its processes."""

from moe_autotune.core.variables import CACHE_VARIABLE, ENTRIES_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines import vllm
from moe_autotune.engines.plugin.flashinfer_preload import entries_digest
from moe_autotune.engines.plugin.import_watch import when_imported
from moe_autotune.engines.plugin.log import Log
from moe_autotune.engines.plugin.start import read_variable, start_plugin
from moe_autotune.engines.vllm.plugin.keys import AUTOTUNE_FILES, salt_key


def register() -> None:
    log = Log(vllm.ENGINE)
    hook_variables = WORKSPACE_VARIABLE, CACHE_VARIABLE, KERNELS_VARIABLE
    is_on = start_plugin(f"{__package__}.hooks:install", hook_variables, log)
    if is_on and (export := read_variable(ENTRIES_VARIABLE)):
        when_imported(AUTOTUNE_FILES, lambda module: salt_key(module, entries_digest(export), log))
