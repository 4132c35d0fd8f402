"""The entry point that vLLM runs in each of its processes. Until it is switched on, it imports nothing heavy."""

import importlib
import os

from moe_autotune.engines.vllm_log import logger
from moe_autotune.variables import CACHE_VARIABLE

# vLLM binds the function to this name at import, so replacing it anywhere else would have no effect.
_SEAM_MODULE = "vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe"
_SEAM_NAME = "flashinfer_cutlass_fused_moe"


def register() -> None:
    """If `MOE_AUTOTUNE_CACHE` names a cache, a folder of them or an export, serve vLLM's CUTLASS MoE from it."""
    if not (source := os.environ.get(CACHE_VARIABLE, "").strip()):
        return
    try:
        module = importlib.import_module(_SEAM_MODULE)
        original = getattr(module, _SEAM_NAME)
        if _SEAM_NAME not in module.FlashInferExperts.apply.__code__.co_names:
            raise AttributeError(f"FlashInferExperts.apply does not call {_SEAM_NAME}")
    except Exception as error:  # whatever has changed, the server must still start
        logger.warning(
            "moe-autotune is off: this vLLM does not call FlashInfer CUTLASS where 0.35 does (%s). Upgrade "
            "moe-autotune, or use `moe-autotune export --engine vllm --merge-into`.",
            error,
        )
        return
    from moe_autotune.engines.vllm_cutlass import TunedCall

    if not isinstance(original, TunedCall):
        setattr(module, _SEAM_NAME, TunedCall(original, source))
