"""Runs any of SGLang's MoE runners on a piece of the batch at a time, between its dispatch and its combine."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_autotune.core.variables import WORKSPACE_VARIABLE
from moe_autotune.engines.plugin.cutting import Cutter, can_cut_scales, cut_scales, describe_pieces
from moe_autotune.engines.plugin.graphs import is_capturing
from moe_autotune.engines.plugin.joint_tuning import tuner_paused
from moe_autotune.engines.plugin.log import Log
from moe_autotune.engines.plugin.piece_check import PieceCheck, Role, Sampler, has_row_scales
from moe_autotune.engines.plugin.seams import ChangedEngineError, parameter_names
from moe_autotune.engines.sglang.plugin.layer import context_of, find_output_pool, kernel_of, without_symmetric_memory
from moe_autotune.server.kernel import Kernel
from moe_autotune.server.pieces import (
    OFFLOADS_EXPERTS,
    RESERVES_WORKSPACE,
    SUMS_EXPERTS_ITSELF,
    Bound,
    obstacle,
    piece_tokens,
)

TARGET = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.run_moe_core"

_DISPATCH_FIELDS = {"hidden_states", "hidden_states_scale", "topk_output", "hidden_states_pre_quant"}
_RESULT_FIELDS = {"hidden_states", "route_index"}  # the second comes only with `no_combine`
_PER_TOKEN = {
    "hidden_states": Role.HIDDEN,
    "topk_weights": Role.WEIGHTS,
    "topk_ids": Role.IDS,
    "router_logits": Role.LOGITS,
    "raw_router_logits": Role.LOGITS,
    "packed_topk_ids": Role.OTHER,
}
_ROUTING_FIELDS = {*_PER_TOKEN, "topk_config", "num_token_non_padded", "expert_location_dispatch_info"}
_TRTLLM_MODULE = "sglang.srt.layers.moe.moe_runner.flashinfer_trtllm"
_ATTRIBUTE = "moe_autotune_pieces"  # of a layer: its `_Pieces`, or None where pieces step aside


def make_hook(target: Callable[..., Any], bound: Bound, log: Log) -> Callable[..., Any]:
    """Raises if SGLang has changed."""
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput

    names = "self", "dispatch_output"
    parameter_names(target, known=names, needed=names)
    if set(StandardDispatchOutput._fields) != _DISPATCH_FIELDS:
        raise ChangedEngineError(f"its dispatcher gives {', '.join(StandardDispatchOutput._fields)}")
    if not _RESULT_FIELDS.issuperset(StandardCombineInput._fields):
        raise ChangedEngineError(f"its runners give {', '.join(StandardCombineInput._fields)}")
    check = PieceCheck()

    def run_moe_core(original: Callable[..., Any], layer: Any, dispatch_output: Any) -> Any:
        if torch.compiler.is_compiling():  # only decode batches are traced this far, and they are small
            return original(layer, dispatch_output)
        if _ATTRIBUTE not in vars(layer):
            vars(layer)[_ATTRIBUTE] = _prepare(layer, bound, check, log)
        pieces = vars(layer)[_ATTRIBUTE]
        if pieces is None or type(dispatch_output) is not StandardDispatchOutput:
            return original(layer, dispatch_output)
        return pieces.run(functools.partial(original, layer), dispatch_output)

    return run_moe_core


def _prepare(layer: Any, bound: Bound, check: PieceCheck, log: Log) -> "_Pieces | None":
    title = "a MoE layer"
    try:
        context = context_of(layer)
        title = f"the {context.kernel} runner"
        if reason := obstacle(context) or _objection(layer):
            log.left_whole(title, reason)
            return None
        kernel = kernel_of(layer)
        pieces = _Pieces(layer, kernel, piece_tokens(bound, kernel.memory), check, log)
    except Exception as error:  # whatever has changed, the server must still run
        log.left_whole(title, error)
        return None
    log.info(describe_pieces(title, bound, kernel.memory))
    return pieces


def _objection(layer: Any) -> str | None:
    if layer.moe_runner_config.no_combine:
        return SUMS_EXPERTS_ITSELF
    if hasattr(layer.quant_method, "gpu_method") or hasattr(layer.quant_method, "base_method"):
        return OFFLOADS_EXPERTS
    if getattr(layer.quant_method, "_fi_kernel", None) == "trtllm_sm100":
        return RESERVES_WORKSPACE
    return None


class _Pieces:
    def __init__(self, layer: Any, kernel: Kernel, piece_tokens: int, check: PieceCheck, log: Log) -> None:
        from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer

        self._cutter = Cutter(piece_tokens)
        self._title = f"the {kernel.name} runner"
        self._check = check
        self._kind = kernel.name, kernel.problem
        self._sampler = Sampler(_PER_TOKEN, layer.num_experts)
        self._dispatcher = layer.dispatcher
        self._log = log
        self._is_in_place = layer.moe_runner_config.inplace
        self._is_triton = kernel.name == "triton"
        self._is_swizzled = kernel.name == "flashinfer_cutlass"  # the scales of tokens that were gathered in FP4
        self._capturer = get_global_experts_capturer
        self._output_pool = find_output_pool()

    def run(self, run_core: Callable[[Any], Any], dispatched: Any) -> Any:
        is_large = len(dispatched.hidden_states) > self._cutter.piece_tokens
        if not (is_large or self._can_check_early(dispatched)):
            return run_core(dispatched)
        if reason := self._objection(dispatched) or self._fault(run_core, dispatched):
            self._log.left_whole(self._title, reason)
            return run_core(dispatched)
        return self._run_pieces(run_core, dispatched, self._cutter) if is_large else run_core(dispatched)

    def _can_check_early(self, dispatched: Any) -> bool:
        """SGLang warms up with small batches, which will do unless the check must borrow their scales."""
        hidden = dispatched.hidden_states
        if self._check.has_checked(self._kind) or not len(hidden) or is_capturing(hidden):
            return False
        return not (has_row_scales(dispatched.hidden_states_scale) or self._objection(dispatched))

    def _fault(self, run_core: Callable[[Any], Any], dispatched: Any) -> str | None:
        def run_small(cutter: Cutter) -> Tensor:
            with without_symmetric_memory():
                return self._run_pieces(run_core, self._small_batch(dispatched), cutter).hidden_states

        return self._check.fault(self._kind, run_small, dispatched.hidden_states)

    def _small_batch(self, dispatched: Any) -> Any:
        tokens, routing = len(dispatched.hidden_states), dispatched.topk_output
        given = {
            **routing._asdict(),
            "hidden_states": dispatched.hidden_states,
            "scale": dispatched.hidden_states_scale,
        }
        small = self._sampler.batch(given, tokens, "scale", self._is_swizzled)
        local_ids = self._dispatcher.local_expert_mapping  # under EP, for the runners that do not take global ones
        if "topk_ids" in small and local_ids is not None and not self._dispatcher.skip_local_expert_mapping:
            small["topk_ids"] = local_ids[small["topk_ids"]].to(routing.topk_ids.dtype)
            if self._is_triton:  # a dynamic FP8 scale would be found over other ranks' rows, which nothing writes
                small["topk_ids"].clamp_(min=0)
        if small.get("num_token_non_padded") is not None:
            small["num_token_non_padded"] = torch.full_like(routing.num_token_non_padded, len(small["hidden_states"]))
        return dispatched._replace(
            hidden_states=small["hidden_states"],
            hidden_states_scale=small["scale"],
            topk_output=routing._make(small[name] for name in routing._fields),
            hidden_states_pre_quant=None,
        )

    def _run_pieces(self, run_core: Callable[[Any], Any], dispatched: Any, cutter: Cutter) -> Any:
        hidden = dispatched.hidden_states
        _join_side_stream(dispatched.hidden_states_pre_quant)
        out = None
        for rows in cutter.cut(len(hidden)):
            with tuner_paused(rows.start > 0):
                result = run_core(self._piece(dispatched, rows))
            part, *others = result
            if any(other is not None for other in others):  # too late to run whole: the input may be overwritten
                raise ChangedEngineError(f"{self._title} cannot run in pieces after all. Unset {WORKSPACE_VARIABLE}.")
            if out is None:
                out = hidden if _is_start_of(part, hidden) else self._new_output(part, len(hidden))
            if part.data_ptr() != out[rows].data_ptr():
                out[rows] = part
            result = result._replace(hidden_states=out)
            del part  # before the next piece allocates its own
        return result

    def _objection(self, dispatched: Any) -> str | None:
        routing, tokens = dispatched.topk_output, len(dispatched.hidden_states)
        trtllm = sys.modules.get(_TRTLLM_MODULE)
        if trtllm and trtllm.is_deferred_finalize_enabled():
            return SUMS_EXPERTS_ITSELF
        if not _ROUTING_FIELDS.issuperset(getattr(routing, "_fields", ["unknown"])):
            return f"its routing comes as a {type(routing).__name__}"
        if hasattr(routing, "topk_config") and self._capturer() is not None:
            return "SGLang records the experts of the whole batch as it routes"
        if not can_cut_scales(dispatched.hidden_states_scale, tokens, self._is_swizzled):
            return "the input's scales do not have a row for each token"
        return None

    def _piece(self, dispatched: Any, rows: slice) -> Any:
        tokens = len(dispatched.hidden_states)
        hidden = dispatched.hidden_states[rows]
        # In a graph, a shared expert may read the batch on another stream, and a piece is overwritten long before
        # a whole batch would be.
        if self._is_in_place and is_capturing(hidden):
            hidden = hidden.clone()
        return dispatched._replace(
            hidden_states=hidden,
            hidden_states_scale=cut_scales(dispatched.hidden_states_scale, rows, tokens, self._is_swizzled),
            topk_output=_cut_routing(dispatched.topk_output, rows),
            hidden_states_pre_quant=_cut_pre_quantized(dispatched.hidden_states_pre_quant, rows),
        )

    def _new_output(self, part: Tensor, tokens: int) -> Tensor:
        with self._output_pool():
            return part.new_empty(tokens, *part.shape[1:])


def _cut_routing(routing: Any, rows: slice) -> Any:
    fields = routing._asdict()
    changes = {name: value[rows] for name, value in fields.items() if name in _PER_TOKEN and value is not None}
    if (real_tokens := fields.get("num_token_non_padded")) is not None:
        changes["num_token_non_padded"] = (real_tokens - rows.start).clamp(0, rows.stop - rows.start)
    return routing._replace(**changes)


def _cut_pre_quantized(pre_quantized: Any, rows: slice) -> Any:
    """A plain pair of FP8 rows and scales may be the only copy of the tokens. The runners read it by its strides.

    The named forms are made from the hidden states, so without them the runner quantizes the piece itself.
    """
    if type(pre_quantized) is not tuple:
        return None
    values, scales = pre_quantized
    return values[rows], scales[rows]


def _is_start_of(part: Tensor, hidden: Tensor) -> bool:
    """Whether the runner wrote the first piece's result over its input."""
    return part.data_ptr() == hidden.data_ptr() and (part.dtype, part.shape[1:]) == (hidden.dtype, hidden.shape[1:])


def _join_side_stream(pre_quantized: Any) -> None:
    """The runner would have waited for the stream that quantized it, and a graph's capture fails unless we do."""
    if (ready := getattr(pre_quantized, "ready", None)) is not None:
        torch.cuda.current_stream().wait_event(ready)
