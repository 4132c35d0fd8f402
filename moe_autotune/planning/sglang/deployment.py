"""How SGLang 1.0 shards a MoE layer and gathers tokens for it (its `srt/arg_groups`)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from moe_autotune.device import Device
from moe_autotune.errors import InputError, LayoutError
from moe_autotune.planning.deployment import MOST_ADVISED_RANKS, Deployment, Layout, Tokens
from moe_autotune.planning.model import Model
from moe_autotune.planning.sglang.fusion import Serving, fuses_shared_experts
from moe_autotune.planning.sglang.runners import find_runner
from moe_autotune.units import GIB

A2A_BACKENDS = (
    *("none", "deepep", "deepep_v2", "mooncake", "nixl", "mori", "pplx", "megamoe"),
    *("flashinfer_nvlink_one_sided", "flashinfer_megamoe", "ascend_fuseep", "ascend_ops"),
)
UNCHUNKED = -1  # as a batch limit: prompts are not chunked

_CHUNK_BELOW_GIB = ((20, 2048), (60, 4096), (160, 8192))


@dataclass(frozen=True, kw_only=True)
class SglangDeployment(Deployment):
    """The flags of `sglang serve` that bear on a MoE layer. `tensor_parallel_size` counts a stage's every rank."""

    ep_size: int = 1
    moe_dp_size: int = 1
    attn_dp_size: int = 1
    enable_dp_attention: bool = False
    moe_a2a_backend: str = "none"
    max_prefill_tokens: int = 16384
    disable_shared_experts_fusion: bool = False
    enforce_shared_experts_fusion: bool = False
    overlaps_batches: bool = False

    engine = "sglang"
    backend_flag = "--moe-runner-backend"

    def __post_init__(self) -> None:
        tp, ep, moe_dp = self.tensor_parallel_size, self._ep_size, self.moe_dp_size
        if tp % (ep * moe_dp):
            raise InputError(f"SGLang needs --ep-size ({ep}) x --moe-dp-size ({moe_dp}) to divide --tp-size ({tp}).")
        if moe_dp > 1 and ep > 1 and ep * moe_dp != tp:
            raise InputError(f"SGLang needs --ep-size ({ep}) x --moe-dp-size ({moe_dp}) to equal --tp-size ({tp}).")
        if tp % self._attn_dp_size:
            raise InputError(f"SGLang needs --attn-dp-size ({self._attn_dp_size}) to divide --tp-size ({tp}).")

    @property
    def _ep_size(self) -> int:
        return self.ep_size if self.moe_a2a_backend == "none" else self.tensor_parallel_size

    @property
    def _attn_dp_size(self) -> int:
        # Plain --dp-size makes replicas, which gather nothing.
        return max(self.attn_dp_size, self.data_parallel_size if self.enable_dp_attention else 1)

    @property
    def dense_tp_size(self) -> int:
        return self.tensor_parallel_size // self._attn_dp_size

    def layout(self, model: Model, device: Device | None) -> Layout:
        redundant = self.num_redundant_experts or 0
        if (model.num_experts + redundant) % self._ep_size:
            raise LayoutError(
                f"SGLang needs an even split, but {model.num_experts + redundant} experts do not divide by "
                f"{self._ep_size} ranks. Change --ep-size, or set --ep-num-redundant-experts "
                f"{-model.num_experts % self._ep_size}."
            )
        return Layout(
            ep_size=self._ep_size,
            tp_size=self.tensor_parallel_size // self._ep_size // self.moe_dp_size,
            redundant_experts=redundant,
            fused_shared_experts=model.num_shared_experts if self._fuses(model, device) else 0,
        )

    def _fuses(self, model: Model, device: Device | None) -> bool:
        serving = Serving(
            runner=find_runner(self.moe_backend, self.moe_a2a_backend, model, device),
            a2a=self.moe_a2a_backend,
            ep_size=self._ep_size,
            is_enforced=self.enforce_shared_experts_fusion,
            overlaps_batches=self.overlaps_batches,
        )
        return not self.disable_shared_experts_fusion and fuses_shared_experts(model, serving)

    def tokens(self, model: Model, device: Device | None) -> Tokens:
        memory_gib = device.memory_bytes / GIB if device and device.is_gpu else 80
        default = next((chunk for below, chunk in _CHUNK_BELOW_GIB if memory_gib < below), 16384)
        limit = self.max_num_batched_tokens or default
        text = f"a prefill chunk of {limit:,}" + ("" if self.max_num_batched_tokens else " (the default)")
        if limit == UNCHUNKED:
            if not (length := self.max_model_len or model.max_model_len):
                raise InputError("Without chunked prefill a batch can hold a whole prompt. Give --context-length.")
            limit = max(length, self.max_prefill_tokens) * self._attn_dp_size
            text = "unchunked prefill of whole prompts"
        elif self._attn_dp_size > 1:
            text += f", divided among {self._attn_dp_size} attention ranks and gathered again"
        most = max(limit, self.max_num_seqs or 0)
        if most > limit:
            text = f"{most:,} running requests"
        return Tokens(serving=most, profile_run=most, batch_limit=limit, explanation=text)

    def limited_to(self, batch_limit: int) -> tuple[Self, str]:
        changed, flags = replace(self, max_num_batched_tokens=batch_limit), f"--chunked-prefill-size {batch_limit}"
        if (self.max_num_seqs or 0) > batch_limit:
            return replace(changed, max_num_seqs=batch_limit), f"{flags} --max-running-requests {batch_limit}"
        return changed, flags

    def widened(self) -> Iterator[tuple[Self, str]]:
        tp = self.tensor_parallel_size
        while (tp := 2 * tp) <= MOST_ADVISED_RANKS:
            if self.moe_dp_size == 1 or self.ep_size == 1:
                yield replace(self, tensor_parallel_size=tp), f"--tp-size {tp}"
            if self.moe_a2a_backend == "none":
                ep = tp // self.moe_dp_size
                yield replace(self, tensor_parallel_size=tp, ep_size=ep), f"--tp-size {tp} --ep-size {ep}"

    def notes(self, model: Model, device: Device | None) -> list[str]:
        notes = []
        if self._fuses(model, device):
            notes.append(
                "SGLang fuses the shared expert into this layer, which adds an expert and a top-k slot. "
                "If its log says that fusion is off, add --disable-shared-experts-fusion."
            )
        if self.moe_a2a_backend != "none":
            notes.append(f"{self.moe_a2a_backend} sets EP to --tp-size. Its own buffers are not modelled.")
        return notes
