"""vLLM's settings, and the limits on batches, graphs and cache that follow (its `engine/arg_utils.py`)."""

from dataclasses import dataclass, replace

from moe_autotune.core.device import Device, Family
from moe_autotune.core.environment import ALLOCATOR_VARIABLES
from moe_autotune.core.errors import InputError
from moe_autotune.core.units import GIB, round_up
from moe_autotune.engines.vllm.parallel import ALL_GATHER, ParallelSettings
from moe_autotune.engines.vllm.releases import RELEASES
from moe_autotune.server.change import Change, by_flag
from moe_autotune.server.deployment import PLUGIN_BACKEND, Limits, Tokens
from moe_autotune.server.kernel import AUTO, Refusal
from moe_autotune.server.model import Model
from moe_autotune.server.rank import Rank

_H100 = Device(name="H100", arch=90, memory_bytes=80 * GIB)


@dataclass(frozen=True, kw_only=True)
class VllmDeployment(ParallelSettings):
    """The flags of `vllm serve` that bear on the MoE kernel or on memory."""

    enable_chunked_prefill: bool = True
    performance_mode: str = "balanced"
    uses_plugin: bool = False  # ours, which MOE_AUTOTUNE_CACHE turns on
    has_kv_connector: bool = False
    enable_cumem_allocator: bool = False
    enable_extensible_kv_cache: bool = True
    enable_elastic_ep: bool = False
    enable_prefix_caching: bool = True
    disable_hybrid_kv_cache_manager: bool = False
    block_size: int | None = None
    cudagraph_mode: str = "full_and_piecewise"
    moe_input_quantization: str | None = None  # --quantization-config.moe.activation
    use_deep_gemm: bool | None = None  # VLLM_USE_DEEP_GEMM and VLLM_MOE_USE_DEEP_GEMM, where either is set
    use_flashinfer_int4: bool = False  # VLLM_USE_FLASHINFER_MOE_INT4
    steering_variables: tuple[str, ...] = ()  # those given that change the kernel in ways that we do not follow
    attention_backend: str | None = None
    quantization: str | None = None
    optimization_level: int = 2
    enable_flashinfer_autotune: bool = None  # type: ignore[assignment]  # settled below, by release and level

    engine = "vllm"
    splits_vocabulary_evenly = True
    deterministic_switch = "VLLM_BATCH_INVARIANT"
    draft_kernel_setting = '"moe_backend": "auto" in --speculative-config'

    def __post_init__(self) -> None:
        if self.enable_flashinfer_autotune is None:
            is_on = self.rules["tuner by level"][self.optimization_level]
            object.__setattr__(self, "enable_flashinfer_autotune", is_on)
        if (self.max_num_batched_tokens or 0) < 0:
            raise InputError("vLLM needs --max-num-batched-tokens to be 1 or more; -1 is SGLang's.")
        super().__post_init__()

    @property
    def block_tokens(self) -> int:
        """Of the KV cache, unless the attention backend or a recurrent state needs another size."""
        return self.block_size or int(self.rules["block tokens"])

    @property
    def plugin_backend(self) -> str | None:
        return PLUGIN_BACKEND if self.uses_plugin and not self.is_batched else None

    @property
    def bars_expandable_segments(self) -> bool:
        # They move pages that a connector has registered, unless the KV cache is in the cumem allocator's pool.
        return self.has_kv_connector and not self.enable_cumem_allocator

    @property
    def allocator_refusal(self) -> Refusal | None:
        """Why vLLM would not start with its allocator's options."""
        # Its `config/vllm.py` looks in one of the two variables only.
        is_seen = self.allocator_options.variable in (None, ALLOCATOR_VARIABLES[0])
        if self.expandable_segments and self.bars_expandable_segments and is_seen and self.release.rules >= (0, 21):
            return Refusal(
                "vLLM does not start with a KV connector and expandable segments, unless its cumem allocator is on."
            )
        return None

    @property
    def has_graphs(self) -> bool:
        return not self.enforce_eager and self.cudagraph_mode != "none"

    @property
    def seqs_need_blocks(self) -> bool:
        return self.has_graphs and "full" in self.cudagraph_mode

    @property
    def has_extensible_cache(self) -> bool:
        """Whether the KV cache is sized last, from what is free after warm-up and graph capture."""
        is_on = self.enable_extensible_kv_cache and bool(self.rules["extensible cache"])
        return is_on and not self.enable_elastic_ep and not self.kv_cache_memory_bytes

    @property
    def tunes_after_cache(self) -> bool:
        return not self.has_extensible_cache and not self.kv_cache_memory_bytes

    @property
    def names_attention_backend(self) -> bool:
        return self.attention_backend not in (None, AUTO)

    def takes_media(self, model: Model) -> bool:
        return model.body.tower_parameters > 0 and not self.language_model_only

    def memory_share(self, model: Model, device: Device) -> float:
        if self.kv_cache_memory_bytes:  # vLLM then pays no attention to the utilisation
            return 1.0
        default = 1.0 if self.has_extensible_cache else float(self.rules["fixed cache share"])
        return self.gpu_memory_utilization or default

    def graph_tokens(self, model: Model, device: Device | None, *, is_decode: bool) -> int:
        """As `_set_cudagraph_sizes` in its `config/vllm.py`."""
        if not self.has_graphs:
            return 0
        limits = self.limits(model, device)
        decode_tokens = limits.seqs * (1 + self.num_speculative_tokens)
        graphs = self.rules["graphs on Blackwell" if device and device.family is Family.BLACKWELL else "graphs"]
        captured: int = min(2 * decode_tokens, graphs["most"]) if graphs["follows_seqs"] else graphs["most"]
        if self.cudagraph_mode == "full_decode_only":
            captured = min(captured, decode_tokens)
        return min(captured, limits.batch_tokens) * self.data_parallel_size

    def limits(self, model: Model, device: Device | None) -> Limits:
        length = self.max_model_len or model.max_model_len
        default_limit, default_seqs = self._defaults(device, length)
        limit = self.max_num_batched_tokens or default_limit
        return Limits(batch_tokens=limit, seqs=min(self.max_num_seqs or default_seqs, limit), length=length)

    def tokens(self, model: Model, device: Device | None) -> Tokens:
        tp, dp, pcp = self.tensor_parallel_size, self.data_parallel_size, self.prefill_context_parallel_size
        limits = self.limits(model, device)
        limit, seqs, length = limits.batch_tokens, limits.seqs, limits.length
        batch, text = limit, f"{limit:,} batched tokens" + ("" if self.max_num_batched_tokens else " (the default)")
        if length and seqs * length < limit:
            batch, text = seqs * length, f"{seqs:,} sequences of {length:,} tokens"
        if self.is_batched:
            rows = limit * self._ranks
            text = f"rows per expert: {limit:,} batched tokens x EP{self._ranks}"
            return Tokens(serving=rows, profile_run=rows, batch_limit=limit, explanation=text, per_expert=True)
        multiple = tp if self.is_sequence_parallel else 1
        if batch % multiple:
            text += f", rounded up to a multiple of TP{tp} for sequence parallelism,"
        return Tokens(
            serving=round_up(self.largest_share(batch, seqs), multiple) * pcp * dp,
            profile_run=round_up(batch, multiple) * pcp * dp,
            batch_limit=limit,
            explanation=text + "".join(f" x {name}{size}" for name, size in (("DP", dp), ("PCP", pcp)) if size > 1),
        )

    def _defaults(self, device: Device | None, length: int | None) -> tuple[int, int]:
        """The batch and sequence limits of `vllm serve`. Without a GPU to go by, an H100's."""
        gpu = device if device and device.is_gpu else _H100
        # vLLM goes by the name, so an A800 gets the limits of an H100.
        kind = " on A100" if "a100" in gpu.name.lower() else " on GB10" if gpu.arch == 121 else ""
        tiers = self.rules[f"batch tiers{kind}"]
        _, limit, seqs = max(tier for tier in tiers if tier[0] * GIB <= gpu.memory_bytes)
        if self.is_batched:
            limit = self.rules["batched tokens"]
        if self.performance_mode == "throughput":
            limit, seqs = 2 * limit, 2 * seqs
        return limit if self.enable_chunked_prefill else max(limit, length or 0), seqs

    def limited_to(self, batch_limit: int) -> Change:
        change = by_flag("--max-num-batched-tokens", "max_num_batched_tokens", batch_limit)
        # vLLM refuses a limit below max_num_seqs, or below one whole prompt unless it may chunk prompts.
        if (self.max_num_seqs or 0) > batch_limit:
            change |= by_flag("--max-num-seqs", "max_num_seqs", batch_limit)
        if not self.enable_chunked_prefill:
            change |= by_flag("--enable-chunked-prefill", "enable_chunked_prefill", True)
        return change

    def repairs(self) -> list[Change]:
        changes = [
            by_flag("--enable-expert-parallel", "enable_expert_parallel", True, "each GPU holds whole experts"),
            by_flag("--enable-cumem-allocator", "enable_cumem_allocator", True, "the KV cache gets a pool of its own"),
            by_flag("-dcp", "decode_context_parallel_size", 1, "each TP rank caches whole requests"),
            by_flag("--all2all-backend", "all2all_backend", ALL_GATHER, "every rank gets every token"),
            by_flag("--attention-backend", "attention_backend", "auto", "vLLM picks the attention kernel"),
            Change(
                settings={"quantization": "none"},
                flags={"quantization": ("--quantization", "None")},  # as its parser spells no value
                effect="vLLM reads the method from the checkpoint",
            ),
            by_flag("--no-enable-dbo", "enable_dbo", False, "batches run whole"),
            by_flag("--ubatch-size", "ubatch_size", 0, "batches run whole"),
            replace(self._without_eplb, effect="experts stay where they were loaded"),
        ]
        return [each for each in changes if self._has_cumem_flag or "enable_cumem_allocator" not in each.settings]

    @property
    def _has_cumem_flag(self) -> bool:
        return RELEASES.has_flag(self.release, "--enable-cumem-allocator")

    def kernel_switches(self) -> dict[str, Change]:
        int4 = Change(settings={"use_flashinfer_int4": True}, variables={"VLLM_USE_FLASHINFER_MOE_INT4": "1"})
        return {"flashinfer_trtllm": int4}

    def notes(self, model: Model, device: Device | None) -> list[str]:
        notes = []
        if self.is_batched:
            notes.append(
                f"With {self.all2all_backend}, vLLM runs batched kernels, which cannot be tuned. "
                "Their workspace is an estimate: as many padded rows through the ordinary kernels."
            )
        if self.expandable_segments and self.bars_expandable_segments and not self.allocator_refusal:
            notes.append(
                "Expandable segments can move pages that the KV connector has registered, which breaks its transfers. "
                + ("Add --enable-cumem-allocator, or use" if self._has_cumem_flag else "Use")
                + " max_split_size_mb instead."
            )
        if self.has_kv_connector and self.has_extensible_cache and not self.gpu_memory_utilization:
            notes.append(
                "Some KV connectors turn the extensible KV cache off, which lowers the default utilisation to "
                f"{self.rules['fixed cache share']}. To plan for that, add --no-enable-extensible-kv-cache."
            )
        if self.enable_expert_parallel and self._ranks == 1:
            notes.append("vLLM ignores expert parallelism on one GPU.")
        return notes


VllmRank = Rank[VllmDeployment]
