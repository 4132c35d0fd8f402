"""Builds vLLM's `RoutedExperts` as its `FusedMoEFactory` does, which is when vLLM chooses the kernel."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.config.quantization import QuantizationConfigArgs, QuantSpec
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig, RoutingMethodType
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins

from moe_autotune.core.errors import UnavailableError
from moe_autotune.engines.layer.checkpoint import LAYER_NAME, CheckpointForm
from moe_autotune.engines.layer.layer import default_dtype
from moe_autotune.engines.triton.runner import replaced
from moe_autotune.engines.vllm.experts import activation_name
from moe_autotune.kernels.weights import hidden_dtype

_MISSING_LIBRARY = " It says this too when the kernel's library, or the nvcc that builds it, is not installed."
_ROUTING_METHODS = {
    "softmax": "RenormalizeNaive",
    "sigmoid": "MiniMax2",
    "grouped_sigmoid": "DeepSeekV3",
    "llama4": "Llama4",
    "other": "Custom",
}


class Builder:
    def __init__(self, form: CheckpointForm, device: torch.device) -> None:
        self._form = form
        self._problem = form.problem
        self._setup = form.setup
        self._device = device
        load_general_plugins()  # ours among them, which the setup's variables may switch on
        # Quantized layers ask this group for its size, and nothing is sent through it.
        parallel_state._TP = SimpleNamespace(world_size=self._problem.tp_size, rank_in_group=0)
        self.config = VllmConfig(device_config=DeviceConfig(device.type))
        self.config.scheduler_config.max_num_batched_tokens = self._setup.batch_limit

    @contextlib.contextmanager
    def as_in_start_up(self) -> Iterator[None]:
        with set_current_vllm_config(self.config), default_dtype(hidden_dtype(self._problem)):
            yield

    def build(self, moe_backend: str) -> RoutedExperts:
        self.config.kernel_config.moe_backend = moe_backend
        problem = self._problem
        with self.as_in_start_up(), self._device, replaced(self.config, model_config=self._model_config()):
            layer_config = self._layer_config(moe_backend)
            try:
                return RoutedExperts(
                    LAYER_NAME,
                    hidden_dtype(problem),
                    layer_config,
                    self._quantization(),
                    expert_map_manager=self._expert_map(layer_config.moe_parallel_config),
                    ckpt_up_proj_name="up_proj" if problem.gated else None,
                    **self._swiglu_constants(),
                )
            except (ValueError, NotImplementedError) as error:
                hint = _MISSING_LIBRARY if "support current device" in str(error) else ""
                raise UnavailableError(f"vLLM cannot build it here: {error}{hint}") from error

    def _model_config(self) -> SimpleNamespace:
        """All that choosing a kernel reads of the model's config."""
        activation = self._setup.input_quantization
        return SimpleNamespace(
            dtype=hidden_dtype(self._problem),
            quantization=self._form.method,
            quantization_config=QuantizationConfigArgs(moe=QuantSpec(activation=activation)) if activation else None,
            hf_text_config=SimpleNamespace(model_type=self._setup.family),
        )

    def _quantization(self) -> Any:
        method = self._form.method
        if method is None:
            return None
        if method == "mxfp4" and self._form.interleaves:
            method = "gpt_oss_mxfp4"
        return get_quantization_config(method).from_config(self._form.config())

    def _layer_config(self, moe_backend: str) -> FusedMoEConfig:
        problem, setup = self._problem, self._setup
        parallel = FusedMoEParallelConfig.make_no_parallel()
        parallel.tp_size = problem.tp_size
        parallel.ep_size = problem.ep_size
        parallel.ep_rank = problem.ep_ranks[0]
        parallel.use_ep = problem.ep_size > 1
        parallel.dp_size = setup.dp_size
        parallel.pcp_size = setup.pcp_size
        parallel.sp_size = setup.sp_size
        parallel.all2all_backend = setup.all2all
        parallel.enable_eplb = setup.has_eplb
        return FusedMoEConfig(
            num_experts=problem.num_experts,
            num_logical_experts=problem.num_experts,
            num_local_experts=problem.num_local_experts,
            experts_per_token=problem.top_k,
            hidden_dim=problem.hidden_size,
            intermediate_size=problem.intermediate_size * problem.tp_size,
            activation=MoEActivation(self._activation_name()),
            device=self._device,
            routing_method=RoutingMethodType[_ROUTING_METHODS[setup.router]],
            moe_parallel_config=parallel,
            in_dtype=hidden_dtype(problem),
            moe_backend=moe_backend,
            max_num_tokens=setup.batch_limit,
            # Only whether it is 0 counts: CuTe-DSL's NVFP4 tactics are then timed without graphs.
            max_capture_size=setup.batch_limit if setup.has_graphs else 0,
            has_bias=problem.has_bias,
            is_lora_enabled=setup.has_lora,
            **self._swiglu_constants(),
        )

    def _expert_map(self, parallel: FusedMoEParallelConfig) -> ExpertMapManager:
        return ExpertMapManager(
            max_num_batched_tokens=self._setup.batch_limit,
            top_k=self._problem.top_k,
            global_num_experts=self._problem.num_experts,
            num_redundant_experts=0,
            num_expert_group=None,
            moe_parallel_config=parallel,
            placement_strategy="linear",
            enable_eplb=parallel.enable_eplb,
        )

    def _activation_name(self) -> str:
        return "swigluoai" if self._form.interleaves else activation_name(self._problem.activation)

    def _swiglu_constants(self) -> dict[str, float | None]:
        activation, name = self._problem.activation, self._activation_name()
        if name == "swigluoai":  # its constants are gpt-oss's, and built in
            return {}
        if name == "swigluoai_uninterleave":
            return {"swiglu_alpha": activation.alpha, "swiglu_beta": activation.beta, "swiglu_limit": activation.limit}
        return {"swiglu_limit": activation.limit}


def class_of(experts: RoutedExperts) -> str:
    method = experts.quant_method
    return (getattr(method, "experts_cls", None) or type(method)).__name__
