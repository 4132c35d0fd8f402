"""What FlashInfer's CUTLASS MoE runs, its tactics and its memory. Needs neither FlashInfer nor torch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.backends.flashinfer_cutlass.call import OPERANDS, SCALE_TILE_COLUMNS, SCALE_TILE_ROWS, has_mixed_input
from moe_autotune.backends.flashinfer_cutlass.catalogue import Kernel, promising_order, stage_kernels
from moe_autotune.backends.flashinfer_cutlass.padding import padded
from moe_autotune.backends.flashinfer_cutlass.workspace import (
    ALIGNMENT,
    EXACT_ARCHS,
    EXACT_VERSION,
    call_bytes,
    largest_call_bytes,
    profiler_bytes,
)
from moe_autotune.backends.space import Candidates, Space
from moe_autotune.core.buckets import bucket_ladder
from moe_autotune.core.device import Family
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.problem import Problem
from moe_autotune.core.tactic import Params, Tactic
from moe_autotune.core.units import round_up
from moe_autotune.core.versions import release

STAGES = ("gemm1", "gemm2")
FUSED = "fused_finalize"  # a parameter that is false, or left out
FALLBACK_ID = -1  # the first tactic of its stage
OLDEST_VERSION = "0.6.16"  # the first with `profile_ids` and `workspace_buffer`

_ARCHS = (90, 100, 103, 107, 110, 120, 121)
_MAX_ID = 2**16
_LAST_UNGUARDED_VERSION = "0.7.4"


def fuses_finalize(problem: Problem, params: Params) -> bool:
    """A tactic's `use_fused_finalize`: whether its ids are from the lists that have GEMMs which sum with atomics."""
    return not problem.deterministic and FUSED not in params


def unsafe_release(problem: Problem, versions: Mapping[str, str]) -> str | None:
    """Why that FlashInfer's CUTLASS kernel must not be given the problem, in one line."""
    return unguarded_release(versions) if problem.format.block_scaled and problem.ep_size > 1 else None


def unguarded_release(versions: Mapping[str, str]) -> str | None:
    """The same for any block FP8 layer under EP."""
    version = versions.get("flashinfer")
    if version is None or release(version) > release(_LAST_UNGUARDED_VERSION):
        return None
    return (
        f"FlashInfer {version} is unsafe for block FP8 under EP, where a batch may have no token for a rank "
        f"(use {EXACT_VERSION} or later, or another kernel)"
    )


