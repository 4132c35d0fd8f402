"""Over how many nodes SGLang spreads its ranks."""

from collections.abc import Mapping

from moe_autotune.engines.sglang.deployment import SglangDeployment


def count_nodes(deployment: SglangDeployment, flags: Mapping[str, str]) -> int | None:
    is_open = "nnodes" in flags and not flags["nnodes"].isdecimal() and deployment.nnodes == 1
    return None if is_open or "use_ray" in flags else deployment.nnodes
