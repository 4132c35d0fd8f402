"""Runs our Triton kernels in place of SGLang's, on the layer's own weights, in the buckets where they won.

The seam lies inside SGLang's custom operators, so torch.compile never traces it. Ids arrive local, or as -1.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_autotune.backends.runner import Packed
from moe_autotune.core.errors import InputError
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.core.tactic import Tactic
from moe_autotune.engines.plugin.cutting import Arguments
from moe_autotune.engines.plugin.graphs import is_capturing
from moe_autotune.engines.plugin.own_kernels import FLOAT_PRECISIONS, OwnKernels, Wins
from moe_autotune.engines.plugin.seams import by_name, parameter_names
from moe_autotune.engines.sglang.plugin.layer import find_output_pool
from moe_autotune.kernels.weights import Batch, hidden_dtype

TARGET = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe.fused_experts_impl"
LAYER_TARGET = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__"

# Our kernels have nothing like these.
_SWITCHES = (
    *("apply_router_weight_on_input", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "no_combine"),
    *("fuse_swiglu_interleaved", "defer_sum", "no_combine_keep_router_weight"),
)
# With the weights' shapes, these settle whether we can serve a call.
_SETTINGS = (
    *_SWITCHES,
    *("activation", "is_gated", "use_fp8_w8a8", "per_channel_quant", "gemm1_alpha", "gemm1_limit", "swiglu_limit"),
    *("gate_up_interleaved", "inplace"),
)
_NAMES = (
    *_SETTINGS,
    *("hidden_states", "w1", "w2", "topk_weights", "topk_ids", "b1", "b2", "w1_scale", "w2_scale", "w1_zp", "w2_zp"),
    *("a1_scale", "a2_scale", "a1_q", "block_shape", "w2_block_shape", "routed_scaling_factor", "filter_expert"),
)
_SINCE_1_0 = {"w2_block_shape"}
_ACTIVATIONS = {("gelu", True): "geglu", ("gelu_tanh", True): "geglu_tanh", ("relu2", False): "relu2"}


def make_hook(target: Callable[..., Any], kernels: OwnKernels) -> Callable[..., Any]:
    """Raises if SGLang has changed."""
    names = parameter_names(target, known=_NAMES, needed=set(_NAMES) - _SINCE_1_0)
    defaults = {name: each.default for name, each in inspect.signature(target).parameters.items()}
    layers = _Layers(kernels)

    def fused_experts(original: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*positional, **named)
        call = defaults | by_name(names, positional, named)
        wins = layers.wins_for(call)
        tactic = wins.tactic(len(call["hidden_states"])) if wins else None
        if wins is None or tactic is None:
            return original(*positional, **named)
        return layers.run(wins, tactic, call)

    return fused_experts


def keep_input(construct: Callable[..., None], layer: Any, *positional: Any, **named: Any) -> None:
    """Build a Triton layer so that it leaves its input alone: a shared expert may be reading it on another stream.

    Models branch on this setting, so it cannot wait for the first call.
    """
    construct(layer, *positional, **named)
    runner = getattr(layer, "runner_backend", None)
    if runner is not None and runner.is_triton():
        layer.moe_runner_config.inplace = False


class _Layers:
    def __init__(self, kernels: OwnKernels) -> None:
        from sglang.srt.runtime_context import get_exec, get_parallel

        self._kernels = kernels
        self._known: dict[tuple[Any, ...], Wins | None] = {}
        self._parallel = get_parallel
        self._is_deterministic = lambda: get_exec().deterministic.enable_deterministic_inference
        self._output_pool = find_output_pool()

    def wins_for(self, call: Arguments) -> Wins | None:
        """Settled by a layer's first call, which SGLang makes to warm up before it captures a graph."""
        w1, hidden = call["w1"], call["hidden_states"]
        settings = [call[name] for name in _SETTINGS]
        key = w1.data_ptr(), w1.shape, hidden.dtype, call["topk_ids"].shape[1], call["a1_q"] is None, *settings
        if key not in self._known:
            if is_capturing(hidden):
                return None
            self._known[key] = self._check(call)
        return self._known[key]

    def run(self, wins: Wins, tactic: Tactic, call: Arguments) -> Tensor:
        """Like SGLang's kernel it allocates in each call, so graphs and streams each get scratch of their own."""
        hidden = call["hidden_states"]
        ids, weights = wins.routing(call["topk_ids"], call["topk_weights"])
        if call["routed_scaling_factor"] not in (None, 1.0):
            weights = weights.float() * call["routed_scaling_factor"]
        with self._output_pool():
            out = torch.empty_like(hidden)
        workspace = hidden.new_empty(wins.workspace_bytes(len(hidden)), dtype=torch.uint8)
        wins.runner.run(tactic, _packed(wins, call), Batch(hidden, ids, weights), out, workspace, first_expert=0)
        return out

    def _check(self, call: Arguments) -> Wins | None:
        try:
            if self._is_deterministic():
                raise InputError("--enable-deterministic-inference needs one kernel for every batch size.")
            for name in _SWITCHES:
                if call[name]:
                    raise InputError(f"ours have no {name}.")
            if call["inplace"]:
                raise InputError("it is to overwrite its input, which another stream may be reading.")
            if call["a1_q"] is not None:  # the hidden states, which ours read, may then never have been written
                raise InputError("some batches arrive in FP8, and ours do not take those.")
            wins = self._kernels.find(self._problem(call), call["w1"].device)
            if call["hidden_states"].dtype != hidden_dtype(wins.problem):
                raise InputError(f"its batches are not those of {wins.problem}.")
            wins.load(_packed(wins, call), is_quantized=False)
        except Exception as error:  # a failed build can raise anything
            self._kernels.report_declined(error)
            return None
        self._kernels.report_serving(wins)
        return wins

    def _problem(self, call: Arguments) -> Problem:
        num_local_experts, hidden_size, intermediate_size = call["w2"].shape
        precision, ep_size = _precision(call), self._parallel().moe_ep_size
        return Problem(
            num_experts=num_local_experts * ep_size,
            top_k=call["topk_ids"].shape[1],
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            precision=precision,
            activation=_activation(call),
            has_bias=call["b1"] is not None,
            per_channel=precision is Precision.FP8 and call["per_channel_quant"],
            ep_size=ep_size,
            tp_size=self._parallel().moe_tp_size,
        )


