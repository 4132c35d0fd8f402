"""How SGLang shards a MoE layer and gathers tokens for it (its `srt/arg_groups`)."""

from collections.abc import Iterator
from dataclasses import dataclass

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError, LayoutError
from moe_autotune.core.units import ceil_div
from moe_autotune.engines.sglang import graphs
from moe_autotune.engines.sglang.fusion import fuses_shared_experts
from moe_autotune.engines.sglang.rules import Rules
from moe_autotune.engines.sglang.share import default_share
from moe_autotune.server.change import Change, by_flag, combined
from moe_autotune.server.deployment import Deployment, Layout, Limits, Tokens, divisors
from moe_autotune.server.model import Model

A2A_BACKENDS = (
    *("none", "deepep", "deepep_v2", "mooncake", "nixl", "mori", "pplx", "megamoe"),
    *("flashinfer_nvlink_one_sided", "flashinfer", "flashinfer_megamoe", "ascend_fuseep", "ascend_ops", "ascend_tp"),
)
EAGLE_METHODS = ("eagle", "eagle3", "nextn", "standalone")  # of speculation, which draft step by step
BLOCK_METHODS = ("dflash", "dspark")  # which draft a block at once
UNCHUNKED = -1  # as a batch limit: prompts are not chunked

_EXCHANGES = {"none": None, "flashinfer": "flashinfer_nvlink_one_sided"}
_SPECULATING_REQUESTS = 48  # its default of --max-running-requests under speculation
_MOST_REQUESTS_WITH_ARRIVALS = 32
_UP_TARGETS = ("gate_proj", "up_proj", "gate_up_proj")
_DOWN_TARGETS = ("down_proj",)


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
    enable_dp_lm_head: bool = False
    disaggregation_mode: str = "null"
    quantization: str | None = None
    attention_backend: str | None = None
    prefill_attention_backend: str | None = None
    decode_attention_backend: str | None = None
    enable_multimodal: bool = False
    disable_multimodal: bool = False
    speculates_across_stages: bool = False
    speculative_num_draft_tokens: int | None = None
    speculative_num_steps: int | None = None
    speculative_eagle_topk: int | None = None
    speculative_ngram_max_bfs_breadth: int = 10
    speculative_dflash_block_size: int | None = None
    speculative_dspark_block_size: int | None = None
    speculative_adaptive: bool = False
    page_size: int | None = None
    max_total_tokens: int | None = None
    disable_radix_cache: bool = False
    disaggregation_decode_enable_radix_cache: bool = False
    disaggregation_decode_extra_slots: int | None = None
    enable_pd_role_switch: bool = False
    enable_unified_memory: bool = False
    disable_overlap_schedule: bool = False
    mamba_radix_cache_strategy: str = "auto"
    mamba_track_interval: int = 256
    linear_attn_backend: str = "triton"
    linear_attn_decode_backend: str | None = None
    linear_attn_verify_backend: str | None = None
    replays_states: bool = False
    max_mamba_cache_size: int | None = None
    mamba_full_memory_ratio: float = 0.9  # the states' pool, over the tokens'
    swa_full_tokens_ratio: float = 0.8  # the tokens of layers with a window, over the others'
    disable_hybrid_swa_memory: bool = False
    cuda_graph_max_bs_decode: int | None = None
    cuda_graph_bs_decode: int | None = None  # the largest of them
    cuda_graph_max_bs_prefill: int | None = None
    cuda_graph_backend_decode: str | None = None
    cuda_graph_backend_prefill: str | None = None
    disable_decode_cuda_graph: bool = False
    disable_prefill_cuda_graph: bool = False
    lora_paths: bool = False  # whether there are any
    lora_backend: str | None = None
    lora_target_modules: tuple[str, ...] = ()

    engine = "sglang"
    splits_vocabulary_evenly = False
    fills_last_stages = True
    deterministic_switch = "--enable-deterministic-inference"
    draft_kernel_setting = "--speculative-moe-runner-backend"
    unfusing = by_flag("--disable-shared-experts-fusion", "disable_shared_experts_fusion", True)

    def __post_init__(self) -> None:
        tp, ep, moe_dp = self.tensor_parallel_size, self.moe_ep_size, self.moe_dp_size
        if moe_dp > 1 and ep > 1 and ep * moe_dp != tp:
            raise InputError(f"SGLang needs --ep-size ({ep}) x --moe-dp-size ({moe_dp}) to equal --tp-size ({tp}).")
        if tp % self.seqs_ranks:
            raise InputError(f"SGLang needs {self.attn_dp_flag} ({self.seqs_ranks}) to divide --tp-size ({tp}).")
        if tp % (ranks := self.seqs_ranks * self.attn_cp_size):
            raise InputError(f"SGLang needs {self.attn_dp_flag} x --attn-cp-size ({ranks}) to divide --tp-size ({tp}).")
        if not (self.mamba_full_memory_ratio > 0 and 0 < self.swa_full_tokens_ratio <= 1):
            raise InputError(
                "--mamba-full-memory-ratio and --swa-full-tokens-ratio must be above 0, the second at most 1."
            )

    @property
    def rules(self) -> Rules:
        return Rules(self.release)

    @property
    def attn_dp_flag(self) -> str:
        """What gives attention's DP ranks: the user's own spelling, if the release takes it."""
        rules = self.rules
        keeps_old = self.enable_dp_attention and self.attn_dp_size == 1 and rules.has_flag("--enable-dp-attention")
        return "--attn-dp-size" if rules.has_flag("--attn-dp-size") and not keeps_old else "--dp-size"

    @property
    def running_requests(self) -> int:
        """On one attention rank, or 0 where the size of the cache decides."""
        requests = self.max_num_seqs or (_SPECULATING_REQUESTS if self.speculative_method else 0)
        return requests and max(requests // self.seqs_ranks, 1)

    @property
    def arriving_requests(self) -> int:
        """For how many more a decode server keeps room, while a prefill server sends them."""
        if self.disaggregation_mode != "decode":
            return 0
        if self.disaggregation_decode_extra_slots is not None:
            return self.disaggregation_decode_extra_slots
        requests = self.running_requests
        if self.rules.has_flag("--disaggregation-decode-extra-slots"):  # whose default goes by the flags alone
            requests = max(self.max_num_seqs // self.num_caches, 1) if self.max_num_seqs else 0
        return 2 * requests if requests <= _MOST_REQUESTS_WITH_ARRIVALS else 0

    @property
    def has_radix_cache(self) -> bool:
        if self.disaggregation_mode == "decode":
            return self.disaggregation_decode_enable_radix_cache
        return not self.disable_radix_cache

    @property
    def drafts_tree(self) -> bool:
        """Whether a draft branches, or is a chain of tokens."""
        if self.speculative_method == "ngram":
            return self.speculative_ngram_max_bfs_breadth > 1
        return self.speculative_method in EAGLE_METHODS and (self.speculative_eagle_topk or 1) > 1

    @property
    def given_draft_tokens(self) -> int | None:
        """How many tokens one step verifies, where the flags say."""
        method = self.speculative_method
        if method == "dflash" and self.speculative_dflash_block_size:
            return self.speculative_dflash_block_size
        if method == "dspark" and self.speculative_dspark_block_size:
            return self.speculative_dspark_block_size + 1
        if method in EAGLE_METHODS and self.speculative_num_steps and not self.drafts_tree:
            return self.speculative_num_steps + 1  # whatever --speculative-num-draft-tokens says
        return self.speculative_num_draft_tokens

    @property
    def exchange(self) -> str | None:
        """--moe-a2a-backend, in the newest release's words."""
        return _EXCHANGES.get(self.moe_a2a_backend, self.moe_a2a_backend)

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
        if self.exchange:
            return "With --moe-a2a-backend, SGLang builds another layer, which cannot be timed on one GPU."
        if self.adapts_experts is not False:
            return (
                "With LoRA adapters on the experts, SGLang builds another layer, which cannot be timed. "
                "If yours leave the experts alone, show that with --lora-target-modules."
            )
        return None

    @property
    def moe_ep_size(self) -> int:
        return self.tensor_parallel_size if self.exchange else self.ep_size

    @property
    def seqs_ranks(self) -> int:
        """Attention's DP ranks. Plain --dp-size makes replicas, which gather nothing."""
        return max(self.attn_dp_size, self.data_parallel_size if self.enable_dp_attention else 1)

    @property
    def dense_tp_size(self) -> int:
        return self.tensor_parallel_size // self.seqs_ranks // self.attn_cp_size

    @property
    def mlp_tp_size(self) -> int:
        # DP attention gathers tokens for dense MLPs too.
        return 1 if self.moe_dense_tp_size == 1 else self.tensor_parallel_size

    @property
    def has_graphs(self) -> bool:
        return graphs.has_decode_graphs(self) or not (self.enforce_eager or self.disable_prefill_cuda_graph)

    @property
    def num_gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self._replicas

    @property
    def _replicas(self) -> int:
        return 1 if self.enable_dp_attention else self.data_parallel_size

    @property
    def num_caches(self) -> int:
        return self.seqs_ranks * self._replicas

    @property
    def shared_expert_tp_size(self) -> int:
        return 1 if self.exchange else self.tensor_parallel_size

    @property
    def has_all2all_buffers(self) -> bool:
        return self.exchange is not None

    def memory_share(self, model: Model, device: Device) -> float:
        return self.gpu_memory_utilization or default_share(self, model, device)

    def chunk_tokens(self, device: Device | None) -> int:
        """Of all attention ranks together, or `UNCHUNKED`."""
        return self.max_num_batched_tokens or self.rules.tier(device).chunk_tokens

    def graph_tokens(self, model: Model, device: Device | None, *, is_decode: bool) -> int:
        decode_tokens = graphs.graph_seqs(self, device) * self.seqs_ranks if graphs.has_decode_graphs(self) else 0
        if is_decode and self.disaggregation_mode != "prefill":
            return decode_tokens
        return max(decode_tokens, graphs.prefill_graph_tokens(self, model, device))

    def limits(self, model: Model, device: Device | None) -> Limits:
        batch_tokens = ceil_div(self.tokens(model, device).batch_limit, self.seqs_ranks)
        length = self.max_model_len or model.max_model_len
        # Batches beyond the largest graph still run, and are sampled.
        seqs = max(graphs.graph_seqs(self, device), (self.max_num_seqs or 0) // self.seqs_ranks)
        return Limits(batch_tokens=batch_tokens, seqs=seqs, length=length)

    def repairs(self) -> list[Change]:
        repairs = [by_flag("--moe-dense-tp-size", "moe_dense_tp_size", 1, "each GPU holds the dense MLPs whole")]
        if self.kv_cache_dtype.startswith("fp8"):
            repairs.append(by_flag("--kv-cache-dtype", "kv_cache_dtype", "fp8_e4m3", "SGLang's usual FP8 cache"))
        if self.kv_cache_dtype == "bfloat16":
            repairs.append(by_flag("--kv-cache-dtype", "kv_cache_dtype", "bf16", "the same, as every backend takes it"))
        return repairs

    def layout(self, model: Model, device: Device | None) -> Layout:
        tp, ep, moe_dp = self.tensor_parallel_size, self.moe_ep_size, self.moe_dp_size
        if tp % (ep * moe_dp):
            raise LayoutError(f"SGLang needs --ep-size ({ep}) x --moe-dp-size ({moe_dp}) to divide --tp-size ({tp}).")
        redundant = self.num_redundant_experts or 0
        if (model.num_experts + redundant) % self.moe_ep_size:
            raise LayoutError(
                f"SGLang needs an even split, but {model.num_experts + redundant} experts do not divide by "
                f"{self.moe_ep_size} ranks. Change --ep-size, or set --ep-num-redundant-experts "
                f"{-model.num_experts % self.moe_ep_size}."
            )
        return Layout(
            ep_size=ep,
            tp_size=tp // ep // moe_dp,
            redundant_experts=redundant,
            fused_shared_experts=model.num_shared_experts if fuses_shared_experts(self, model, device) else 0,
        )

    def tokens(self, model: Model, device: Device | None) -> Tokens:
        limit = self.chunk_tokens(device)
        text = f"a prefill chunk of {limit:,}" + ("" if self.max_num_batched_tokens else " (the default)")
        if limit == UNCHUNKED:
            if not (length := self.max_model_len or model.max_model_len):
                raise InputError("Without chunked prefill a batch can hold a whole prompt. Give --context-length.")
            limit = max(length, self.max_prefill_tokens) * self.seqs_ranks
            text = "unchunked prefill of whole prompts"
        elif self.seqs_ranks > 1:
            text += f", divided among {self.seqs_ranks} attention ranks and gathered again"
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
                for ep in (1,) if self.exchange else sorted({1, tp}):
                    if tp % (attn_dp * self.attn_cp_size) == 0:
                        yield self._to_layout(tp, stages, attn_dp, ep)

    def _to_layout(self, tp: int, stages: int, attn_dp: int, ep: int) -> Change:
        is_old = self.attn_dp_flag == "--dp-size"
        sizes = [
            ("--tp-size", "tensor_parallel_size", tp),
            ("--pp-size", "pipeline_parallel_size", stages),
            ("--dp-size", "data_parallel_size", attn_dp if is_old else 1),
            ("--attn-dp-size", "attn_dp_size", 1 if is_old else attn_dp),
            ("--ep-size", "ep_size", ep),
            ("--moe-dp-size", "moe_dp_size", 1),
        ]
        steps = [by_flag(flag, name, size) for flag, name, size in sizes if max(size, getattr(self, name)) > 1]
        if is_old and attn_dp > 1:
            steps.append(by_flag("--enable-dp-attention", "enable_dp_attention", True))
        return combined(steps) if steps else by_flag(*sizes[0])

    def notes(self, model: Model, device: Device | None) -> list[str]:
        notes = []
        if self.enable_dp_attention and not self.rules.has_flag("--enable-dp-attention"):
            notes.append(f"--enable-dp-attention is planned as --attn-dp-size {self.seqs_ranks}, its form in 1.0.")
        if fuses_shared_experts(self, model, device):
            notes.append(
                "SGLang fuses the shared expert into this layer, which adds an expert and a top-k slot. "
                "If its log says that fusion is off, add --disable-shared-experts-fusion."
            )
        if self.exchange:
            notes.append(f"{self.moe_a2a_backend} sets EP to --tp-size. Its own buffers are an estimate.")
        return notes
