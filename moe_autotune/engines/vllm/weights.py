"""What vLLM's loading makes of a checkpoint's weights."""

from moe_autotune.server.rank import Rank
from moe_autotune.server.weights import PipelineStage


def loaded_stage(rank: Rank) -> PipelineStage:
    return rank.stage
