"""What switches our engine plugins on. The plugins read these, and `plan`, `export` and `verify` speak of them."""

CACHE_VARIABLE = "MOE_AUTOTUNE_CACHE"
EXPORT_SUBFOLDER = "vllm_plugin"  # where an export keeps the caches for the plugin