def _packed(wins: Wins, call: Arguments) -> Packed:
    tensors = {
        "gate_up_weight": call["w1"],
        "gate_up_scale": call["w1_scale"],
        "gate_up_input_scale": call["a1_scale"],
        "gate_up_bias": call["b1"],
        "down_weight": call["w2"],
        "down_scale": call["w2_scale"],
        "down_input_scale": call["a2_scale"],
        "down_bias": call["b2"],
    }
    return wins.packed(tensors)


def _precision(call: Arguments) -> Precision:
    if not call["use_fp8_w8a8"]:
        return FLOAT_PRECISIONS[call["hidden_states"].dtype]
    for block in filter(None, (call["block_shape"], call.get("w2_block_shape"))):
        if list(block) != [FP8_BLOCK, FP8_BLOCK]:
            raise InputError(f"its FP8 blocks are {list(block)}, and ours are {FP8_BLOCK} square.")
    return Precision.FP8_BLOCK if call["block_shape"] else Precision.FP8


def _activation(call: Arguments) -> Activation:
    kind = call["activation"], call["is_gated"]
    alpha, limit = call["gemm1_alpha"], call["gemm1_limit"]
    is_plain = alpha is None and limit is None
    if is_plain and kind == ("silu", True):
        return Activation(limit=call["swiglu_limit"])
    if is_plain and kind in _ACTIVATIONS:
        return Activation(_ACTIVATIONS[kind], gated=call["is_gated"])
    if alpha is not None and kind == ("silu", True) and not call["gate_up_interleaved"]:
        return Activation(alpha=alpha, beta=1.0, limit=limit)
    raise InputError(f"ours have no such form of {call['activation']}.")
