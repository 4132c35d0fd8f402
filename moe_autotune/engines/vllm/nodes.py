"""Over how many nodes vLLM spreads its ranks, as `ParallelConfig` and `EngineArgs` decide it."""

from collections.abc import Mapping

from moe_autotune.core.units import ceil_div
from moe_autotune.server.deployment import Deployment

_ONE_RANK_OF_DP = ("dpn", "data_parallel_rank", "dpe", "data_parallel_external_lb")
_ONE_MACHINE = {"distributed_executor_backend": ("mp", "uni"), "data_parallel_backend": ("mp",), "dpb": ("mp",)}


def count_nodes(deployment: Deployment, flags: Mapping[str, str]) -> int | None:
    if any(flags[name] not in values for name, values in _ONE_MACHINE.items() if name in flags):
        return None  # Ray, or a launcher, places the ranks
    replicas = deployment.data_parallel_size
    nodes = flags.get("nnodes", flags.get("n", "1"))
    local = "1" if flags.keys() & _ONE_RANK_OF_DP else str(replicas)
    local = flags.get("data_parallel_size_local", flags.get("dpl", local))
    if not all(each.isdecimal() and len(each) < 9 and int(each) for each in (nodes, local)):
        return None
    is_external = bool(flags.keys() & _ONE_RANK_OF_DP)
    return int(nodes) * replicas if is_external else max(int(nodes), ceil_div(replicas, int(local)))
