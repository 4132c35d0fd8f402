"""How vLLM shards a MoE layer and gathers tokens for it (its `config/parallel.py` and `engine/arg_utils.py`)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from moe_autotune.core.device import Device, Family
from moe_autotune.core.environment import ALLOCATOR_VARIABLES
from moe_autotune.core.errors import InputError, LayoutError
from moe_autotune.core.units import GIB, round_up
from moe_autotune.engines.releases import Facts
from moe_autotune.engines.vllm.releases import RELEASES
from moe_autotune.engines.vllm.rules import rules_of
from moe_autotune.server.body import Body
from moe_autotune.server.change import Change, by_flag, combined
from moe_autotune.server.deployment import PLUGIN_BACKEND, Deployment, Layout, Limits, Tokens, divisors
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model

# These hand each expert a fixed number of rows, padded, instead of one list of tokens.
_BATCHED = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")
ALL_GATHER = "allgather_reducescatter"
# The last two fall back to it. `auto` may pick another, which gives the kernel the same list of tokens.
_LIKE_ALL_GATHER = (ALL_GATHER, "auto", "naive", "pplx")
ALL2ALL_BACKENDS = (
    *_LIKE_ALL_GATHER,
    *_BATCHED,
    *("deepep_high_throughput", "deepep_v2", "passthrough", "moonep", "mori", "mori_high_throughput"),
    *("mori_low_latency", "flashinfer_nvlink_one_sided", "flashinfer_nvlink_two_sided", "flashinfer_all2allv"),
)

_DEEPEP_ROW_BYTES = 512  # it sends whole pieces of this size
_LOW_LATENCY_SIZES = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
_H100 = Device(name="H100", arch=90, memory_bytes=80 * GIB)


@dataclass(frozen=True, kw_only=True)
class VllmDeployment(Deployment):
    """The flags of `vllm serve` that bear on the MoE kernel or on memory."""

    prefill_context_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    enable_expert_parallel: bool = False
    enable_eplb: bool = False
    all2all_backend: str = "auto"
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
    enable_dbo: bool = False
    ubatch_size: int = 0
    dbo_schedule: str | None = None
    optimization_level: int = 2
    enable_flashinfer_autotune: bool = None  # type: ignore[assignment]  # settled below, by release and level

    engine = "vllm"
    splits_vocabulary_evenly = True
    deterministic_switch = "VLLM_BATCH_INVARIANT"
    draft_kernel_setting = '"moe_backend": "auto" in --speculative-config'

    def __post_init__(self) -> None:
        if self.enable_flashinfer_autotune is None:
            object.__setattr__(
                self, "enable_flashinfer_autotune", self.rules["tuner by level"][self.optimization_level]
            )
        tp, pcp, dcp = self.tensor_parallel_size, self.prefill_context_parallel_size, self.decode_context_parallel_size
        if (self.max_num_batched_tokens or 0) < 0:
            raise InputError("vLLM needs --max-num-batched-tokens to be 1 or more; -1 is SGLang's.")
        if pcp == 1 and tp % dcp:
            raise InputError(f"vLLM needs -dcp ({dcp}) to divide -tp ({tp}). Change one of them.")
        if pcp > 1 and dcp not in (1, pcp, tp * pcp):
            raise InputError(f"With -pcp {pcp}, vLLM needs -dcp to be 1, PCP or TP x PCP, not {dcp}.")
        if self.enable_eplb and not (self.enable_expert_parallel and self._ranks > 1):
            raise InputError("--enable-eplb needs expert parallelism: add -ep, with -tp, -dp or -pcp above 1.")
        if self.num_redundant_experts and not self.enable_eplb:
            raise InputError(f"num_redundant_experts is {self.num_redundant_experts}, which needs --enable-eplb.")

    @property
    def rules(self) -> Facts:
        return rules_of(self.release)

    @property
    def block_tokens(self) -> int:
        """Of the KV cache, unless the attention backend or a recurrent state needs another size."""
        return self.block_size or int(self.rules["block tokens"])

    @property
    def splits_batches(self) -> bool:
        return self.enable_dbo or self.ubatch_size > 1

    @property
    def overlaps_all_reduce(self) -> bool:
        """Whether a split batch hides TP's all-reduce, on one stream, and not the exchange of tokens."""
        is_plain_tp = self.tensor_parallel_size > 1 and self.data_parallel_size == 1 and not self.enable_expert_parallel
        is_wanted = self.dbo_schedule in (None, "all_reduce_overlap")
        return is_plain_tp and is_wanted and "overlap of all-reduce refuses" in self.rules

    @property
    def num_workspaces(self) -> int:
        return 2 if self.enable_dbo and not self.overlaps_all_reduce else 1

    @property
    def plugin_backend(self) -> str | None:
        return PLUGIN_BACKEND if self.uses_plugin and not self.is_batched else None

    @property
    def exchange(self) -> str | None:
        if not self.sends_tokens and self.all2all_backend != "passthrough":
            return None
        return ALL_GATHER if self.all2all_backend in _LIKE_ALL_GATHER else self.all2all_backend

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
    def senders(self) -> int:
        return self.data_parallel_size * self.prefill_context_parallel_size if self.enable_expert_parallel else 1

    @property
    def _ranks(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size * self.prefill_context_parallel_size

    @property
    def sends_tokens(self) -> bool:
        """Whether ranks have tokens of their own for each other's experts."""
        return self.senders > 1

    @property
    def is_batched(self) -> bool:
        return self.sends_tokens and self.all2all_backend in _BATCHED

    @property
    def is_sequence_parallel(self) -> bool:
        """Whether TP ranks take a part of the tokens each into the MoE layer."""
        is_split = self.tensor_parallel_size > 1 and self.data_parallel_size > 1
        return (
            is_split
            and self.enable_expert_parallel
            and self.exchange in self.rules["exchanges with sequence parallelism"]
        )

    @property
    def num_gpus(self) -> int:
        return self._ranks * self.pipeline_parallel_size

    @property
    def num_caches(self) -> int:
        return self.data_parallel_size

    @property
    def shared_expert_tp_size(self) -> int:
        return 1 if self.is_sequence_parallel else self.tensor_parallel_size

    @property
    def has_all2all_buffers(self) -> bool:
        return self.sends_tokens and self.all2all_backend not in _LIKE_ALL_GATHER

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

    def memory_share(self, model: Model, device: Device) -> float:
        if self.kv_cache_memory_bytes:  # vLLM then pays no attention to the utilisation
            return 1.0
        return self.gpu_memory_utilization or (
            1.0 if self.has_extensible_cache else float(self.rules["fixed cache share"])
        )

    def layout(self, model: Model, device: Device | None) -> Layout:
        if not self.enable_expert_parallel:
            return Layout(ep_size=1, tp_size=self._ranks)
        fewest = -model.num_experts % self._ranks if self.enable_eplb else 0
        redundant = fewest if self.num_redundant_experts is None else self.num_redundant_experts
        if self.enable_eplb and (model.num_experts + redundant) % self._ranks:
            raise LayoutError(
                f"EPLB needs an even split, but {model.num_experts} + {redundant} redundant experts do not divide "
                f"by {self._ranks} ranks. Set num_redundant_experts to {fewest} or {fewest + self._ranks}."
            )
        return Layout(
            ep_size=self._ranks,
            tp_size=1,
            redundant_experts=redundant,
            hidden_size=self._travelling_hidden_size(model),
            only_local_tokens=self.sends_tokens and self.all2all_backend == "deepep_high_throughput",
        )

    def _travelling_hidden_size(self, model: Model) -> int | None:
        if self.sends_tokens and self.all2all_backend in ("deepep_high_throughput", "deepep_v2"):
            return round_up(model.hidden_size, _DEEPEP_ROW_BYTES // model.dtype_bytes)
        if not (self.sends_tokens and self.all2all_backend in ("deepep_low_latency", "nixl_ep")):
            return None
        if model.hidden_size > _LOW_LATENCY_SIZES[-1]:
            raise LayoutError(
                f"{self.all2all_backend} takes hidden sizes up to {_LOW_LATENCY_SIZES[-1]:,}, not "
                f"{model.hidden_size:,}. Choose another --all2all-backend."
            )
        return next(size for size in _LOW_LATENCY_SIZES if size >= model.hidden_size)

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

    def largest_share(self, batch: int, seqs: int) -> int:
        """The most tokens of a real batch on one PCP rank. Dummy batches are not split at all."""
        pcp = self.prefill_context_parallel_size
        if pcp == 1 or self.decode_context_parallel_size > 1:
            return batch  # DCP copies decodes and short prompts to every rank
        # A prefill is cut into 2 x PCP chunks, rounded up; a decode, with its draft tokens, goes to every rank.
        excess = max(2 * pcp - 1, (1 + self.num_speculative_tokens) * (pcp - 1))
        return min((batch + seqs * excess) // pcp, batch)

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

    def spread_over(self, num_gpus: int, model: Model) -> Iterator[Change]:
        for stages in reversed(divisors(num_gpus)):
            ranks = num_gpus // stages
            for tp in divisors(ranks):
                usual_ep = tp < ranks  # EP goes with DP
                for has_ep in (usual_ep, not usual_ep) if ranks > 1 else (False,):
                    plain = self._to_layout(tp, ranks // tp, stages, has_ep, dcp=1)
                    yield plain
                    if tp > 1 and self.changed(plain).may_share_contexts(model.body):
                        yield self._to_layout(tp, ranks // tp, stages, has_ep, dcp=tp)

    def _to_layout(self, tp: int, dp: int, stages: int, has_ep: bool, dcp: int) -> Change:
        sizes = [
            ("-tp", "tensor_parallel_size", tp),
            ("-dp", "data_parallel_size", dp),
            ("-pp", "pipeline_parallel_size", stages),
            ("-pcp", "prefill_context_parallel_size", 1),
            ("-dcp", "decode_context_parallel_size", dcp),
        ]
        steps = [by_flag(flag, name, size) for flag, name, size in sizes if max(size, getattr(self, name)) > 1]
        if has_ep or self.enable_expert_parallel:
            steps.append(by_flag("-ep" if has_ep else "--no-enable-expert-parallel", "enable_expert_parallel", has_ep))
        if self.enable_eplb and not has_ep:
            steps.append(self._without_eplb)
        return combined(steps) if steps else by_flag(*sizes[0])

    @property
    def _without_eplb(self) -> Change:
        change = by_flag("--no-enable-eplb", "enable_eplb", False)
        if self.num_redundant_experts:
            change |= by_flag("--eplb-config.num_redundant_experts", "num_redundant_experts", 0)
        return change

    def may_share_contexts(self, body: Body) -> bool:
        is_plain_latent = body.attentions and all(each.is_latent and not each.has_top_k for each in body.attentions)
        is_off = self.decode_context_parallel_size == self.prefill_context_parallel_size == 1
        return bool(is_plain_latent) and is_off and not body.states and not self.has_draft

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
