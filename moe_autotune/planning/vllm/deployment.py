"""How vLLM 0.35 shards a MoE layer and gathers tokens for it (its `config/parallel.py` and `engine/arg_utils.py`)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from moe_autotune.device import Device
from moe_autotune.environment import ALLOCATOR_VARIABLES
from moe_autotune.errors import InputError, LayoutError
from moe_autotune.planning.deployment import MOST_ADVISED_RANKS, PLUGIN_BACKEND, Deployment, Layout, Tokens
from moe_autotune.planning.model import Model
from moe_autotune.units import GIB, round_up

# These hand each expert a fixed number of rows, padded, instead of one list of tokens.
_BATCHED = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")
_SEQUENCE_PARALLEL = (
    *("auto", "allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency", "deepep_v2"),
    *("flashinfer_nvlink_one_sided", "passthrough", "mori", "mori_high_throughput", "mori_low_latency"),
    *("nixl_ep", "mooncake_ep", "naive", "pplx"),  # the last two fall back to allgather_reducescatter
)
ALL2ALL_BACKENDS = (
    *_SEQUENCE_PARALLEL,
    *("alltoall_batched", "moonep", "flashinfer_all2allv", "flashinfer_nvlink_two_sided"),
)


@dataclass(frozen=True, kw_only=True)
class VllmDeployment(Deployment):
    """The flags of `vllm serve` that bear on a MoE layer."""

    prefill_context_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    enable_expert_parallel: bool = False
    enable_eplb: bool = False
    all2all_backend: str = "auto"
    enable_chunked_prefill: bool = True
    performance_mode: str = "balanced"
    num_speculative_tokens: int = 0
    uses_plugin: bool = False  # ours, which MOE_AUTOTUNE_CACHE turns on
    has_kv_connector: bool = False
    enable_cumem_allocator: bool = False
    enable_lora: bool = False
    moe_input_quantization: str | None = None  # --quantization-config.moe.activation
    use_deep_gemm: bool | None = None  # VLLM_USE_DEEP_GEMM and VLLM_MOE_USE_DEEP_GEMM, where either is set
    use_flashinfer_int4: bool = False  # VLLM_USE_FLASHINFER_MOE_INT4

    engine = "vllm"
    backend_flag = "--moe-backend"

    def __post_init__(self) -> None:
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
    def plugin_backend(self) -> str | None:
        return PLUGIN_BACKEND if self.uses_plugin and not self.is_batched else None

    @property
    def bars_expandable_segments(self) -> bool:
        # They move pages that a connector has registered, unless the KV cache is in the cumem allocator's pool.
        return self.has_kv_connector and not self.enable_cumem_allocator

    @property
    def allocator_refusal(self) -> str | None:
        # Its `config/vllm.py` looks in one of the two variables only.
        is_seen = self.allocator_options.variable in (None, ALLOCATOR_VARIABLES[0])
        if self.expandable_segments and self.bars_expandable_segments and is_seen:
            return "vLLM refuses to start with a KV connector and expandable segments, unless its cumem allocator is on"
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
        return is_split and self.enable_expert_parallel and self.all2all_backend in _SEQUENCE_PARALLEL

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
        return Layout(ep_size=self._ranks, tp_size=1, redundant_experts=redundant)

    def tokens(self, model: Model, device: Device | None) -> Tokens:
        tp, dp, pcp = self.tensor_parallel_size, self.data_parallel_size, self.prefill_context_parallel_size
        length = self.max_model_len or model.max_model_len
        default_limit, default_seqs = self._defaults(device, length)
        limit = self.max_num_batched_tokens or default_limit
        seqs = min(self.max_num_seqs or default_seqs, limit)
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
            serving=round_up(self._largest_share(batch, seqs), multiple) * pcp * dp,
            profile_run=round_up(batch, multiple) * pcp * dp,
            batch_limit=limit,
            explanation=text + "".join(f" x {name}{size}" for name, size in (("DP", dp), ("PCP", pcp)) if size > 1),
        )

    def _largest_share(self, batch: int, seqs: int) -> int:
        """The most tokens of a real batch on one PCP rank. Dummy batches are not split at all."""
        pcp = self.prefill_context_parallel_size
        if pcp == 1 or self.decode_context_parallel_size > 1:
            return batch  # DCP copies decodes and short prompts to every rank
        # A prefill is cut into 2 x PCP chunks, rounded up; a decode, with its draft tokens, goes to every rank.
        excess = max(2 * pcp - 1, (1 + self.num_speculative_tokens) * (pcp - 1))
        return min((batch + seqs * excess) // pcp, batch)

    def _defaults(self, device: Device | None, length: int | None) -> tuple[int, int]:
        """The batch and sequence limits of `vllm serve`. Without a GPU to go by, an H100's."""
        limit, seqs = 8192, 1024
        if device and device.memory_bytes >= 160 * GIB:
            limit = 16384
        elif device and device.is_gpu and (device.memory_bytes < 70 * GIB or device.arch in (80, 121)):
            limit, seqs = 2048, 256
        if self.is_batched:
            limit = 256
        if self.performance_mode == "throughput":
            limit, seqs = 2 * limit, 2 * seqs
        return limit if self.enable_chunked_prefill else max(limit, length or 0), seqs

    def limited_to(self, batch_limit: int) -> tuple[Self, str]:
        changed = replace(self, max_num_batched_tokens=batch_limit, enable_chunked_prefill=True)
        flags = f"--max-num-batched-tokens {batch_limit}"
        # vLLM refuses a limit below max_num_seqs, or below one whole prompt unless it may chunk prompts.
        if (self.max_num_seqs or 0) > batch_limit:
            changed, flags = replace(changed, max_num_seqs=batch_limit), f"{flags} --max-num-seqs {batch_limit}"
        return changed, flags if self.enable_chunked_prefill else f"{flags} --enable-chunked-prefill"

    def widened(self) -> Iterator[tuple[Self, str]]:
        tp, pcp, dcp = self.tensor_parallel_size, self.prefill_context_parallel_size, self.decode_context_parallel_size
        # A DCP of TP x PCP would have to grow too.
        while (tp := 2 * tp) <= MOST_ADVISED_RANKS and (pcp == 1 or dcp in (1, pcp)):
            wider, flags = replace(self, tensor_parallel_size=tp), f"--tensor-parallel-size {tp}"
            yield wider, flags
            if not self.enable_expert_parallel:
                yield replace(wider, enable_expert_parallel=True), f"{flags} --enable-expert-parallel"

    def notes(self, model: Model, device: Device | None) -> list[str]:
        notes = []
        if limit := self.max_num_batched_tokens:
            refuses = f"vLLM refuses to start with --max-num-batched-tokens {limit}"
            if limit < (self.max_num_seqs or 0):
                notes.append(f"{refuses}, which is below --max-num-seqs. Lower that too.")
            if not self.enable_chunked_prefill and limit < (self.max_model_len or model.max_model_len or 0):
                notes.append(f"{refuses}, which is below the context length. Add --enable-chunked-prefill.")
        if self.is_batched:
            notes.append(
                f"With {self.all2all_backend}, vLLM runs batched kernels, which are not planned. "
                "Its figures are an estimate: as many padded rows through the ordinary kernels."
            )
        if self.expandable_segments and self.bars_expandable_segments and not self.allocator_refusal:
            notes.append(
                "Expandable segments can move pages that the KV connector has registered, which breaks its "
                "transfers. Add --enable-cumem-allocator, or use max_split_size_mb instead."
            )
        if self.enable_expert_parallel and self._ranks == 1:
            notes.append("vLLM ignores expert parallelism on one GPU.")
        return notes
