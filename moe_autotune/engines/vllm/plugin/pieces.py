"""Runs any of vLLM's MoE kernels on a piece of the batch at a time.

The loop lies after tokens are dispatched and before they are combined, so ranks need not agree on the pieces.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from math import prod
from typing import Any

from torch import Tensor

from moe_autotune.backends.flashinfer_cutlass.space import unsafe_release
from moe_autotune.core.units import round_up
from moe_autotune.core.versions import installed_versions
from moe_autotune.engines.plugin.cutting import Arguments, Cutter, can_cut_scales, describe_pieces
from moe_autotune.engines.plugin.joint_tuning import tuner_paused
from moe_autotune.engines.plugin.log import Log
from moe_autotune.engines.plugin.piece_check import PieceCheck, Role, Sampler
from moe_autotune.engines.plugin.seams import ChangedEngineError, by_name, parameter_names
from moe_autotune.engines.vllm.plugin.deep_gemm import limit_warm_up
from moe_autotune.engines.vllm.plugin.layer import (
    APPLY_NAMES,
    SHAPES_NAMES,
    Shapes,
    check_modular,
    context_of,
    has_gemm2_hook,
    kernel_of,
    problem_of,
)
from moe_autotune.server.deployment import PLUGIN_BACKEND
from moe_autotune.server.pieces import SUMS_EXPERTS_ITSELF, Bound, obstacle, piece_tokens

_PER_TOKEN = {
    "output": Role.OUTPUT,
    "hidden_states": Role.HIDDEN,
    "topk_weights": Role.WEIGHTS,
    "topk_ids": Role.IDS,
    "router_logits": Role.LOGITS,
    "routing_replay_out": Role.OTHER,
    "input_ids": Role.OTHER,
}
_MONOLITHIC_NAMES = (
    *("hidden_states", "w1", "w2", "router_logits", "topk_weights", "topk_ids", "activation", "global_num_experts"),
    *("expert_map", "a1q_scale", "apply_router_weight_on_input", "num_expert_group", "e_score_correction_bias"),
    *("routed_scaling_factor", "topk_group", "routing_replay_out", "input_ids", "hash_indices_table"),
)
_WARMED_UP_BY_VLLM = ("DeepGemmExperts", "TritonOrDeepGemmExperts")
_ALIGNMENT_ITEMS = 256  # vLLM aligns each workspace to as many bytes
_OTHER_RESULT = "the kernel returns something other than the output of its tokens"

_RunPieces = Callable[[Arguments, Cutter], Tensor | None]  # gives the output, or None if a piece gave no such thing


def run_in_pieces(experts: Any, bound: Bound, check: PieceCheck, log: Log) -> None:
    """Replace the object's methods, or say why not. If it raises, nothing has been replaced."""
    title = type(experts).__name__
    if reason := obstacle(context_of(experts)) or _hazard(experts):
        log.left_whole(title, reason)
        return
    memory = kernel_of(experts).memory
    calls = _Calls(experts, piece_tokens(bound, memory), check, (title, memory.problem), log)
    if not experts.is_monolithic():
        modular = _Modular(experts, calls)
        methods = {"workspace_shapes": modular.workspace_shapes, "apply": modular.apply}
    else:
        names = [name for name in ("apply", "apply_precomputed_routing") if hasattr(experts, name)]
        methods = {name: _Monolithic(getattr(experts, name), calls).apply for name in names}
    if title in _WARMED_UP_BY_VLLM:
        limit_warm_up(calls.piece_tokens)
    vars(experts).update(methods)
    log.info(describe_pieces(title, bound, memory))


def _hazard(experts: Any) -> str | None:
    """A piece is likelier than a whole batch to be what an unsafe release fails on."""
    if context_of(experts).kernel != PLUGIN_BACKEND:
        return None
    return unsafe_release(problem_of(experts), installed_versions())


