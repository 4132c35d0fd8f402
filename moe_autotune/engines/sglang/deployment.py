"""How SGLang 1.0 shards a MoE layer and gathers tokens for it (its `srt/arg_groups`)."""

from collections.abc import Iterator
from dataclasses import dataclass

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError, LayoutError
from moe_autotune.core.units import GIB, MIB, ceil_div
from moe_autotune.engines.sglang.fusion import fuses_shared_experts
from moe_autotune.server.change import Change, by_flag, combined
from moe_autotune.server.deployment import Deployment, Layout, Limits, Tokens, divisors
from moe_autotune.server.model import Model

A2A_BACKENDS = (
    *("none", "deepep", "deepep_v2", "mooncake", "nixl", "mori", "pplx", "megamoe"),
    *("flashinfer_nvlink_one_sided", "flashinfer_megamoe", "ascend_fuseep", "ascend_ops"),
)
UNCHUNKED = -1  # as a batch limit: prompts are not chunked

_CHUNK_BELOW_GIB = ((20, 2048), (60, 4096), (160, 8192))
_UP_TARGETS = ("gate_proj", "up_proj", "gate_up_proj")
_DOWN_TARGETS = ("down_proj",)
_VISION_FACTOR = 0.91  # on the default static share, for a vision tower of the usual size


