"""How vLLM divides a model and its batches among ranks (its `config/parallel.py`)."""

from collections.abc import Iterator
from dataclasses import dataclass

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError, LayoutError
from moe_autotune.core.units import round_up
from moe_autotune.engines.releases import Facts
from moe_autotune.engines.vllm.rules import rules_of
from moe_autotune.server.body import Body
from moe_autotune.server.change import Change, by_flag, combined
from moe_autotune.server.deployment import Deployment, Layout, divisors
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


@dataclass(frozen=True, kw_only=True)
class ParallelSettings(Deployment):
    """The part of `VllmDeployment` that says which rank holds and runs what."""

    prefill_context_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    enable_expert_parallel: bool = False
    enable_eplb: bool = False
    all2all_backend: str = "auto"
    enable_dbo: bool = False
    ubatch_size: int = 0
    dbo_schedule: str | None = None

    def __post_init__(self) -> None:
        tp, pcp, dcp = self.tensor_parallel_size, self.prefill_context_parallel_size, self.decode_context_parallel_size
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
    def _ranks(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size * self.prefill_context_parallel_size

    @property
    def num_gpus(self) -> int:
        return self._ranks * self.pipeline_parallel_size

    @property
    def num_caches(self) -> int:
        return self.data_parallel_size

    @property
    def senders(self) -> int:
        return self.data_parallel_size * self.prefill_context_parallel_size if self.enable_expert_parallel else 1

    @property
    def sends_tokens(self) -> bool:
        """Whether ranks have tokens of their own for each other's experts."""
        return self.senders > 1

    @property
    def exchange(self) -> str | None:
        if not self.sends_tokens and self.all2all_backend != "passthrough":
            return None
        return ALL_GATHER if self.all2all_backend in _LIKE_ALL_GATHER else self.all2all_backend

    @property
    def is_batched(self) -> bool:
        return self.exchange in _BATCHED

    @property
    def has_all2all_buffers(self) -> bool:
        return self.sends_tokens and self.all2all_backend not in _LIKE_ALL_GATHER

    @property
    def is_sequence_parallel(self) -> bool:
        """Whether TP ranks take a part of the tokens each into the MoE layer."""
        is_split = self.tensor_parallel_size > 1 and self.data_parallel_size > 1
        exchanges = self.rules["exchanges with sequence parallelism"]
        return is_split and self.enable_expert_parallel and self.exchange in exchanges

    @property
    def shared_expert_tp_size(self) -> int:
        return 1 if self.is_sequence_parallel else self.tensor_parallel_size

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

    def largest_share(self, batch: int, seqs: int) -> int:
        """The most tokens of a real batch on one PCP rank. Dummy batches are not split at all."""
        pcp = self.prefill_context_parallel_size
        if pcp == 1 or self.decode_context_parallel_size > 1:
            return batch  # DCP copies decodes and short prompts to every rank
        # A prefill is cut into 2 x PCP chunks, rounded up; a decode, with its draft tokens, goes to every rank.
        excess = max(2 * pcp - 1, (1 + self.num_speculative_tokens) * (pcp - 1))
        return min((batch + seqs * excess) // pcp, batch)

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
            only_local_tokens=self.exchange == "deepep_high_throughput",
        )

    def _travelling_hidden_size(self, model: Model) -> int | None:
        if self.exchange in ("deepep_high_throughput", "deepep_v2"):
            return round_up(model.hidden_size, _DEEPEP_ROW_BYTES // model.dtype_bytes)
        if self.exchange not in ("deepep_low_latency", "nixl_ep"):
            return None
        if model.hidden_size > _LOW_LATENCY_SIZES[-1]:
            raise LayoutError(
                f"{self.all2all_backend} takes hidden sizes up to {_LOW_LATENCY_SIZES[-1]:,}, not "
                f"{model.hidden_size:,}. Choose another --all2all-backend."
            )
        return next(size for size in _LOW_LATENCY_SIZES if size >= model.hidden_size)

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
        is_plain_latent = 0 < len(body.dense_latents) == len(body.attentions)
        is_off = self.decode_context_parallel_size == self.prefill_context_parallel_size == 1
        return is_plain_latent and is_off and not body.states and not self.has_draft
