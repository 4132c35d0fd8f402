"""What a server holds beside weights, MoE workspace and KV cache. Not all of it can be known, so it has a range."""

from dataclasses import dataclass
from enum import IntEnum

from moe_autotune.core.units import GIB
from moe_autotune.server.deployment import Deployment

CONTEXT_BYTES = GIB  # CUDA's context, loaded kernels and cuBLAS


class Guess(IntEnum):
    """One end of the range, or its middle, as an index into three sizes."""

    LOW = 0
    EXPECTED = 1
    HIGH = 2


@dataclass(frozen=True, kw_only=True)
class Overhead:
    """Per GPU."""

    context_bytes: int  # outside PyTorch's allocator, and there before the weights load
    unseen_bytes: int = 0  # the rest of what is only guessed, where an engine works out what torch holds
    resident_bytes: int  # buffers, and CUDA graphs
    workspace_bytes: int = 0  # the least that the engine keeps in the workspace that the MoE kernel shares
    num_workspaces: int = 1  # overlapping batches have one each
    kept_call_share: float = 0  # of what a MoE call allocates, how much stays reserved after it
    forward_bytes: int  # held during a forward pass, beside the MoE call
    step_bytes: int = 0  # the same in a real step, with what that has freed in segments too small for the call
    logit_bytes: int = 0  # allocated after the last layer
    other_peak_bytes: int  # the most that is held at any other time, as while sampling
    profiled_bytes: int = 0  # as much of that as the engine's profile run reaches


def may_be_older(deployment: Deployment) -> bool:
    """Commands for old releases set the utilisation. If nothing names its release, such a one may be run on any."""
    return bool(deployment.gpu_memory_utilization) and deployment.release.source in ("installed", "assumed")