@dataclass(frozen=True, kw_only=True)
class SglangDeployment(Deployment):
    """The flags of `sglang serve` that bear on a plan. `tensor_parallel_size` counts a stage's every rank."""

    ep_size: int = 1
    moe_dp_size: int = 1
    attn_dp_size: int = 1
    enable_dp_attention: bool = False
    moe_a2a_backend: str = "none"
    max_prefill_tokens: int = 16384
    disable_shared_experts_fusion: bool = False
    enforce_shared_experts_fusion: bool = False
    overlaps_batches: bool = False
    enable_two_batch_overlap: bool = False
    enable_eplb: bool = False
    attn_cp_size: int = 1
    moe_dense_tp_size: int | None = None
    nnodes: int = 1
    page_size: int | None = None
    max_mamba_cache_size: int | None = None
    disaggregation_mode: str = "null"
    speculates_across_stages: bool = False
    cuda_graph_max_bs_decode: int | None = None
    disable_decode_cuda_graph: bool = False
    disable_prefill_cuda_graph: bool = False
    lora_paths: bool = False  # whether there are any
    lora_backend: str | None = None
    lora_target_modules: tuple[str, ...] = ()

    engine = "sglang"
    splits_vocabulary_evenly = False
    deterministic_switch = "--enable-deterministic-inference"
    draft_kernel_setting = "--speculative-moe-runner-backend"
    unfusing = by_flag("--disable-shared-experts-fusion", "disable_shared_experts_fusion", True)

    def __post_init__(self) -> None:
        tp, ep, moe_dp = self.tensor_parallel_size, self.moe_ep_size, self.moe_dp_size
        if tp % (ep * moe_dp):
            raise InputError(f"SGLang needs --ep-size ({ep}) x --moe-dp-size ({moe_dp}) to divide --tp-size ({tp}).")
        if moe_dp > 1 and ep > 1 and ep * moe_dp != tp:
            raise InputError(f"SGLang needs --ep-size ({ep}) x --moe-dp-size ({moe_dp}) to equal --tp-size ({tp}).")
        if tp % self._attn_dp_size:
            raise InputError(f"SGLang needs --attn-dp-size ({self._attn_dp_size}) to divide --tp-size ({tp}).")
        if tp % (ranks := self._attn_dp_size * self.attn_cp_size):
            raise InputError(f"SGLang needs --attn-dp-size x --attn-cp-size ({ranks}) to divide --tp-size ({tp}).")

    @property
    def exchange(self) -> str | None:
        return None if self.moe_a2a_backend == "none" else self.moe_a2a_backend

    @property
    def has_lora(self) -> bool:
        return self.enable_lora or self.lora_paths

    @property
    def adapts_experts(self) -> bool | None:
        """Whether LoRA wraps the MoE layer. None where only the adapters' own files say."""
        targets = {name.rpartition(".")[2] for name in self.lora_target_modules}
        if not (self.has_lora and targets):
            return None if self.has_lora else False
        has_both = not targets.isdisjoint(_UP_TARGETS) and not targets.isdisjoint(_DOWN_TARGETS)
        return has_both or not targets.isdisjoint(("all", "all-linear"))

    @property
    def obstacle_to_timing(self) -> str | None:
        if self.moe_a2a_backend != "none":
            return "With --moe-a2a-backend, SGLang builds another layer, which cannot be timed on one GPU."
        if self.adapts_experts is not False:
            return (
                "With LoRA adapters on the experts, SGLang builds another layer, which cannot be timed. "
                "If yours leave the experts alone, show that with --lora-target-modules."
            )
        return None

    @property
    def moe_ep_size(self) -> int:
        return self.ep_size if self.moe_a2a_backend == "none" else self.tensor_parallel_size

    @property
    def _attn_dp_size(self) -> int:
        # Plain --dp-size makes replicas, which gather nothing.
        return max(self.attn_dp_size, self.data_parallel_size if self.enable_dp_attention else 1)

    @property
    def dense_tp_size(self) -> int:
        return self.tensor_parallel_size // self._attn_dp_size // self.attn_cp_size

    @property
    def mlp_tp_size(self) -> int:
        # DP attention gathers tokens for dense MLPs too.
        return 1 if self.moe_dense_tp_size == 1 else self.tensor_parallel_size

    @property
    def seqs_ranks(self) -> int:
        return self._attn_dp_size

    @property
    def has_graphs(self) -> bool:
        return self._has_decode_graphs or self._has_prefill_graphs

    @property
    def _has_decode_graphs(self) -> bool:
        return not (self.enforce_eager or self.disable_decode_cuda_graph or self.disaggregation_mode == "prefill")

    @property
    def _has_prefill_graphs(self) -> bool:
        return not (self.enforce_eager or self.disable_prefill_cuda_graph or self.disaggregation_mode == "decode")

    @property
    def num_gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self._replicas

    @property
    def _replicas(self) -> int:
        return 1 if self.enable_dp_attention else self.data_parallel_size

    @property
    def num_caches(self) -> int:
        return self._attn_dp_size * self._replicas

    @property
    def shared_expert_tp_size(self) -> int:
        return 1 if self.has_all2all_buffers else self.tensor_parallel_size

    @property
    def has_all2all_buffers(self) -> bool:
        return self.moe_a2a_backend != "none"

    def memory_share(self, model: Model, device: Device) -> float:
        """The default leaves room for activations and graphs, as its `arg_groups/memory_hook.py` reckons them."""
        if self.gpu_memory_utilization:
            return self.gpu_memory_utilization
        chunk = self.max_prefill_tokens if self.max_num_batched_tokens == UNCHUNKED else self._chunk(device)
        if self.disaggregation_mode == "decode":
            chunk = self.max_num_seqs or self._graph_seqs(device)
        reserved_mib = 512 + 1.5 * max(chunk, 2048) + 128 * self.tensor_parallel_size * self.pipeline_parallel_size
        reserved_mib += self._graph_reserve_mib(model, device)
        if device.memory_bytes > 60 * GIB:
            reserved_mib = max(reserved_mib, 10 * 1024)
        reserved_mib += 2048 if self.moe_a2a_backend == "deepep" and self._has_decode_graphs else 0
        share = max(1 - reserved_mib * MIB / device.memory_bytes, 0.0)
        has_tower = model.body.tower_parameters and not self.language_model_only
        return round(share * (_VISION_FACTOR if has_tower else 1), 3)

    def _graph_reserve_mib(self, model: Model, device: Device) -> float:
        seqs = self._graph_seqs(device)
        gathered_mib = seqs * self._attn_dp_size * (4.5 if seqs > 300 else 3) if self._attn_dp_size > 1 else 0
        prefill_mib = 1536 if any(each.is_latent for each in model.body.attentions) else 512
        if self.disaggregation_mode == "prefill":
            gathered_mib = 0
        return 2 * seqs * self._has_decode_graphs + gathered_mib + prefill_mib * self._has_prefill_graphs

    def _graph_seqs(self, device: Device | None) -> int:
        """The largest batch of decodes that it captures."""
        if self.cuda_graph_max_bs_decode:
            return self.cuda_graph_max_bs_decode
        if self.max_num_seqs:
            return max(self.max_num_seqs // self._attn_dp_size, 1)
        memory_gib, is_wide = _memory_gib(device), self.tensor_parallel_size >= 4
        if memory_gib < 60:
            return 8 if memory_gib < 20 else 160 if is_wide else 128
        return 512 if is_wide or memory_gib >= 160 else 256

    def _chunk(self, device: Device | None) -> int:
        default = next((chunk for below, chunk in _CHUNK_BELOW_GIB if _memory_gib(device) < below), 16384)
        return self.max_num_batched_tokens or default

    def graph_tokens(self, model: Model, device: Device | None, *, is_decode: bool) -> int:
        """As its `arg_groups/memory_hook.py`."""
        decode_tokens = self._graph_seqs(device) * self._attn_dp_size if self._has_decode_graphs else 0
        prefill_tokens = self.tokens(model, device).batch_limit if self._has_prefill_graphs else 0
        if any(each.is_latent for each in model.body.attentions):
            prefill_tokens = min(prefill_tokens, 8192)
        if is_decode and self.disaggregation_mode != "prefill":
            return decode_tokens
        return max(decode_tokens, prefill_tokens)

    def limits(self, model: Model, device: Device | None) -> Limits:
        batch_tokens = ceil_div(self.tokens(model, device).batch_limit, self._attn_dp_size)
        length = self.max_model_len or model.max_model_len
        # Batches beyond the largest graph still run, and are sampled.
        seqs = max(self._graph_seqs(device), (self.max_num_seqs or 0) // self._attn_dp_size)
        return Limits(batch_tokens=batch_tokens, seqs=seqs, length=length)

    def repairs(self) -> list[Change]:
        repairs = [by_flag("--moe-dense-tp-size", "moe_dense_tp_size", 1, "each GPU holds the dense MLPs whole")]
        if self.kv_cache_dtype.startswith("fp8"):
            repairs.append(by_flag("--kv-cache-dtype", "kv_cache_dtype", "fp8_e4m3", "SGLang's usual FP8 cache"))
        return repairs

    def layout(self, model: Model, device: Device | None) -> Layout:
        redundant = self.num_redundant_experts or 0
        if (model.num_experts + redundant) % self.moe_ep_size:
            raise LayoutError(
                f"SGLang needs an even split, but {model.num_experts + redundant} experts do not divide by "
                f"{self.moe_ep_size} ranks. Change --ep-size, or set --ep-num-redundant-experts "
                f"{-model.num_experts % self.moe_ep_size}."
            )
        return Layout(
            ep_size=self.moe_ep_size,
            tp_size=self.tensor_parallel_size // self.moe_ep_size // self.moe_dp_size,
            redundant_experts=redundant,
            fused_shared_experts=model.num_shared_experts if fuses_shared_experts(self, model, device) else 0,
        )

    def tokens(self, model: Model, device: Device | None) -> Tokens:
        limit = self._chunk(device)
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

    def limited_to(self, batch_limit: int) -> Change:
        change = by_flag("--chunked-prefill-size", "max_num_batched_tokens", batch_limit)
        if (self.max_num_seqs or 0) > batch_limit:
            change |= by_flag("--max-running-requests", "max_num_seqs", batch_limit)
        return change

    def spread_over(self, num_gpus: int, model: Model) -> Iterator[Change]:
        for stages in reversed(divisors(num_gpus)):
            tp = num_gpus // stages
            for attn_dp in reversed(divisors(tp)):
                for ep in sorted({1, tp}) if self.moe_a2a_backend == "none" else (1,):
                    if tp % (attn_dp * self.attn_cp_size) == 0:
                        yield self._to_layout(tp, stages, attn_dp, ep)

    def _to_layout(self, tp: int, stages: int, attn_dp: int, ep: int) -> Change:
        sizes = [
            ("--tp-size", "tensor_parallel_size", tp),
            ("--pp-size", "pipeline_parallel_size", stages),
            ("--dp-size", "data_parallel_size", 1),
            ("--attn-dp-size", "attn_dp_size", attn_dp),
            ("--ep-size", "ep_size", ep),
            ("--moe-dp-size", "moe_dp_size", 1),
        ]
        steps = [by_flag(flag, name, size) for flag, name, size in sizes if max(size, getattr(self, name)) > 1]
        return combined(steps) if steps else by_flag(*sizes[0])

    def notes(self, model: Model, device: Device | None) -> list[str]:
        notes = []
        if self.enable_dp_attention:
            notes.append(f"--enable-dp-attention is planned as --attn-dp-size {self._attn_dp_size}, its form in 1.0.")
        if fuses_shared_experts(self, model, device):
            notes.append(
                "SGLang fuses the shared expert into this layer, which adds an expert and a top-k slot. "
                "If its log says that fusion is off, add --disable-shared-experts-fusion."
            )
        if self.moe_a2a_backend != "none":
            notes.append(f"{self.moe_a2a_backend} sets EP to --tp-size. Its own buffers are an estimate.")
        if model.body.states or any(each.window or each.chunk for each in model.body.attentions):
            notes.append("SGLang has pools of its own for windows and recurrent states, so its tokens are rough here.")
        return notes


def _memory_gib(device: Device | None) -> float:
    """Without a GPU to go by, an H100's."""
    return device.memory_bytes / GIB if device and device.is_gpu else 80
