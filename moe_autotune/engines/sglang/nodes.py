"""Over how many nodes SGLang spreads its ranks."""

from collections.abc import Mapping

from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.server.deployment import Deployment


def count_nodes(deployment: Deployment, flags: Mapping[str, str]) -> int | None:
    assert isinstance(deployment, SglangDeployment)
    is_open = "nnodes" in flags and not flags["nnodes"].isdecimal() and deployment.nnodes == 1
    return None if is_open or "use_ray" in flags else deployment.nnodes