@dataclass(frozen=True)
class CutlassSpace(Space):
    """A tactic is the pair of ids that `cutlass_fused_moe` takes as `profile_ids`."""

    may_vary: bool = False  # whether search may pick a tactic whose results differ from run to run

    name = "flashinfer_cutlass"
    runner = f"{__package__}.runner:CutlassRunner"
    depends_on = ("flashinfer",)
    engines = ("vllm", "sglang")
    first_use_note = (
        "FlashInfer compiles its CUTLASS kernels on first use, which can take many minutes. "
        "That happens once per version, and flashinfer-jit-cache spares most of it."
    )

    @cached_property
    def kernel_problem(self) -> Problem:
        """The problem after padding."""
        return padded(self.problem)

    @property
    def has_mixed_input(self) -> bool:
        return has_mixed_input(self.problem.precision, self.device)

    @property
    def can_fuse(self) -> bool:
        """Whether the problem has tactics with fused finalize, whether or not they are searched."""
        return not (self.problem.deterministic or self.problem.format.block_scaled or self.has_mixed_input)

    @property
    def stage_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """N and K of each GEMM, after padding."""
        kernel = self.kernel_problem
        return (kernel.up_size, kernel.hidden_size), (kernel.hidden_size, kernel.intermediate_size)

    def _unsupported(self) -> str | None:
        problem, arch, precision = self.problem, self.device.arch, self.problem.precision
        if arch not in _ARCHS:
            return f"needs a Hopper or Blackwell GPU, not sm{arch}"
        if precision not in OPERANDS:
            return f"has no {precision} kernels"
        if problem.per_channel:
            return "takes fp8 scales per tensor, not per channel"
        if precision.facts.is_four_bit and not (self.device.has_fp4 or self.has_mixed_input):
            return f"runs {precision} on sm100 and later, not sm{arch}"
        if precision.facts.is_four_bit and (problem.hidden_size % 2 or problem.intermediate_size % 2):
            return f"needs even sizes, since {precision} packs two values to a byte"
        if precision is Precision.FP8_BLOCK:
            if self.device.family is not Family.HOPPER:
                return f"runs fp8_block on sm90 only, not sm{arch}"
            if problem.gated and problem.intermediate_size % FP8_BLOCK:
                return f"needs gate and up rows in whole blocks of {FP8_BLOCK}, not {problem.intermediate_size} each"
        return None

    def unavailable(self, versions: Mapping[str, str]) -> str | None:
        if (version := versions.get("flashinfer")) is None:
            return "needs FlashInfer: pip install flashinfer-python"
        if release(version) < release(OLDEST_VERSION):
            return f"needs flashinfer-python {OLDEST_VERSION} or later, not {version}"
        return unsafe_release(self.problem, versions)

    def conditions(self) -> dict[str, str]:
        return {FUSED: "off"} if self._keeps_unfused else {}

    def build_allowance_s(self) -> float:
        return 600.0 if self.problem.format.block_scaled else 0.0  # it runs nvcc for new batch sizes

    def default(self, tokens: int) -> Tactic:
        unfused = {FUSED: False} if self._keeps_unfused else {}
        return Tactic(self.name, {**dict.fromkeys(STAGES, FALLBACK_ID), **unfused})

    def must_repeat(self, tactic: Tactic) -> bool | None:
        return False if self.may_vary and self.can_fuse else super().must_repeat(tactic)

    def parameter_names(self) -> tuple[str, ...]:
        return *STAGES, FUSED

    @property
    def _keeps_unfused(self) -> bool:
        return self.can_fuse and not self.may_vary

    def _known_kernels(self) -> tuple[list[Kernel], list[Kernel]] | None:
        listed = replace(self.problem, deterministic=True) if self._keeps_unfused else self.problem
        return stage_kernels(listed, self.device.arch)

    def candidates(self, tokens: int) -> Candidates:
        """The ids of FlashInfer 0.7.6.post1, where known. Tuning asks the installed module instead."""
        first, second = self._known_kernels() or ([], [])
        shapes = [self.stage_shapes[0]] * len(first) + [self.stage_shapes[1]] * len(second)
        fitting = [kernel.takes(*shape) for kernel, shape in zip(first + second, shapes, strict=True)]
        stage_ids = (range(len(first)), range(len(first), len(fitting)))
        return self.candidates_among(tokens, stage_ids, fitting.__getitem__)

    def candidates_among(self, tokens: int, stage_ids: Sequence[range], can_run: Callable[[int], bool]) -> Candidates:
        """The candidates when each GEMM owns these ids."""
        if self.problem.format.block_scaled:  # it lists tactics, but ignores them
            return Candidates(self.default(tokens), opaque=True)
        orders: list[Sequence[int]] = [range(len(ids)) for ids in stage_ids]
        known = self._known_kernels()
        if known and list(map(len, known)) == list(map(len, stage_ids)):
            orders = [promising_order(kernels, self.problem, tokens) for kernels in known]
        stages = []
        for stage, ids, order in zip(STAGES, stage_ids, orders, strict=True):
            others = [ids[position] for position in order if position]  # the first is the default
            if changes := tuple({stage: tactic_id} for tactic_id in others if can_run(tactic_id)):
                stages.append(changes)
        return Candidates(self.default(tokens), tuple(stages), opaque=True)

    def rejects(self, tactic: Tactic, tokens: int) -> str | None:
        if tactic.params.keys() - {FUSED} != set(STAGES):
            return f"its parameters must be {', '.join(STAGES)}"
        if tactic.params.get(FUSED, False) is not False:
            return f"{FUSED} must be false, or left out"
        lowest = 0
        for stage in STAGES:
            value = tactic.params[stage]
            # GEMM2's ids follow GEMM1's. Where each range ends, only the compiled module knows.
            if type(value) is not int or not (value == FALLBACK_ID or lowest <= value < _MAX_ID):
                return f"{stage} is {value!r:.40}, not {FALLBACK_ID} or an id from {lowest} up"
            if value != FALLBACK_ID and self.problem.format.block_scaled:
                return f"{stage} is {value}, but fp8_block has only the tactic {FALLBACK_ID}"
            lowest = max(value, 0) + 1
        return None

    def workspace_bytes(self, tokens: int) -> int:
        return sum(self.staging_bytes(tokens).values()) + largest_call_bytes(self.kernel_problem, self.device, tokens)

    def transient_bytes(self, tokens: int) -> int:
        """A float32 score for each local expert and token, which FlashInfer's wrapper makes though it is not used."""
        return 4 * self.problem.num_local_experts * tokens

    def staging_bytes(self, tokens: int) -> dict[str, int]:
        """The buffers ahead of the kernel's own, which hold inputs and output in the form that it takes."""
        problem, hidden = self.problem, self.kernel_problem.hidden_size
        is_padded = hidden != problem.hidden_size
        has_mxfp8_input = problem.precision is Precision.MXFP4 and not self.has_mixed_input
        per_token = {
            "padded_input": 2 * hidden * is_padded,
            "padded_output": 2 * hidden * is_padded,
            "quantized_input": hidden * (problem.precision is Precision.FP8 or has_mxfp8_input),
            "input_scales": hidden // 32 * has_mxfp8_input,
            "shifted_ids": 4 * problem.top_k * bool(problem.num_experts % problem.ep_size),
        }
        return {name: round_up(tokens * size, ALIGNMENT) for name, size in per_token.items() if size}

    def packing_bytes(self) -> int:
        kernel = self.kernel_problem
        # Rearranging copies one expert's matrix at a time, FP4 scales are rewritten whole, and padding copies all.
        scales = 0
        if group := kernel.format.scale_group:
            rows = round_up(kernel.up_size, 128) + kernel.intermediate_size
            scales = kernel.num_local_experts * rows * round_up(kernel.hidden_size, 128) // group
        return kernel.expert_bytes + scales + (kernel.weight_bytes if kernel != self.problem else 0)

    def call_memory(self) -> CallMemory:
        workspace_bytes = functools.partial(call_bytes, self.kernel_problem, self.device)
        return _CutlassMemory(self.name, self.problem, self.device, workspace_bytes, space=self)

    def caveats(self, versions: Mapping[str, str]) -> list[str]:
        problem, kernel, arch = self.problem, self.kernel_problem, self.device.arch
        caveats = [
            f"The kernel takes the {name} size padded from {before} to {after}."
            for name, before, after in (
                ("hidden", problem.hidden_size, kernel.hidden_size),
                ("intermediate", problem.intermediate_size, kernel.intermediate_size),
            )
            if before != after
        ]
        if reason := unsafe_release(problem, versions):
            caveats.append(f"{reason}.")
        if arch not in EXACT_ARCHS:
            caveats.append(f"Workspace sizes are estimates on sm{arch}: the formula is exact for sm90 and sm100.")
        if (version := versions.get("flashinfer", EXACT_VERSION)) != EXACT_VERSION:
            caveats.append(f"Workspace sizes are estimates for FlashInfer {version}: exact for {EXACT_VERSION}.")
        if arch == 100 and problem.precision is Precision.FP8:
            caveats.append("For fp8 on sm100, CUTLASS's own scratch (about 1 MiB of the workspace) is a lower bound.")
        if self.has_mixed_input:
            caveats.append("For mxfp4 on an H20 or H100 SXM, the workspace can differ from this by up to 50 KiB.")
        return caveats


