"""Cutting a call's tensors into pieces, for either engine."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.core.buckets import even_pieces
from moe_autotune.core.units import format_bytes, round_up
from moe_autotune.server.pieces import PIECE_MULTIPLE, Bound, caveat, piece_tokens

Arguments = dict[str, Any]


class Cutter:
    """Where one layer's batches are cut."""

    def __init__(self, piece_tokens: int) -> None:
        self.piece_tokens = max(piece_tokens, PIECE_MULTIPLE)
        self._has_cut = False

    def cut(self, tokens: int) -> list[slice]:
        """Even pieces are the fastest. But vLLM measures its memory on the first batch, which must show a full one."""
        if self._has_cut or tokens <= self.piece_tokens:
            return even_pieces(tokens, self.piece_tokens, PIECE_MULTIPLE)
        self._has_cut = True
        size = self.piece_tokens // PIECE_MULTIPLE * PIECE_MULTIPLE
        return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]

    def pieces(
        self, call: Arguments, tokens: int, per_token: Iterable[str], scales: str, is_swizzled: bool
    ) -> Iterator[tuple[slice, Arguments]]:
        """Each piece's rows and arguments. `per_token` and `scales` name the arguments to cut."""
        for rows in self.cut(tokens):
            piece = dict(call)
            if tokens > self.piece_tokens:
                piece |= {name: call[name][rows] for name in per_token if call.get(name) is not None}
                piece[scales] = cut_scales(call.get(scales), rows, tokens, is_swizzled)
            yield rows, piece


def can_cut_scales(scales: Tensor | None, tokens: int, is_swizzled: bool) -> bool:
    """Whether an input's scales are one for all tokens, or a row for each."""
    if scales is None or scales.numel() == 1:
        return True
    rows = _stored_rows(tokens, is_swizzled)
    if scales.dim() == 1:
        return len(scales) % rows == 0
    return len(scales) == rows


def cut_scales(scales: Tensor | None, piece: slice, tokens: int, is_swizzled: bool) -> Tensor | None:
    """One piece's part of them, in the same layout."""
    if scales is None or scales.numel() == 1:
        return scales
    per_row = len(scales) // _stored_rows(tokens, is_swizzled)
    stop = _stored_rows(piece.stop, is_swizzled)
    part = scales[piece.start * per_row : stop * per_row]
    is_by_column = scales.dim() == 2 and not scales.is_contiguous() and scales.stride(0) == 1
    return part.t().contiguous().t() if is_by_column else part


def describe_pieces(kernel: str, bound: Bound, memory: CallMemory) -> str:
    """The line for the log."""
    tokens = piece_tokens(bound, memory)
    workspace = format_bytes(memory.workspace_bytes(tokens))
    return (
        f"moe-autotune runs {kernel} in pieces of up to {tokens:,} tokens, with about {workspace} of workspace: "
        f"{memory.problem}. {caveat(bound, memory) or ''}"
    )


def _stored_rows(tokens: int, is_swizzled: bool) -> int:
    return round_up(tokens, PIECE_MULTIPLE) if is_swizzled else tokens
