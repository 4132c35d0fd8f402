"""Runs transformers' experts through `TunedMoE`: `register(cache_dir)`, then experts_implementation="moe_autotune"."""

import contextlib
import dataclasses
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_autotune.cache.folder import cache_paths
from moe_autotune.cache.selection import CacheSet, choose
from moe_autotune.core.environment import current_environment
from moe_autotune.core.errors import CacheError, UnavailableError
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.core.units import ceil_div
from moe_autotune.core.versions import release
from moe_autotune.engines.transformers import weights as layouts
from moe_autotune.kernels.weights import hidden_dtype
from moe_autotune.runtime import TunedMoE

NAME = "moe_autotune"
OLDEST_TRANSFORMERS = "5.7"  # earlier ones let an implementation register, and then refuse its name
_BACKENDS = {"cpu": "cpu", "cuda": "triton"}  # those that read the weights where they lie
_ROUTES_WARNING = (
    "transformers calls these experts with one route in each row, as its all-to-all expert parallelism does. "
    "The cache is for the model's top-k, so such calls use default tactics."
)


def register(cache_dir: str | os.PathLike[str], *, fallback: bool = False) -> None:
    """Make experts_implementation="moe_autotune" serve from the caches in a folder, or from one cache file.

    Each layer finds its cache on its first call, and raises `CacheError` if none fits it and this machine. With
    `fallback` it warns and uses default tactics instead. For inference only.
    """
    try:
        import transformers

        if release(transformers.__version__) < release(OLDEST_TRANSFORMERS):
            raise ImportError(f"{transformers.__version__} is installed")
        from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward
    except ImportError as error:
        raise UnavailableError(
            f"This needs transformers {OLDEST_TRANSFORMERS} or later ({error}). Install or upgrade it."
        ) from None
    if not fallback:
        cache_paths(cache_dir)  # refuse a wrong path now, not after the model has loaded
    source = Path(cache_dir).absolute()
    ExpertsInterface.register(NAME, _Experts(source, fallback, grouped_mm_experts_forward))
    with contextlib.suppress(ImportError):  # FP8 experts have a registry of their own, where they exist
        from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface, fp8_grouped_mm_experts_forward

        FP8ExpertsInterface.register(NAME, _Experts(source, fallback, fp8_grouped_mm_experts_forward))


class _Binding(nn.Module):
    """An experts module's layer. It is a child module only to hear of `to()`, when it must let go of the weights."""

    def __init__(self) -> None:
        super().__init__()
        self.release()

    def release(self) -> None:
        self.made_for: tuple[object, ...] = ()
        self.call: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # None leaves it to transformers

    def _apply(self, *_: Any, **__: Any) -> "_Binding":
        self.release()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Binding, ()  # a copy of the model binds to its own weights


