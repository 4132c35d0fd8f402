"""Runs our Triton kernels in place of vLLM's, on the layer's own weights, in the buckets where they won."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from moe_autotune.backends.runner import Packed
from moe_autotune.core.errors import InputError
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import ceil_div
from moe_autotune.engines.plugin.cutting import Arguments
from moe_autotune.engines.plugin.graphs import is_capturing
from moe_autotune.engines.plugin.own_kernels import OwnKernels, Wins
from moe_autotune.engines.plugin.seams import by_name
from moe_autotune.engines.vllm.plugin.layer import (
    APPLY_NAMES,
    SHAPES_NAMES,
    Shapes,
    check_modular,
    context_of,
    has_gemm2_hook,
    problem_of,
)
from moe_autotune.kernels.triton.given_scales import scale_strides
from moe_autotune.kernels.weights import Batch, QuantizedBatch, hidden_dtype
from moe_autotune.server.pieces import SUMS_EXPERTS_ITSELF, obstacle

_ITEM_BYTES = 2  # of the hidden states, in whose type vLLM counts its workspaces


def serve_own_kernels(experts: Any, kernels: OwnKernels) -> None:
    """Replace the object's methods. Raises, with nothing replaced, where vLLM's kernel must stay."""
    if reason := _objection(experts):
        raise InputError(f"{reason}.")
    check_modular(experts)
    wins = kernels.find(problem_of(experts), torch.device(experts.moe_config.device))
    layer = _ServedExperts(experts, wins, kernels)
    vars(experts).update(workspace_shapes=layer.workspace_shapes, apply=layer.apply)


def _objection(experts: Any) -> str | None:
    from vllm import envs

    if type(experts).__name__ != "TritonExperts":  # its subclasses take other formats
        return f"it runs {type(experts).__name__}, and ours replace only TritonExperts. Add --moe-backend triton"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT needs one kernel for every batch size"
    if experts.moe_config.activation.value == "swigluoai":
        return "its gate and up rows are interleaved"
    if experts.expects_unquantized_inputs or experts.quantization_emulation or has_gemm2_hook(experts):
        return "the model changes how the kernel takes its input or gives its output"
    return obstacle(context_of(experts))


class _ServedExperts:
    """vLLM's kernel serves the first call, which is its profile run. Ours start once that has shown them the layer."""

    def __init__(self, experts: Any, wins: Wins, kernels: OwnKernels) -> None:
        self._experts = experts
        self._wins = wins
        self._kernels = kernels
        self._apply = experts.apply
        self._shapes = experts.workspace_shapes
        self._is_checked = False
        self._first_expert: int | None = None  # None until the check has passed

    def workspace_shapes(self, *positional: Any, **named: Any) -> Shapes:
        """Together they grow with the batch, whichever kernel serves it, since vLLM locks them after warm-up."""
        sizes = by_name(SHAPES_NAMES, positional, named)
        first, second, output = self._shapes(**sizes)
        first_items = max(prod(first), prod(output))  # vLLM may lay the output over workspace13
        our_items = ceil_div(self._wins.workspace_bytes(sizes["M"]), _ITEM_BYTES)
        total_items = max(first_items + prod(second), prod(output) + our_items)
        if self._tactic(sizes["M"]):
            return (0,), (total_items - prod(output),), output
        return first, (total_items - first_items,), output

    def apply(self, *positional: Any, **named: Any) -> Any:
        call = by_name(APPLY_NAMES, positional, named)
        ids, scale = call["topk_ids"], call["a1q_scale"]
        tactic = self._tactic(len(ids))
        if tactic is None:
            result = self._apply(**call)
            if not self._is_checked and not is_capturing(ids):
                self._check(call, result)
            return result
        ids, weights = self._wins.routing(ids, call["topk_weights"])
        hidden = call["hidden_states"]
        batch = Batch(hidden, ids, weights) if scale is None else QuantizedBatch(hidden, ids, weights, scale)
        workspace = call["workspace2"].view(torch.uint8)
        assert self._first_expert is not None
        self._wins.runner.run(tactic, self._packed(call), batch, call["output"], workspace, self._first_expert)
        return None

    def _tactic(self, tokens: int) -> Tactic | None:
        if self._first_expert is None or has_gemm2_hook(self._experts):
            return None
        return self._wins.tactic(tokens)

    def _check(self, call: Arguments, result: Any) -> None:
        self._is_checked = True
        problem, scale = self._wins.problem, call["a1q_scale"]
        try:
            if result is not None:
                raise InputError(f"{SUMS_EXPERTS_ITSELF}.")
            if call["apply_router_weight_on_input"]:
                raise InputError("the model applies the router's weights to the input.")
            if call["output"].dtype != hidden_dtype(problem) or call["topk_ids"].shape[1] != problem.top_k:
                raise InputError(f"its batches are not those of {problem}.")
            if scale is not None:
                scale_strides(problem, scale, len(call["topk_ids"]))
            first_expert = _first_expert(call["expert_map"], problem.num_local_experts)
            self._wins.load(self._packed(call), is_quantized=scale is not None)
        except Exception as error:  # a failed build can raise anything
            self._kernels.report_declined(error)
        else:
            self._first_expert = first_expert
            self._kernels.report_serving(self._wins)

    def _packed(self, call: Arguments) -> Packed:
        """Taken anew in each call, since offloading and reloading replace tensors."""
        quant = self._experts.quant_config
        tensors = {
            "gate_up_weight": call["w1"],
            "gate_up_scale": quant.w1_scale,
            "gate_up_input_scale": quant.a1_scale,
            "gate_up_bias": quant.w1_bias,
            "down_weight": call["w2"],
            "down_scale": quant.w2_scale,
            "down_input_scale": call["a2_scale"],
            "down_bias": quant.w2_bias,
        }
        return self._wins.packed(tensors)


def _first_expert(expert_map: Tensor | None, num_local_experts: int) -> int:
    """The global id of the first local expert. It waits for the device."""
    if expert_map is None:
        return 0
    local_ids = expert_map.tolist()
    first = local_ids.index(0)
    if local_ids[first : first + num_local_experts] != list(range(num_local_experts)):
        raise InputError("this rank's experts are not neighbours. Use --expert-placement-strategy linear.")
    return first
