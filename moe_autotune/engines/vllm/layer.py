"""vLLM's `RoutedExperts`, built and called as its `FusedMoEFactory` and `MoERunner` do, but without other ranks."""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import envs
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.config.quantization import QuantizationConfigArgs, QuantSpec
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig, RoutingMethodType
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used
from vllm.v1.worker.workspace import current_workspace_manager, init_workspace_manager

from moe_autotune.core.errors import UnavailableError
from moe_autotune.engines.layer.checkpoint import LAYER_NAME, CheckpointForm
from moe_autotune.engines.layer.layer import EngineLayer, default_dtype
from moe_autotune.engines.layer.space import LayerSpace
from moe_autotune.engines.triton.runner import replaced
from moe_autotune.engines.vllm.experts import activation_name
from moe_autotune.kernels.weights import ExpertWeights, hidden_dtype

_MISSING_LIBRARY = " It says this too when the kernel's library, or the nvcc that builds it, is not installed."
_ROUTING_METHODS = {
    "softmax": "RenormalizeNaive",
    "sigmoid": "MiniMax2",
    "grouped_sigmoid": "DeepSeekV3",
    "llama4": "Llama4",
    "other": "Custom",
}


class VllmLayer(EngineLayer):
    def __init__(self, space: LayerSpace, device: torch.device) -> None:
        self._problem = space.held_problem
        self._setup = space.setup
        self._device = device
        self._form = CheckpointForm(self._problem, self._setup)
        load_general_plugins()  # ours among them, which the setup's variables may switch on
        init_workspace_manager(device)
        # Quantized layers ask this group for its size, and nothing is sent through it.
        parallel_state._TP = SimpleNamespace(world_size=self._problem.tp_size, rank_in_group=0)
        self._config = VllmConfig(device_config=DeviceConfig(device.type))
        self._config.scheduler_config.max_num_batched_tokens = self._setup.batch_limit
        with self._as_in_start_up():
            self._router = create_fused_moe_router(self._problem.top_k, self._problem.num_experts, renormalize=True)
        self.experts = self._build_default(space.kernel) if self._setup.engine_picks else self._build(space.kernel)
        self.chosen_class = self.ran_class = _class_of(self.experts)
        self._stand_alone()

    @property
    def uses_e8m0(self) -> bool:
        return self._problem.format.block_scaled and is_deep_gemm_e8m0_used()

    def load(self, weights: ExpertWeights) -> None:
        first_expert = self._problem.first_expert(self._problem.ep_ranks[0])
        with replaced(self.experts.moe_config.moe_parallel_config, tp_size=1):
            self._form.load(self.experts, weights, first_expert)

    def finish_loading(self) -> None:
        with self._as_in_start_up():
            self.experts.quant_method.process_weights_after_loading(self.experts)
            self.experts._ensure_moe_quant_config_init()
        kernel = self.experts.quant_method.moe_kernel
        self._watch(kernel.fused_experts)
        if kernel.is_monolithic and self._setup.dp_size > 1:
            _let_routes_through(kernel.prepare_finalize)

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        experts, method = self.experts, self.experts.quant_method
        self.workspace_bytes = 0
        padding = experts.moe_config.hidden_dim - hidden.shape[1]
        if padding and not method.skip_forward_padding:
            hidden = F.pad(hidden, (0, padding))
        with set_forward_context(None, self._config, num_tokens=len(hidden)):
            if not method.is_monolithic:
                routes = self._router.select_experts(hidden, logits, method.topk_indices_dtype)
                return experts.forward_modular(hidden, *routes)
            if self._setup.dp_size > 1 and envs.VLLM_MOE_SKIP_PADDING and experts.supports_precomputed_routing:
                routes = self._router.select_experts(hidden, logits, torch.int32)
                return experts.forward_monolithic_routed(hidden, *routes)
            return experts.forward_monolithic(hidden, logits)

    @contextlib.contextmanager
    def _as_in_start_up(self) -> Iterator[None]:
        with set_current_vllm_config(self._config), default_dtype(hidden_dtype(self._problem)):
            yield

    def _build_default(self, kernel: str) -> RoutedExperts:
        """What vLLM picks by itself, which must be the kernel that the plan names."""
        if self._setup.has_dynamic_inputs and self._form.has_input_scales:
            # A scale found over a whole batch cannot be checked row by row, so the layer gets a calibrated one.
            # Left to itself, vLLM would then pick among more kernels than it can for this checkpoint.
            return self._build(kernel)
        picked = self._build("auto")
        picked_class = _class_of(picked)
        if picked_class == self._setup.expected_class:
            return picked
        del picked
        named_class = _class_of(self._build(kernel))  # this raises if the kernel's library is missing
        if named_class != picked_class:
            raise UnavailableError(
                f"this vLLM picks {picked_class} by itself, where {named_class} was expected. "
                "Name the kernel to compare against, with --moe-backend"
            )
        return self._build("auto")

    def _build(self, moe_backend: str) -> RoutedExperts:
        self._config.kernel_config.moe_backend = moe_backend
        problem = self._problem
        with self._as_in_start_up(), self._device, replaced(self._config, model_config=self._model_config()):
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

    def _stand_alone(self) -> None:
        """The class is chosen. From here on, the layer gets the tokens of all ranks as its own, and our router."""
        config = self.experts.moe_config
        parallel = config.moe_parallel_config
        config.max_num_tokens *= parallel.dp_size * parallel.pcp_size
        config.routing_method = self._router.kernel_routing_method_type
        parallel.dp_size = parallel.pcp_size = parallel.sp_size = 1
        parallel.all2all_backend = FusedMoEParallelConfig.make_no_parallel().all2all_backend

    def _watch(self, experts: Any) -> None:
        """Have each call leave its class in `ran_class`, and what it borrowed in `workspace_bytes`."""
        self.ran_class = type(experts).__name__
        if hasattr(experts, "fallback_experts"):
            for part in (experts.experts, experts.fallback_experts):
                part.apply = functools.partial(self._apply, type(part).__name__, part.apply)
        manager = current_workspace_manager()
        manager.get_simultaneous = functools.partial(self._borrow, manager.get_simultaneous)

    def _apply(self, name: str, apply: Any, *args: Any, **options: Any) -> Any:
        self.ran_class = name
        return apply(*args, **options)

    def _borrow(self, get_simultaneous: Any, *shapes: Any) -> list[Tensor]:
        buffers = get_simultaneous(*shapes)
        self.workspace_bytes = max(self.workspace_bytes, sum(buffer.nbytes for buffer in buffers))
        return buffers


def _class_of(experts: RoutedExperts) -> str:
    method = experts.quant_method
    return (getattr(method, "experts_cls", None) or type(method)).__name__


def _let_routes_through(stage: Any) -> None:
    """The stage that gathers DP ranks' tokens can take them routed already. The one for a single rank cannot."""

    def prepare_routed(hidden: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> tuple[Any, ...]:
        quantized, scale, _ = stage.prepare(hidden, None, **options)
        return quantized, scale, weights, ids

    stage.prepare_routed = prepare_routed
    stage.supports_precomputed_routing = lambda: True
