"""A layer's weights in the form that its backend takes, kept up with the parameters that they came from."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_autotune.backends.runner import Packed, unpacked
from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.weights import ExpertWeights, Projection, check_weights

Pack = Callable[..., Packed]  # as `Runner.pack`


def expert_weights(problem: Problem, gate_up: Tensor | Projection, down: Tensor | Projection) -> ExpertWeights:
    weights = ExpertWeights(_projection("gate_up", gate_up), _projection("down", down))
    check_weights(problem, weights)
    for name, tensor in weights.tensors().items():
        if not tensor.is_meta and not tensor.untyped_storage().nbytes():
            raise freed_error(name)
    return weights


def freed_error(name: str) -> InputError:
    return InputError(
        f"The memory of {name} has been freed, as offloading does. Bring it back before the call, or pass the "
        "weights that are loaded now to set_weights."
    )


class LayerWeights:
    """`packed` follows a module's parameters when they are replaced or loaded anew, unless it has consumed them."""

    def __init__(self, problem: Problem, weights: ExpertWeights, pack: Pack, *, consume: bool) -> None:
        self._problem = problem
        self._pack = pack
        self._device = weights.gate_up.weight.device
        self._take(weights, consume=consume)

    def refresh(self) -> None:
        """Pack again if a parameter has changed. It is called for every eager batch, so the usual way out is short."""
        if self._failure:
            raise InputError(self._failure)
        for source in self._watched:
            if source.has_changed():
                self._follow({})
                return

    def replace(self, old: Tensor, new: Tensor) -> None:
        """A module is about to put `new` in the place of `old`."""
        if names := [name for name, source in self._sources.items() if source.tensor() is old]:
            self._follow(dict.fromkeys(names, new))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has weights of its own, and follows nothing."""
        return {**vars(self), "_pack": None, "_sources": {}, "_watched": [], "_failure": None}

    def _take(self, weights: ExpertWeights, *, consume: bool) -> None:
        detached = ExpertWeights(*map(_detached, weights))
        with torch.no_grad():
            self.packed = dict(self._pack(detached, consume=consume))
        tensors = weights.tensors()
        follows = not consume and any(isinstance(tensor, nn.Parameter) for tensor in tensors.values())
        self._failure: str | None = None
        self._sources = {name: _Source(tensor, self.packed) for name, tensor in tensors.items()} if follows else {}
        self._watched = [source for source in self._sources.values() if source.is_parameter]
        if follows:
            _followers().add(self)

    def _follow(self, replaced: dict[str, Tensor]) -> None:
        tensors = {name: replaced.get(name, source.tensor()) for name, source in self._sources.items()}
        try:
            weights = expert_weights(self._problem, *unpacked(tensors))
            if weights.gate_up.weight.device != self._device:
                raise InputError(f"They are on {weights.gate_up.weight.device}, and the layer is on {self._device}.")
        except InputError as error:
            if replaced:  # the next of a state dict's tensors may put it right
                self._sources |= {name: _Source(tensor, self.packed) for name, tensor in replaced.items()}
                self._failure = f"The layer's parameters were replaced by ones that it cannot take. {error}"
            else:  # `to()` or offloading has moved the module, and the layer stays as it is
                for source in self._watched:
                    source.settle()
        else:
            self._take(weights, consume=False)


class _Source:
    """A tensor that was packed, and its state at that time."""

    def __init__(self, tensor: Tensor, packed: Packed) -> None:
        self.is_parameter = isinstance(tensor, nn.Parameter)
        address = tensor.untyped_storage().data_ptr()
        self._is_shared = any(each.untyped_storage().data_ptr() == address for each in packed.values())
        # What the backend has copied must be free to go, since the caller may need its memory.
        is_kept = self._is_shared or tensor.dim() < 3
        self.tensor: Callable[[], Tensor | None] = (lambda: tensor) if is_kept else weakref.ref(tensor)
        self.settle()

    def has_changed(self) -> bool:
        return self._current_state() != self._state

    def settle(self) -> None:
        self._state = self._current_state()

    def _current_state(self) -> object:
        tensor = self.tensor()
        if tensor is None:
            return None
        if self._is_shared or tensor.is_inference():  # the first needs no count of writes, and the second keeps none
            return tensor.data_ptr()
        return tensor.data_ptr(), tensor._version


@functools.cache
def _followers() -> "weakref.WeakSet[LayerWeights]":
    """A tensor does not know its module, so only torch's global hook hears of `load_state_dict(assign=True)`."""
    followers: weakref.WeakSet[LayerWeights] = weakref.WeakSet()

    def hear(module: nn.Module, name: str, new: nn.Parameter | None) -> None:
        old = module._parameters.get(name)
        if old is not None and new is not None and new is not old:
            for follower in list(followers):
                follower.replace(old, new)

    nn.modules.module.register_module_parameter_registration_hook(hear)
    return followers


def _projection(name: str, given: Tensor | Projection) -> Projection:
    projection = Projection(given) if isinstance(given, Tensor) else given
    if not isinstance(projection, Projection) or not all(isinstance(t, Tensor) for t in projection.tensors().values()):
        raise InputError(f"{name} must be a tensor, or a Projection of tensors.")
    return projection


def _detached(projection: Projection) -> Projection:
    return Projection(**{field: tensor.detach() for field, tensor in projection.tensors().items()})
