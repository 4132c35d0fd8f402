"""Runs SGLang's fused experts, as its server does, with our rows in the place of its tables'."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import Tensor

from moe_autotune.backends.runner import Packed
from moe_autotune.backends.space import Candidates
from moe_autotune.core.device import Family
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.problem import Activation
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import ceil_div, round_up
from moe_autotune.engines.sglang.releases import RELEASES
from moe_autotune.engines.sglang.triton.space import ACTIVATIONS, SglangTritonSpace
from moe_autotune.engines.triton.runner import EngineTritonRunner, Launch, meta_tensor, recorded_launches, replaced
from moe_autotune.engines.triton.space import DOWN, Config, down_config, up_config
from moe_autotune.kernels.weights import Batch

_UTILS = "srt.layers.moe.moe_runner.triton_utils"


class SglangTritonRunner(EngineTritonRunner):
    """Without expert parallelism every id must be an expert's: SGLang does not filter rows there."""

    space: SglangTritonSpace

    def _load(self) -> None:
        settings = _module("srt.server_args")
        # The MoE path reads the server's settings. "dummy" is SGLang's own word for having no model.
        settings.set_global_server_args_for_scheduler(settings.ServerArgs(model_path="dummy"))
        self._fused_experts = _module(f"{_UTILS}.fused_moe").fused_experts_impl
        if self._splits_blocks and not _takes(self._fused_experts, "w2_block_shape"):
            raise UnavailableError("this SGLang does not refine the FP8 blocks that TP cuts")

    def _override(self, up: Config, down: Config) -> AbstractContextManager[None]:
        """In the place of the tables' rows. Before 1.0, its own `override_config` has none for the second GEMM."""
        rows = up, (down, down["BLOCK_SIZE_M"])
        return replaced(_module(f"{_UTILS}.fused_moe"), try_get_optimal_moe_config=lambda *_, **__: rows)

    def _stock_configs(self, tokens: int) -> tuple[Config, Config | None]:
        up, (down, _) = _module(_UTILS).try_get_optimal_moe_config(
            *self._lookup_key,
            tokens,
            block_shape=self._block_shape,
            per_channel_quant=self.problem.per_channel,
            return_down_config=True,
        )
        return up, down

    def candidates(self, tokens: int) -> Candidates:
        """Before 1.0, its second GEMM takes TMA only with block FP8."""
        offered, installed = super().candidates(tokens), RELEASES.installed()
        if self.problem.format.block_scaled or installed is None or installed.rules >= (1, 0):
            return offered
        stages = (tuple(row for row in stage if not row.get(DOWN + "USE_TMA")) for stage in offered.stages)
        return replace(offered, stages=tuple(stages))

    def workspace_bytes(self, tokens: int) -> int:
        return 0

    def run(
        self, tactic: Tactic, packed: Packed, batch: Batch, out: Tensor, workspace: Tensor, first_expert: int
    ) -> None:
        problem, expert_map = self.problem, self._expert_map(first_expert)
        with self._override(up_config(tactic.params), down_config(tactic.params)):
            self._fused_experts(
                out.copy_(batch.hidden),  # the server's result replaces its input
                packed["gate_up_weight"],
                packed["down_weight"],
                batch.topk_weights,
                batch.topk_ids if expert_map is None else expert_map[batch.topk_ids],  # as its dispatcher does
                b1=packed.get("gate_up_bias"),
                b2=packed.get("down_bias"),
                inplace=True,
                use_fp8_w8a8=problem.format.is_fp8,
                per_channel_quant=problem.per_channel,
                block_shape=self._block_shape,
                filter_expert=expert_map is not None,
                **self._scale_options(packed),
                **({"w2_block_shape": list(self.space.blocks()[1])} if self._splits_blocks else {}),
                **_activation_options(problem.activation),
            )

    def _launches(self, up: Config, down: Config, tokens: int) -> list[Launch]:
        problem, device = self.problem, self.space.device
        kernels = _module("kernels.ops.moe.fused_moe_triton_kernels")
        up, down = dict(up), dict(self.space.as_second_gemm_runs(down))
        up_tma, down_tma = up.pop("USE_TMA", False), down.pop("USE_TMA", False)
        target = {
            "_is_cuda": True,
            "is_sm90_supported": lambda: device.family is Family.HOPPER,
            "is_arch_support_pdl": lambda: device.has_pdl,
            # Not through its cache, which holds the answer for the GPU in this machine.
            "should_enable_swap_ab": kernels.should_enable_swap_ab.__wrapped__,
            "scaled_fp8_quant": lambda inputs, scale, **_: (inputs, scale),
        }
        tile_rows = up["BLOCK_SIZE_M"]
        padded = self.space.padded_rows(tokens, tile_rows)
        with replaced(kernels, **target), recorded_launches(kernels) as launches:
            for gemm in self._meta_gemms(tokens):
                sorted_inputs = gemm.is_down and down_tma
                kernels.invoke_fused_moe_kernel(
                    gemm.inputs.new_empty(padded, gemm.inputs.shape[1]) if sorted_inputs else gemm.inputs,
                    gemm.weight,
                    gemm.bias,
                    gemm.out,
                    gemm.input_scale,
                    gemm.weight_scale,
                    B_zp=None,
                    topk_weights=gemm.topk_weights,
                    topk_ids=meta_tensor(tokens, problem.top_k),
                    sorted_token_ids=meta_tensor(round_up(padded, 4)),
                    expert_ids=meta_tensor(ceil_div(padded, tile_rows)),
                    num_tokens_post_padded=meta_tensor(1),
                    config=down if gemm.is_down else up,
                    a_use_tma=sorted_inputs,
                    b_use_tma=down_tma if gemm.is_down else up_tma,
                    c_sorted=down_tma and not gemm.is_down,
                    **gemm.options,
                    **({"router_topk": problem.top_k} if gemm.is_down else self._swiglu_options(kernels)),
                )
        return launches

    def _swiglu_options(self, kernels: ModuleType) -> dict[str, Any]:
        """For the first GEMM, in the releases that can activate in it."""
        if not _takes(kernels.invoke_fused_moe_kernel, "swiglu_alpha"):
            return {}
        options = _activation_options(self.problem.activation)
        return {"swiglu_alpha": options.get("gemm1_alpha"), "swiglu_limit": options.get("gemm1_limit")}


def _activation_options(activation: Activation) -> dict[str, Any]:
    options = {"activation": ACTIVATIONS[activation.name], "is_gated": activation.gated, "gate_up_interleaved": False}
    if activation.beta:
        return {**options, "gemm1_alpha": activation.alpha, "gemm1_limit": activation.limit}
    return {**options, "swiglu_limit": activation.limit}


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"sglang.{name}")
