"""Whether pieces give what the whole batch gives. An engine can change what an argument means, and keep its name.

A warm-up's own batch would show little: its tokens are all alike, or all padding. So the check makes up a small one.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from moe_autotune.core.buckets import MAX_TOKENS
from moe_autotune.engines.plugin.cutting import Arguments, Cutter, cut_scales
from moe_autotune.engines.plugin.graphs import is_capturing
from moe_autotune.engines.plugin.joint_tuning import tuner_paused
from moe_autotune.server.pieces import PIECE_MULTIPLE

# The batch is as long as the smallest piece, and so keeps within any bound. Only swizzled scales cannot be cut
# that short, so with those the last piece comes on top.
_LAST_PIECE_TOKENS = 32
# A short piece may get another kernel, or its own FP8 or FP4 scale. Two roundings to FP4 can differ by a quarter.
_ROW_TOLERANCE = 0.5
_WRONG_SHARE = 0.05  # of the rows: a kernel that routes may break a near tie otherwise in a short piece
_MOST_TRIALS = 256  # that show nothing: enough to outlast a warm-up of zeros in every layer
_SIGN_BIT = 0x80
_LOGIT_STEP = 1 / 32  # keeps 512 logits apart in bf16


class Role(Enum):
    """Of an argument that has a row for each token."""

    HIDDEN = auto()
    IDS = auto()
    WEIGHTS = auto()
    LOGITS = auto()
    OUTPUT = auto()
    OTHER = auto()


Roles = Mapping[str, Role]


@dataclass(frozen=True)
class Sampler:
    """Makes the arguments of a small batch from those of a real call. The engine's random numbers are not touched."""

    roles: Roles
    num_experts: int

    def batch(self, call: Arguments, tokens: int, scales: str, is_swizzled: bool) -> Arguments:
        """For a call of that many tokens. Scales with a row for each token are borrowed, so it must be one to cut."""
        batch, count = dict(call), PIECE_MULTIPLE
        if has_row_scales(call.get(scales)):
            if is_swizzled:
                count = min(PIECE_MULTIPLE + _LAST_PIECE_TOKENS, tokens)
            batch[scales] = cut_scales(call[scales], slice(0, count), tokens, is_swizzled)
        for name, role in self.roles.items():
            if (given := call.get(name)) is not None:
                batch[name] = self._rows(role, given, count).to(given.device, given.dtype)
        return batch

    def _rows(self, role: Role, given: Tensor, count: int) -> Tensor:
        """Made on the host, so that no kernel of a rare type is needed."""
        shape = count, *given.shape[1:]
        host: dict[str, Any] = {"device": "cpu", "generator": torch.Generator().manual_seed(role.value)}
        if role is Role.OUTPUT:
            return torch.full(shape, torch.nan, device="cpu")
        if role is Role.IDS:
            return torch.rand(count, self.num_experts, **host).argsort(1)[:, : shape[1]].contiguous()
        if role is Role.WEIGHTS:
            return torch.rand(shape, **host) + 0.5
        if role is Role.LOGITS:
            return (torch.rand(shape, **host).argsort(-1) - shape[-1] // 2) * _LOGIT_STEP
        if role is Role.HIDDEN and given.element_size() > 1:
            return torch.randn(shape, **host)
        own = given[:count].cpu()[torch.arange(count, device="cpu") % len(given)]
        if role is Role.HIDDEN:  # quantized, so other signs tell the rows apart, and the scales stay right
            own.view(torch.uint8).bitwise_xor_(torch.randint(2, shape, dtype=torch.uint8, **host) * _SIGN_BIT)
        return own


class _InTwo(Cutter):
    def __init__(self) -> None:
        self.piece_tokens = 0  # so that even the small batch is cut

    def cut(self, tokens: int) -> list[slice]:
        first_tokens = PIECE_MULTIPLE if tokens > PIECE_MULTIPLE else tokens - _LAST_PIECE_TOKENS
        return [slice(0, first_tokens), slice(first_tokens, tokens)]


class _InconclusiveError(Exception):
    """The trial showed nothing, and a later one may."""


class PieceCheck:
    """The first layer of each kind is checked, and the others go by it."""

    def __init__(self) -> None:
        self._faults: dict[Hashable, str | None] = {}
        self._inconclusive: Counter[Hashable] = Counter()

    def has_checked(self, kind: Hashable) -> bool:
        return kind in self._faults

    def fault(self, kind: Hashable, run_small: Callable[[Cutter], Tensor], hidden: Tensor) -> str | None:
        """Why that kind of layer must not be cut, to follow "because". `run_small` gives a small batch's output."""
        if kind in self._faults:
            return self._faults[kind]
        if is_capturing(hidden):
            return None if self._inconclusive[kind] else "a CUDA graph was captured before its pieces could be checked"
        try:
            self._faults[kind] = _trial(run_small)
        except _InconclusiveError:
            self._inconclusive[kind] += 1
            if self._inconclusive[kind] == _MOST_TRIALS:
                self._faults[kind] = None
        return self._faults.get(kind)


def _trial(run_small: Callable[[Cutter], Tensor]) -> str | None:
    try:
        with tuner_paused():  # its ranks wait for each other, and the others may not be checking
            whole = on_host(run_small(Cutter(MAX_TOKENS)))
            in_pieces = on_host(run_small(_InTwo()))
        return _difference(whole, in_pieces)
    except (_InconclusiveError, torch.OutOfMemoryError) as error:
        raise _InconclusiveError from error
    except Exception as error:  # whatever has changed, the server must still start
        return f"a trial of its pieces failed ({error})"


def has_row_scales(scales: Tensor | None) -> bool:
    return scales is not None and scales.numel() > 1


def on_host(output: Tensor) -> Tensor:
    return output.to("cpu", copy=True)


def _difference(expected: Tensor, found: Tensor) -> str | None:
    """Row by row, and relative, since dummy weights give tiny outputs."""
    least = torch.finfo(expected.dtype).tiny
    norms = expected.double().flatten(1).norm(dim=1)
    errors = (found.double() - expected.double()).flatten(1).norm(dim=1)
    # A row that the whole batch leaves without numbers says nothing.
    is_wrong = norms.isfinite() & ~(errors <= _ROW_TOLERANCE * norms + least)
    wrong, telling = int(is_wrong.sum()), int((norms > 0).sum())
    if not telling:
        raise _InconclusiveError
    if wrong <= _WRONG_SHARE * telling:
        return None
    return f"its pieces give other results than the whole batch does, for {wrong} of {len(expected)} tokens"
