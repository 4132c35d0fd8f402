"""What switches our plugin on. It reads these, and `plan`, `export` and `verify` speak of them."""

WORKSPACE_VARIABLE = "MOE_AUTOTUNE_WORKSPACE"  # large calls run in pieces
CACHE_VARIABLE = "MOE_AUTOTUNE_CACHE"  # vLLM's FlashInfer CUTLASS calls take our tactics
KERNELS_VARIABLE = "MOE_AUTOTUNE_KERNELS"  # our Triton kernels run where they beat the engine's
ENTRIES_VARIABLE = "MOE_AUTOTUNE_FLASHINFER"  # FlashInfer's tuner starts from our entries

# Where an export keeps the caches for CACHE_VARIABLE and for KERNELS_VARIABLE, and the entries for ENTRIES_VARIABLE.
EXPORT_SUBFOLDER = "vllm_plugin"
KERNELS_SUBFOLDER = "plugin_kernels"
ENTRIES_SUBFOLDER = "flashinfer_entries"
