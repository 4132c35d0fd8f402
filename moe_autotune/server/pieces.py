"""The one rule for pieces: how large they are, and where they step aside. The plugin, `plan` and `tune` ask it."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.backends.flashinfer_cutlass.call import SCALE_TILE_ROWS
from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS, MAX_TOKENS
from moe_autotune.core.errors import InputError
from moe_autotune.core.units import ceil_div, format_bytes, round_up
from moe_autotune.core.values import parse_bytes, shown
from moe_autotune.core.variables import WORKSPACE_VARIABLE

# Swizzled FP4 scales interleave this many rows, so they can be cut only at its multiples.
PIECE_MULTIPLE = SCALE_TILE_ROWS
# Each piece reads the weights again. In NVIDIA's timings (aiconfigurator), this many rows make that cost about 2%.
ROWS_PER_EXPERT = 512

# Obstacles that a plugin finds in the layer itself, and `plan` in the job.
SUMS_EXPERTS_ITSELF = "the model sums each token's experts itself, from the rows of the whole batch"
OFFLOADS_EXPERTS = "experts that are kept off the GPU would be fetched for every piece"
RESERVES_WORKSPACE = "SGLang reserves this kernel's workspace for the largest batch as it loads the weights"

_OFF = ("", "0", "off", "false", "no", "none")
HIGH_THROUGHPUT = "deepep_high_throughput"
# vLLM's names for those that hand the kernel a plain list of tokens. None of SGLang's is among them.
_PLAIN_EXCHANGES = (
    *("allgather_reducescatter", "naive", "pplx", HIGH_THROUGHPUT),
    *("flashinfer_nvlink_one_sided", "flashinfer_nvlink_two_sided", "flashinfer_all2allv"),
)


@dataclass(frozen=True)
class Bound:
    """A value of MOE_AUTOTUNE_WORKSPACE."""

    size_bytes: int | None = None  # None is `auto`

    def __str__(self) -> str:
        return "auto" if self.size_bytes is None else format_bytes(self.size_bytes)


def parse_bound(text: str) -> Bound | None:
    """None where it is switched off."""
    word = text.strip().strip("\"'").strip()  # Docker's --env-file keeps quotes
    if word.lower() in _OFF:
        return None
    if word.lower() == "auto":
        return Bound()
    try:
        return Bound(parse_bytes(word, WORKSPACE_VARIABLE))
    except InputError:
        raise InputError(f"{WORKSPACE_VARIABLE} is {shown(text)}; it must be auto, or a size such as 4GiB.") from None


@dataclass(frozen=True, kw_only=True)
class KernelContext:
    """What surrounds a layer's kernel, as far as pieces care."""

    kernel: str  # as the engine's kernel flag calls it
    exchange: str | None = None  # how tokens reach other ranks' experts; None where they do not travel
    is_batched: bool = False  # whether each expert gets a fixed number of rows
    has_lora: bool = False


def obstacle(context: KernelContext) -> str | None:
    """Why pieces would be wrong there, or would save nothing. It follows "because" in a sentence."""
    if context.is_batched:
        return "the kernel takes a fixed number of rows for each expert, and not a list of tokens"
    if context.has_lora:
        return "LoRA keeps an adapter's number for each token of the whole batch"
    if context.exchange not in (None, *_PLAIN_EXCHANGES):
        return f"{context.exchange[:60]} does not hand the kernel a plain list of tokens"
    if context.exchange == HIGH_THROUGHPUT and context.kernel == "deep_gemm":
        return f"with {HIGH_THROUGHPUT}, DeepGEMM already makes room only for the rows that arrive"
    return None


def auto_piece_tokens(num_experts: int, top_k: int, top_bucket: int = DEFAULT_TUNE_MAX_NUM_TOKENS) -> int:
    """A piece's size where memory sets no limit. The experts are those of all ranks, which all see every token.

    Batches of the sizes that are tuned run whole: few experts need little workspace for them, and cutting would only
    slow them down. A cap that was raised for an engine's sake does not grow the piece.
    """
    busy_tokens = round_up(ceil_div(ROWS_PER_EXPERT * num_experts, top_k), PIECE_MULTIPLE)
    whole_tokens = min(top_bucket, DEFAULT_TUNE_MAX_NUM_TOKENS)
    return max(busy_tokens, whole_tokens)


def piece_tokens(bound: Bound, memory: CallMemory) -> int:
    """The most that the kernel is given at once. Never below `PIECE_MULTIPLE`, even if that breaks the bound."""
    if bound.size_bytes is None:
        return auto_piece_tokens(memory.problem.num_experts, memory.problem.top_k)
    sizes = range(PIECE_MULTIPLE, MAX_TOKENS, PIECE_MULTIPLE)
    return largest_piece(sizes, memory.workspace_bytes, bound.size_bytes)


def largest_piece(sizes: Sequence[int], needed_bytes: Callable[[int], int], room_bytes: int) -> int:
    """The last of the sizes that fits the room, or else the first."""
    fitting = bisect_right(sizes, room_bytes, key=needed_bytes)
    return sizes[max(fitting - 1, 0)]


def caveat(bound: Bound, memory: CallMemory) -> str | None:
    """What a user who gave that size should know, as a sentence."""
    tokens, problem = piece_tokens(bound, memory), memory.problem
    needed_bytes = memory.workspace_bytes(tokens)
    if bound.size_bytes is not None and needed_bytes > bound.size_bytes:
        return f"The smallest piece, of {tokens} tokens, needs {format_bytes(needed_bytes)}, which is over {bound}."
    rows = tokens * problem.top_k // problem.num_experts
    if rows < ROWS_PER_EXPERT:
        return f"A piece gives each expert {rows} rows, and fewer than {ROWS_PER_EXPERT} slow large batches down."
    return None