class _Calls:
    """What modular and monolithic kernels share: whether a call can be cut, and its arguments for each piece."""

    def __init__(self, experts: Any, piece_tokens: int, check: PieceCheck, kind: Hashable, log: Log) -> None:
        from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

        self.piece_tokens = piece_tokens
        self._experts = experts
        self._nothing_to_reduce = TopKWeightAndReduceNoOP
        self._cutter = Cutter(piece_tokens)
        self._check = check
        self._kind = kind
        self._log = log
        self._has_given_up = False
        # Read once here, so that a vLLM which has renamed them fails now and not in a call.
        _ = self._is_swizzled, experts.moe_config.defer_moe_finalize_max_num_tokens

    def wants_cut(self, tokens: int) -> bool:
        """Models set hooks and defer finalizing after the kernel is built, so these are asked in each large call."""
        if tokens <= self.piece_tokens:
            return False
        experts = self._experts
        if has_gemm2_hook(experts) or experts.moe_config.should_defer_moe_finalize(tokens):
            return self._refuse(SUMS_EXPERTS_ITSELF)
        if experts.is_monolithic() or isinstance(experts.finalize_weight_and_reduce_impl(), self._nothing_to_reduce):
            return True
        return self._refuse(SUMS_EXPERTS_ITSELF)

    def in_pieces(self, arguments: Arguments, run_pieces: _RunPieces) -> Tensor | None:
        """The output, or None if the kernel must get the whole batch."""
        if not (self._can_cut(arguments) and self._passes_check(arguments, run_pieces)):
            return None
        out = run_pieces(arguments, self._cutter)
        if out is None:
            # `wants_cut` keeps its answer, since vLLM may have locked its workspace at the size of a piece.
            self._has_given_up = True
            self._refuse(_OTHER_RESULT)
        return out

    def _can_cut(self, arguments: Arguments) -> bool:
        hidden, scales = arguments["hidden_states"], arguments.get("a1q_scale")
        if self._has_given_up or not self.wants_cut(len(hidden)):
            return False
        if hidden.dim() != 2 or not can_cut_scales(scales, len(hidden), self._is_swizzled):
            return self._refuse("its input or the input's scales do not have a row for each token")
        return True

    def _passes_check(self, arguments: Arguments, run_pieces: _RunPieces) -> bool:
        """The first call to be cut is vLLM's profile run, which has its largest batch."""
        hidden = arguments["hidden_states"]

        def run_small(cutter: Cutter) -> Tensor:
            sampler = Sampler(_PER_TOKEN, self._experts.moe_config.num_experts)
            out = run_pieces(sampler.batch(arguments, len(hidden), "a1q_scale", self._is_swizzled), cutter)
            if out is None:
                raise ChangedEngineError(_OTHER_RESULT)
            return out

        fault = self._check.fault(self._kind, run_small, hidden)
        return self._refuse(fault) if fault else True

    def pieces(self, arguments: Arguments, cutter: Cutter) -> Iterator[tuple[slice, Arguments]]:
        tokens = len(arguments["hidden_states"])
        return cutter.pieces(arguments, tokens, _PER_TOKEN, "a1q_scale", self._is_swizzled)

    def run(self, apply: Callable[..., Any], rows: slice, piece: Arguments) -> Any:
        with tuner_paused(rows.start > 0), _always_finalizing(self._experts.moe_config):
            return apply(**piece)

    @property
    def _is_swizzled(self) -> bool:
        quant = self._experts.quant_config
        return quant.is_scale_swizzled and quant.quant_dtype in ("nvfp4", "mxfp8")

    def _refuse(self, reason: str) -> bool:
        self._log.left_whole(type(self._experts).__name__, reason)
        return False


