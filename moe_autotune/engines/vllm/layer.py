"""vLLM's `RoutedExperts`, called as its `MoERunner` does, but without other ranks."""

import functools
import gc
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import envs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used
from vllm.v1.worker.workspace import current_workspace_manager, init_workspace_manager

from moe_autotune.core.errors import UnavailableError
from moe_autotune.engines.layer.checkpoint import CheckpointForm
from moe_autotune.engines.layer.layer import EngineLayer
from moe_autotune.engines.layer.questions import Answer, Question
from moe_autotune.engines.layer.space import LayerSpace
from moe_autotune.engines.triton.runner import replaced
from moe_autotune.engines.vllm.building import Builder, class_of
from moe_autotune.engines.vllm.experts import kernel_name
from moe_autotune.kernels.weights import ExpertWeights
from moe_autotune.server.kernel import AUTO


class VllmLayer(EngineLayer):
    def __init__(self, space: LayerSpace, device: torch.device) -> None:
        self._problem = space.held_problem
        self._setup = space.setup
        self._form = CheckpointForm(self._problem, self._setup)
        self._builder = Builder(self._form, device)
        init_workspace_manager(device)
        with self._builder.as_in_start_up():
            self._router = create_fused_moe_router(self._problem.top_k, self._problem.num_experts, renormalize=True)
        build = self._build_default if self._setup.engine_picks else self._builder.build
        self.experts = build(space.kernel)
        self.chosen_class = self.ran_class = class_of(self.experts)
        self._stand_alone()

    @classmethod
    def answer(cls, question: Question, device: torch.device) -> Answer:
        space = question.space
        gc.collect()  # the last layer's weights are in cycles
        builder = Builder(CheckpointForm(space.problem, space.setup, is_calibrated=False), device)
        built_class = class_of(builder.build(AUTO if space.setup.engine_picks else space.kernel))
        name = kernel_name(built_class)
        return Answer(kernel="" if name == built_class else name, kernel_class=built_class)

    @property
    def uses_e8m0(self) -> bool:
        return self._problem.format.block_scaled and is_deep_gemm_e8m0_used()

    def load(self, weights: ExpertWeights) -> None:
        first_expert = self._problem.first_expert(self._problem.ep_ranks[0])
        with replaced(self.experts.moe_config.moe_parallel_config, tp_size=1):
            self._form.load(self.experts, weights, first_expert)

    def finish_loading(self) -> None:
        with self._builder.as_in_start_up():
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
        with set_forward_context(None, self._builder.config, num_tokens=len(hidden)):
            if not method.is_monolithic:
                routes = self._router.select_experts(hidden, logits, method.topk_indices_dtype)
                return experts.forward_modular(hidden, *routes)
            takes_routes = getattr(experts, "supports_precomputed_routing", False)  # from 0.35
            if takes_routes and self._setup.dp_size > 1 and envs.VLLM_MOE_SKIP_PADDING:
                routes = self._router.select_experts(hidden, logits, torch.int32)
                return experts.forward_monolithic_routed(hidden, *routes)
            return experts.forward_monolithic(hidden, logits)

    def _build_default(self, kernel: str) -> RoutedExperts:
        """What vLLM picks by itself, which must be that kernel: the results go by its name."""
        build = self._builder.build
        if self._setup.has_dynamic_inputs and self._form.has_input_scales:
            return build(kernel)  # for our calibrated scales, vLLM would pick among more kernels than the server does
        picked = build(AUTO)
        picked_class = class_of(picked)
        if picked_class == self._setup.expected_class:
            return picked
        del picked
        named_class = class_of(build(kernel))  # this raises if the kernel's library is missing
        if named_class != picked_class:
            raise UnavailableError(
                f"this vLLM picks {picked_class} by itself, where {named_class} was expected. "
                "Name the kernel to compare against, with --moe-backend"
            )
        return build(AUTO)

    def _stand_alone(self) -> None:
        """The class is chosen. From here on, the layer gets the tokens of all ranks as its own, and our router."""
        config = self.experts.moe_config
        parallel = config.moe_parallel_config
        config.max_num_tokens *= parallel.dp_size * parallel.pcp_size
        # Up to 0.32, kernels go by the router's own method.
        config.routing_method = getattr(self._router, "kernel_routing_method_type", self._router.routing_method_type)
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


def _let_routes_through(stage: Any) -> None:
    """The stage that gathers DP ranks' tokens can take them routed already. The one for a single rank cannot."""

    def prepare_routed(hidden: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> tuple[Any, ...]:
        quantized, scale, _ = stage.prepare(hidden, None, **options)
        return quantized, scale, weights, ids

    stage.prepare_routed = prepare_routed
    stage.supports_precomputed_routing = lambda: True
