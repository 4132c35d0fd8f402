"""The GPU that stored results are checked against."""

import importlib.util

from moe_autotune.cache.selection import CacheSet
from moe_autotune.core.device import Device
from moe_autotune.core.environment import describe_device


def visible_gpu(caches: CacheSet) -> Device | None:
    """As a server here would see it. None if there is none, or if no cache was tuned on a GPU."""
    if not any(results.cache.environment.device.is_gpu for results in caches.results):
        return None
    if importlib.util.find_spec("torch") is None:
        return None
    import torch  # here, since --gpu spares the wait

    return describe_device("cuda") if torch.cuda.is_available() else None
