"""Runs vLLM's `TritonExperts`, as its server does, under `override_config`."""

import importlib
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moe_autotune.backends.runner import Packed
from moe_autotune.backends.space import Candidates
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import ceil_div
from moe_autotune.engines.triton.runner import EngineTritonRunner, Launch, meta_tensor, recorded_launches, replaced
from moe_autotune.engines.triton.space import Config
from moe_autotune.engines.vllm.experts import activation_name
from moe_autotune.engines.vllm.triton.space import VllmTritonSpace
from moe_autotune.kernels.weights import Batch, hidden_dtype


class VllmTritonRunner(EngineTritonRunner):
    """Without expert parallelism every id must be an expert's: vLLM's kernel has no use for -1 there."""

    space: VllmTritonSpace

    def _load(self) -> None:
        # Scales rounded to powers of two cost the GEMMs nothing, but would move the result off the reference's.
        os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"
        problem, activation, config = self.problem, self.problem.activation, _module("config")
        self._layer_config = config.FusedMoEConfig(
            num_experts=problem.num_experts,
            num_logical_experts=problem.num_experts,
            num_local_experts=problem.num_local_experts,
            experts_per_token=problem.top_k,
            hidden_dim=problem.hidden_size,
            intermediate_size=problem.intermediate_size,
            activation=_module().MoEActivation(activation_name(activation)),
            swiglu_alpha=activation.alpha,
            swiglu_beta=activation.beta,
            swiglu_limit=activation.limit,
            in_dtype=hidden_dtype(problem),
            device=self.device,
            routing_method=config.RoutingMethodType.Default,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        )
        self._experts_class = _module("experts.triton_moe").TritonExperts
        self._quantize = _module("utils").moe_kernel_quantize_input

    def _stock_configs(self, tokens: int) -> tuple[Config, None]:
        return _module("fused_moe").try_get_optimal_moe_config(*self._lookup_key, tokens, self._block_shape), None

    def candidates(self, tokens: int) -> Candidates:
        """Before 0.34 its kernel has no TMA to turn off, and fails on a row that tries to."""
        offered = super().candidates(tokens)
        if "USE_TMA" in inspect.getsource(_module("fused_moe").invoke_fused_moe_triton_kernel):
            return offered
        return replace(offered, stages=tuple(stage for stage in offered.stages if "USE_TMA" not in stage[0]))

    def workspace_bytes(self, tokens: int) -> int:
        return sum(self.space.buffer_bytes(tokens))

    def run(
        self, tactic: Tactic, packed: Packed, batch: Batch, out: Tensor, workspace: Tensor, first_expert: int
    ) -> None:
        quant = self._quant_config(packed)
        sizes = self.space.buffer_bytes(len(out))
        workspace13, workspace2 = (part.view(out.dtype) for part in workspace[: sum(sizes)].split(sizes))
        hidden, hidden_scale = self._quantize(
            batch.hidden, quant.a1_scale, quant.quant_dtype, quant.per_act_token_quant, quant.block_shape
        )
        with _overridden(dict(tactic.params)):
            self._experts_class(self._layer_config, quant).apply(
                output=out,
                hidden_states=hidden,
                w1=packed["gate_up_weight"],
                w2=packed["down_weight"],
                topk_weights=batch.topk_weights,
                topk_ids=batch.topk_ids,
                activation=self._layer_config.activation,
                global_num_experts=self.problem.num_experts,
                expert_map=self._expert_map(first_expert),
                a1q_scale=hidden_scale,
                a2_scale=quant.a2_scale,
                workspace13=workspace13,
                workspace2=workspace2,
                expert_tokens_meta=None,
                apply_router_weight_on_input=False,
            )

    def _quant_config(self, packed: Packed) -> Any:
        problem = self.problem
        return _module("config").FusedMoEQuantConfig.make(
            torch.float8_e4m3fn if problem.format.is_fp8 else None,
            per_act_token_quant=problem.per_channel,
            per_out_ch_quant=problem.per_channel,
            block_shape=self._block_shape,
            w1_bias=packed.get("gate_up_bias"),
            w2_bias=packed.get("down_bias"),
            **self._scale_options(packed),
        )

    def _launches(self, up: Config, down: Config, tokens: int) -> list[Launch]:
        kernels, utils = _module("fused_moe"), _module("utils")
        platform = _target_platform(self.space.device.arch)
        with (
            replaced(utils, current_platform=platform),
            # Not through its cache, which holds the answer for the GPU in this machine.
            replaced(kernels, current_platform=platform, enable_swap_ab=utils.enable_swap_ab.__wrapped__),
            recorded_launches(kernels) as launches,
        ):
            for gemm in self._meta_gemms(tokens):
                kernels.invoke_fused_moe_triton_kernel(
                    gemm.inputs,
                    gemm.weight.as_subclass(_OnGpu),
                    gemm.out,
                    gemm.input_scale,
                    gemm.weight_scale,
                    gemm.topk_weights if gemm.is_down else None,
                    *self._meta_indices(tokens, up["BLOCK_SIZE_M"]),
                    config=dict(up),
                    B_bias=gemm.bias,
                    **gemm.options,
                )
        return launches

    def _meta_indices(self, tokens: int, tile_rows: int) -> tuple[Tensor | None, Tensor, Tensor]:
        """The sorted rows, each tile's expert and the padded count. Triton specialises on the first one's length."""
        padded = self.space.sorted_rows(tokens, tile_rows)
        if padded is None:
            return None, meta_tensor(tokens * self.problem.top_k), meta_tensor(1)
        return meta_tensor(padded), meta_tensor(ceil_div(padded, tile_rows)), meta_tensor(1)


def _target_platform(arch: int) -> SimpleNamespace:
    """What vLLM's launcher asks of its platform, answered for a GPU that need not be in this machine."""
    return SimpleNamespace(
        is_cuda=lambda: True,
        is_xpu=lambda: False,
        is_device_capability=lambda asked: asked == arch,
        is_device_capability_family=lambda asked: asked // 10 == arch // 10,
    )


class _OnGpu(Tensor):
    """A meta tensor that vLLM takes for a GPU's, since it uses TMA only for those."""

    device = torch.device("cuda")


@contextmanager
def _overridden(config: Config) -> Iterator[None]:
    """vLLM's `override_config`, kept from seeing an exception, after which it would stay in force."""
    override = _module().override_config(config)
    override.__enter__()
    try:
        yield
    finally:
        override.__exit__(None, None, None)


def _module(name: str = "") -> ModuleType:
    if not torch.cuda.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the one case in which vLLM keeps its Triton kernels without a GPU
    return importlib.import_module(f"vllm.model_executor.layers.fused_moe.{name}".rstrip("."))
