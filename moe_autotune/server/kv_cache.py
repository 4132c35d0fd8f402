"""What both engines' KV caches have in common: the bytes of a token or of a state, and the questions asked of them."""

from dataclasses import dataclass

from moe_autotune.core.device import Device, Family
from moe_autotune.server.body import Attention, State
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.model import Model
from moe_autotune.server.overhead import Overhead

_WIDE_DTYPES = ("bfloat16", "bf16", "float16", "fp16")
_PACKED_LATENT_BYTES = 656  # FlashMLA's FP8 entry: 512 values, their scales, and the rotary part in 16 bits


@dataclass(frozen=True, kw_only=True)
class Request:
    """What one request of some length takes of the cache on one GPU."""

    size_bytes: int
    least_cache_bytes: int  # the smallest cache with which the engine starts
    block_bytes: int = 0  # of the cache's pool, where it is one of blocks
    has_states: bool = False
    pool_bytes: int = 0  # what a flag sets aside for recurrent states or windows, whatever the requests
    most_tokens: int | None = None  # where a flag caps the whole cache


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What one GPU holds, other than the cache."""

    free_bytes: int  # before the server starts
    weights_bytes: int
    kept_bytes: int  # of the MoE layers' memory: allocated once
    call_bytes: int  # allocated by each call of the profile run
    step_call_bytes: int  # by each call of a real step, whose batch PCP splits
    tuner_bytes: int  # left allocated by the engine's own tuner
    overhead: Overhead

    @property
    def resident_bytes(self) -> int:
        overhead = self.overhead
        workspace_bytes = overhead.num_workspaces * max(self.kept_bytes, overhead.workspace_bytes)
        buffer_bytes = overhead.resident_bytes + int(overhead.kept_call_share * self.call_bytes)
        return self.weights_bytes + workspace_bytes + buffer_bytes + overhead.context_bytes + overhead.unseen_bytes

    @property
    def peak_bytes(self) -> int:
        """The most that one step holds for a while."""
        return max(self.call_bytes + self.overhead.forward_bytes, self.overhead.other_peak_bytes)

    @property
    def profiled_bytes(self) -> int:
        """The same, for the profile run."""
        return max(self.call_bytes + self.overhead.forward_bytes, self.overhead.profiled_bytes)


def has_fp8_cache(deployment: Deployment, model: Model) -> bool:
    if deployment.kv_cache_dtype == "auto":
        return model.checkpoint.has_fp8_cache
    return deployment.kv_cache_dtype.startswith("fp8")


def is_known_dtype(deployment: Deployment) -> bool:
    dtype = deployment.kv_cache_dtype
    return dtype in ("auto", *_WIDE_DTYPES) or (dtype.startswith("fp8") and "per_token" not in dtype)


def token_bytes(attention: Attention, deployment: Deployment, model: Model, device: Device) -> int:
    """What one layer caches of one token, on one GPU."""
    is_fp8 = has_fp8_cache(deployment, model)
    index_bytes = attention.index_bytes // attention.index_pool
    is_packed = device.family is not Family.BLACKWELL or deployment.kv_cache_dtype == "fp8_ds_mla"
    if is_fp8 and attention.has_top_k and is_packed:
        return _PACKED_LATENT_BYTES + index_bytes
    heads = max(attention.heads // deployment.dense_tp_size, 1)
    return heads * attention.head_values * (1 if is_fp8 else model.dtype_bytes) + index_bytes


def state_bytes(state: State, deployment: Deployment, model: Model, *, is_float32: bool) -> int:
    """What one layer keeps of one sequence, on one GPU. `is_float32` is the engine's default for it."""
    ranks = deployment.dense_tp_size
    channels = state.channels // ranks + state.group_channels // min(ranks, state.groups)
    steps = state.kernel_size - 1 + deployment.num_speculative_tokens
    if deployment.mamba_ssm_cache_dtype != "auto":
        is_float32 = deployment.mamba_ssm_cache_dtype == "float32"
    recurrent_bytes = state.recurrent_values // ranks * (4 if is_float32 else model.dtype_bytes)
    return steps * channels * model.dtype_bytes + recurrent_bytes