class _CutlassMemory(CallMemory):
    space: CutlassSpace

    def hidden_bytes(self, tokens: int) -> int:
        return tokens * self.space.kernel_problem.hidden_size * self.problem.hidden_item_bytes

    def quantized_input_bytes(self, tokens: int) -> list[int]:
        precision, hidden = self.problem.precision, self.space.kernel_problem.hidden_size
        if precision is Precision.FP8:
            return [tokens * hidden]
        group = precision.facts.scale_group
        if not group or self.space.has_mixed_input:
            return []  # for block FP8, the kernel quantizes into its workspace
        value_bytes = tokens * hidden // 2 if precision is Precision.NVFP4 else tokens * hidden
        scale_bytes = round_up(tokens, SCALE_TILE_ROWS) * round_up(hidden // group, SCALE_TILE_COLUMNS)
        return [value_bytes, scale_bytes]

    def tuner_bytes(self, cap: int) -> int:
        """The profiler never frees its last buffer: GEMM2's, for the top bucket."""
        return profiler_bytes(self.space.kernel_problem, self.device, cap, 2)

    def tuner_peak_bytes(self, cap: int) -> int:
        """The profiler allocates each buffer before it frees the one before."""
        kernel = self.space.kernel_problem
        gemms: tuple[Literal[1, 2], ...] = (1, 2)
        sizes = [profiler_bytes(kernel, self.device, tokens, gemm) for gemm in gemms for tokens in bucket_ladder(cap)]
        return max(map(sum, pairwise(sizes)))
