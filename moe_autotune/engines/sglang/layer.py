"""SGLang's `TopK` and `FusedMoE`, built and called as its models do, but without other ranks."""

import gc
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.moe.utils import RoutingMethodType, initialize_moe_config
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs, prepare_server_args
from torch import Tensor

from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.engines.layer.checkpoint import LAYER_NAME, CheckpointForm, Tensors
from moe_autotune.engines.layer.layer import EngineLayer, default_dtype
from moe_autotune.engines.layer.questions import Answer, Question
from moe_autotune.engines.layer.space import LayerSpace
from moe_autotune.engines.sglang.triton.space import ACTIVATIONS
from moe_autotune.kernels.weights import ExpertWeights, hidden_dtype
from moe_autotune.server.kernel import AUTO

_METHODS = {"awq": "awq_marlin", "gptq": "gptq_marlin"}  # as SGLang converts those checkpoints by itself
_E8M0_BIAS = 127
# The families for which their kind of router does not settle it, since each model's class must declare its own.
_ROUTES_IN_KERNEL = {"cohere2_moe": True, **dict.fromkeys(("mixtral", "granitemoe", "hunyuan_v1_moe"), False)}


class SglangLayer(EngineLayer):
    def __init__(self, space: LayerSpace, device: torch.device, runner: str = "") -> None:
        """`runner` is what SGLang's settings leave of the kernel flag, if that is known."""
        self._problem = space.held_problem
        self._form = CheckpointForm(self._problem, space.setup)
        load_plugins()  # ours among them, which the setup's variables may switch on
        # SGLang's default mostly follows from the model's class, so it is named. Only int4's is left to the layer.
        is_int4_marlin = self._problem.precision is Precision.INT4 and space.kernel == "marlin"
        is_left = is_int4_marlin and space.setup.engine_picks
        try:
            self._publish(runner or (AUTO if is_left else space.kernel), device)
            with default_dtype(hidden_dtype(self._problem)), device:
                self.experts = self._build(is_presharded=not space.splits_blocks)
                self._router = TopK(self._problem.top_k, layer_id=0, renormalize=True)
        except (ValueError, NotImplementedError) as error:
            raise UnavailableError(f"SGLang cannot build it here: {error}") from error
        backend = self.experts.runner_backend
        self._router.bind_runner_backend(backend, routing_method_type=self.experts.routing_method_type)
        self.chosen_class = backend.value if backend else space.kernel
        method = getattr(self.experts, "scheme", None) or self.experts.quant_method
        self.ran_class = f"{type(method).__name__}/{self.chosen_class}"

    @classmethod
    def answer(cls, question: Question, device: torch.device) -> Answer:
        """SGLang builds a layer for nearly any runner, and fails later. So a build shows only what it refuses."""
        gc.collect()  # the last layer's weights are in cycles
        if not question.space.setup.engine_picks:
            if question.is_expected:
                cls(question.space, device)
            return Answer()
        if not question.arguments:
            return Answer(doubt="it needs the serve command, with the model as that names it")
        try:
            runner = _settled_runner(question.arguments)
        except (Exception, SystemExit) as error:  # most often, the model's config is not on this machine
            first_line = str(error).partition("\n")[0]
            return Answer(doubt=f"{type(error).__name__}: {first_line:.200}")
        if runner == AUTO:  # the layer's quantization method decides
            runner = cls(question.space, device, AUTO).chosen_class
        return Answer(kernel=runner)

    @property
    def uses_e8m0(self) -> bool:
        return self.chosen_class == "deep_gemm" and bool(deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0)

    def load(self, weights: ExpertWeights) -> None:
        self._form.load(self.experts, weights, first_expert=0, respelt=self._respelt)

    def finish_loading(self) -> None:
        with default_dtype(hidden_dtype(self._problem)):
            self.experts.quant_method.process_weights_after_loading(self.experts)

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        return self.experts(hidden, self._router(hidden, logits))

    def _publish(self, runner: str, device: torch.device) -> None:
        """The layer reads the server's settings, and its place among the ranks, from the process."""
        ranks = self._problem.tp_size * self._problem.ep_size
        # "dummy" is SGLang's own word for having no model.
        settings = ServerArgs(
            model_path="dummy", tp_size=ranks, ep_size=self._problem.ep_size, moe_runner_backend=runner
        )
        place = runtime_context.SpawnRanks(world_rank=0, gpu_id=device.index)
        runtime_context.get_parallel().clear_stamp()
        runtime_context.publish(settings, role="scheduler", ranks=place)
        # The layer asks this group for its size, and nothing is sent through it.
        runtime_context.get_parallel().override_permanently(tp_group=SimpleNamespace(world_size=ranks, rank_in_group=0))
        initialize_moe_config()

    def _build(self, *, is_presharded: bool) -> FusedMoE:
        problem = self._problem
        return FusedMoE(
            num_experts=problem.num_experts,
            top_k=problem.top_k,
            hidden_size=problem.hidden_size,
            intermediate_size=problem.intermediate_size * problem.tp_size,
            layer_id=0,
            params_dtype=hidden_dtype(problem),
            quant_config=self._quantization(),
            prefix=LAYER_NAME,
            use_presharded_weights=is_presharded,  # it refines no blocks for such a checkpoint
            with_bias=problem.has_bias,
            routing_method_type=RoutingMethodType.Renormalize if self._can_route_in_kernel else None,
            activation=ACTIVATIONS[problem.activation.name],
            is_gated=problem.gated,
            gate_up_interleaved=self._form.interleaves,
            **self._swiglu_constants(),
        )

    @property
    def _can_route_in_kernel(self) -> bool:
        """If the model's router cannot, SGLang routes first, and FlashInfer keeps the tactics under other keys."""
        setup = self._form.setup
        return _ROUTES_IN_KERNEL.get(setup.family, setup.router not in ("sigmoid", "other"))

    def _swiglu_constants(self) -> dict[str, float | None]:
        activation = self._problem.activation
        if activation.beta:
            return {"gemm1_alpha": activation.alpha, "gemm1_clamp_limit": activation.limit}
        return {"swiglu_limit": activation.limit}

    @property
    def _has_fp4_among_fp8(self) -> bool:
        """As DeepSeek-V4 has, whose config says block FP8. Only gpt-oss's says MXFP4."""
        return self._form.method == "mxfp4" and not self._form.interleaves

    def _quantization(self) -> Any:
        method = self._form.method
        if method is None:
            return None
        if self._has_fp4_among_fp8:
            blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK] * 2}
            config = get_quantization_config("fp8").from_config(blocks)
            config.is_fp4_experts = True
            return config
        return get_quantization_config(_METHODS.get(method, method)).from_config(self._form.config())

    def _respelt(self, tensors: Tensors) -> Tensors:
        if self._has_fp4_among_fp8:
            scale = torch.exp2(tensors["weight_scale"].float() - _E8M0_BIAS)
            return {"weight": tensors["weight"].view(torch.int8), "weight_scale_inv": scale}
        return {"weight_bias" if name == "bias" else name: tensor for name, tensor in tensors.items()}


def _settled_runner(arguments: tuple[str, ...]) -> str:
    """What SGLang makes of its kernel flag for that model and this GPU, before it builds a layer."""
    settings = prepare_server_args(list(arguments))
    settings.resolve_once()
    return settings.resolved_dict()["moe_runner_backend"]
