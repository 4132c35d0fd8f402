"""The plugin's log."""

import logging

logger = logging.getLogger("vllm.moe_autotune")  # under vLLM's logger, which alone has a handler there