class _Experts:
    """The function that transformers calls, and what all layers share."""

    def __init__(self, source: Path, fallback: bool, stock_forward: Callable[..., Tensor]) -> None:
        self._source, self._fallback, self._stock_forward = source, fallback, stock_forward
        self._workspaces: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()
        self._has_warned_of_routes = False

    def __call__(self, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        binding = getattr(module, NAME, None)
        if not (torch.compiler.is_compiling() and binding is not None and binding.made_for):
            binding = self._bind(module, top_k_index.shape[-1])
        if binding.call is None:
            return self._stock_forward(module, hidden_states, top_k_index, top_k_weights)
        return binding.call(hidden_states, top_k_index, top_k_weights)

    @torch.compiler.disable
    def _bind(self, module: Any, top_k: int) -> Any:
        if not hasattr(module, NAME):
            module.add_module(NAME, _Binding())
            module.register_forward_pre_hook(_before_forward)
            module.register_load_state_dict_pre_hook(_unbind)
            module.register_state_dict_post_hook(layouts.correct_state_dict)
        binding = getattr(module, NAME)
        if binding.made_for != (self, top_k, *_weights_identity(module)):
            binding.release()
            with torch.inference_mode(False), torch.no_grad():
                binding.call = self._make_call(module, top_k)
            binding.made_for = (self, top_k, *_weights_identity(module))
        return binding

    def _make_call(self, module: Any, top_k: int) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        gate = layouts.find_gate(module)
        if reason := _obstacle(module, gate):
            # Attributed to this line, so that Python shows it once however many layers a model has.
            message = f"{type(module).__name__} {reason}, so it runs transformers' grouped_mm, untuned."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            layouts.restore_order(module)
            return None
        assert gate is not None
        device = module.down_proj.device
        try:
            caches = CacheSet.load(self._source)
        except CacheError:  # `from_folder` reports it
            caches = CacheSet.of()
        problem = _tuned_problem(caches, _local_problem(module, gate.activation, top_k), module)
        rank = problem.ep_ranks[0]
        is_route_by_route = _is_route_by_route(problem, caches.problems(_BACKENDS[device.type]))
        if is_route_by_route and not self._has_warned_of_routes:
            self._has_warned_of_routes = True
            warnings.warn(_ROUTES_WARNING, RuntimeWarning, stacklevel=1)
        with _without_fallback_warning() if is_route_by_route else contextlib.nullcontext():
            layer = TunedMoE.from_folder(
                self._source,
                problem,
                *layouts.kernel_weights(module, gate.interleaved),
                ep_rank=rank,
                backend=_BACKENDS[device.type],
                workspace=self._workspaces.get((problem, device)),
                fallback=self._fallback or is_route_by_route,
            )
        self._workspaces[problem, device] = layer.workspace
        first, dtype = problem.first_expert(rank), hidden_dtype(problem)

        def call(hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            # Ids arrive local, and those of other ranks as the sentinel one past the last, which adds nothing.
            # Under autocast the hidden states need not have the weights' type.
            return layer(hidden.to(dtype), ids + first if first else ids, weights).to(hidden.dtype)

        return call


def _is_route_by_route(problem: Problem, tuned: Sequence[Problem]) -> bool:
    """Whether these experts were tuned for their model's top-k, and are called with one route in each row."""
    if problem.top_k != 1:
        return False
    shares = (_share_of(dataclasses.replace(each, top_k=1)) for each in tuned)
    return problem not in tuned and problem in shares


def _tuned_problem(caches: CacheSet, local: Problem, module: Any) -> Problem:
    """The tuned problem whose share is `local`. A module cannot say how the whole layer was split."""
    device = module.down_proj.device
    backend = _BACKENDS[device.type]
    is_split = getattr(module, "_is_expert_parallel", False)
    problems = [p for p in caches.problems(backend) if _share_of(p) == local and (p.ep_size > 1) == is_split]
    candidates = [results for problem in problems for results in caches.candidates(problem, backend)]
    if chosen := choose(candidates, current_environment(device)):
        return chosen.problem
    return problems[0] if problems else local  # for an error that says what is stale


@contextlib.contextmanager
def _without_fallback_warning() -> Iterator[None]:
    """Its advice to tune again would not help."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using untuned default tactics")
        yield


def _obstacle(module: Any, gate: layouts.Gate | None) -> str | None:
    weight = module.down_proj
    if getattr(module, "has_post_expert_norm", False):
        return "normalises each expert's output"
    if gate is None:
        return "has an activation that no backend computes"
    if (precision := layouts.find_precision(module)) is None:
        return f"holds {weight.dtype} weights in a form that no backend reads"
    if weight.device.type not in _BACKENDS or (precision.quantized and _BACKENDS[weight.device.type] == "cpu"):
        return f"holds {precision} weights on {weight.device.type}"
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        return "has offloaded weights"
    # A sharded module lends us its local tensors for one call, so nothing could take their place.
    if type(weight) is not nn.Parameter and layouts.needs_rearranging(module, gate.interleaved):
        return "has sharded weights that cannot be rearranged"
    return None


def _local_problem(module: Any, activation: Activation, top_k: int) -> Problem:
    down = module.down_proj.mT if module.is_transposed else module.down_proj
    experts, hidden_size, intermediate_size = down.shape
    ranks = ceil_div(top_k, experts)  # only under expert parallelism can top-k exceed the local experts
    precision = layouts.find_precision(module)
    assert precision is not None
    return Problem(
        num_experts=experts * ranks,
        ep_size=ranks,
        top_k=top_k,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        precision=precision,
        activation=activation,
        has_bias=module.has_bias,
    )


def _share_of(problem: Problem) -> Problem:
    """The problem as `_local_problem` would see one of its ranks."""
    experts = problem.num_local_experts
    ranks = ceil_div(problem.top_k, experts)
    return dataclasses.replace(problem, num_experts=experts * ranks, ep_size=ranks, tp_size=1, deterministic=False)


def _weights_identity(module: Any) -> list[tuple[int, int]]:
    """Changes when a weight is replaced, or when a bias, of which the layer may hold a copy, is written."""
    tensors = [getattr(module, name) for name in layouts.tensor_names(module)]
    return [(t.data_ptr(), t._version if t.dim() == 2 and not t.is_inference() else 0) for t in tensors]


def _before_forward(module: Any, _: object) -> None:
    if module.config._experts_implementation != NAME:
        _unbind(module)


def _unbind(module: Any, *_: object) -> None:
    getattr(module, NAME).release()
    layouts.restore_order(module)
