"""One GPU of a server, as an engine's rules for memory need to see it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic

from moe_autotune.core.device import Device
from moe_autotune.server.body import Attention
from moe_autotune.server.deployment import D, Limits
from moe_autotune.server.kernel import Kernel
from moe_autotune.server.model import Model
from moe_autotune.server.weights import PipelineStage


@dataclass(frozen=True, kw_only=True)
class Rank(Generic[D]):
    deployment: D
    model: Model
    device: Device
    kernel: Kernel | None  # None where the engine refuses the MoE layer
    stage: PipelineStage

    @cached_property
    def limits(self) -> Limits:
        return self.deployment.limits(self.model, self.device)

    def query_heads(self, cache: Attention) -> int:
        return cache.query_heads // self.deployment.dense_tp_size