class _Modular:
    """For a kernel that declares its workspaces, and writes into an output that it is given."""

    def __init__(self, experts: Any, calls: _Calls) -> None:
        self._experts = experts
        self._calls = calls
        self._apply = experts.apply
        self._shapes = experts.workspace_shapes
        check_modular(type(experts))  # the class, since our kernels may have replaced the object's methods

    def workspace_shapes(self, *positional: Any, **named: Any) -> Shapes:
        """vLLM may lay the output over workspace13, so both of a piece's workspaces lie in workspace2.

        The room is always that of a full piece, as vLLM would reserve it. Its workspace is locked after warm-up.
        """
        sizes = by_name(SHAPES_NAMES, positional, named)
        whole = self._shapes(**sizes)
        if not self._calls.wants_cut(sizes["M"]):
            return whole
        first, second, output = self._shapes(**sizes | {"M": self._calls.piece_tokens, "expert_tokens_meta": None})
        if not prod(second):
            return (0,), (0,), whole[2]
        first_items = max(prod(first), prod(output))
        return (0,), (prod(second) + _ALIGNMENT_ITEMS + first_items,), whole[2]

    def apply(self, *positional: Any, **named: Any) -> Any:
        arguments = by_name(APPLY_NAMES, positional, named)
        if not self._calls.wants_cut(len(arguments["hidden_states"])):
            return self._apply(**arguments)
        if self._calls.in_pieces(arguments, self._run_pieces) is not None:
            return None
        return self._apply(**arguments | self._workspaces(arguments))

    def _run_pieces(self, arguments: Arguments, cutter: Cutter) -> Tensor | None:
        """A piece that returns its result may have written no output."""
        # The counts of each expert's rows are those of the whole batch.
        for rows, piece in self._calls.pieces(arguments | {"expert_tokens_meta": None}, cutter):
            result = self._calls.run(self._apply, rows, piece | self._workspaces(piece))
            if result is not None and result is not piece["output"]:
                return None
        return arguments["output"]

    def _workspaces(self, arguments: Arguments) -> dict[str, Tensor]:
        """In the shapes that the kernel asks for at this size: a short piece may run another kernel."""
        w1, ids, room = arguments["w1"], arguments["topk_ids"], arguments["workspace2"]
        _, *sizes = self._experts.moe_problem_size(arguments["hidden_states"], w1, arguments["w2"], ids)
        counts = arguments["global_num_experts"], w1.shape[0]
        first, second, _ = self._shapes(*sizes, *counts, arguments["expert_tokens_meta"], arguments["activation"])
        if prod(second):
            workspace13 = _taken(room, round_up(prod(second), _ALIGNMENT_ITEMS), first)
        else:  # CUTLASS declares one only to hold its output, and vLLM lets the two overlap
            workspace13 = _taken(arguments["output"].view(-1), 0, first)
        return {"workspace13": workspace13, "workspace2": _taken(room, 0, second)}


class _Monolithic:
    """For a kernel that allocates its own scratch and output."""

    def __init__(self, apply: Callable[..., Any], calls: _Calls) -> None:
        self._apply = apply
        self._calls = calls
        self._names = parameter_names(apply, known=_MONOLITHIC_NAMES, needed=("hidden_states", "a1q_scale"))

    def apply(self, *positional: Any, **named: Any) -> Any:
        arguments = by_name(self._names, positional, named)
        out = self._calls.in_pieces(arguments, self._run_pieces)
        return self._apply(**arguments) if out is None else out

    def _run_pieces(self, arguments: Arguments, cutter: Cutter) -> Tensor | None:
        out = None
        for rows, piece in self._calls.pieces(arguments, cutter):
            part = self._calls.run(self._apply, rows, piece)
            if not (isinstance(part, Tensor) and len(part) == rows.stop - rows.start):
                return None
            if out is None:
                out = part.new_empty(len(arguments["hidden_states"]), *part.shape[1:])
            out[rows] = part
            del part  # before the next piece allocates its own
        return out


def _taken(room: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    """A part of the room, or else a new tensor."""
    stop = start + prod(shape)
    return room[start:stop].view(shape) if stop <= len(room) else room.new_empty(shape)


@contextlib.contextmanager
def _always_finalizing(config: Any) -> Iterator[None]:
    """A model that defers finalizing small batches expects a large one finalized, however short its pieces are."""
    limit = config.defer_moe_finalize_max_num_tokens
    config.defer_moe_finalize_max_num_tokens = 0
    try:
        yield
    finally:
        config.defer_moe_finalize_max_num_tokens = limit
