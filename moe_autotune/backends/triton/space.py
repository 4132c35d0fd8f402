"""The tactics of our Triton kernels: a `Schedule` as flat parameters.

Options are parameters that a tactic leaves out while they have their defaults. So a tactic that uses none is spelt
as it was before they existed, in caches, journals and deny rules.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from moe_autotune.backends.space import Candidates, Space, outside_choices
from moe_autotune.backends.triton.compiler import unfit_release
from moe_autotune.backends.triton.default import MAX_UNSORTED_BLOCK_M, default_tiling, expected_load
from moe_autotune.backends.triton.gemm_space import GemmSpace
from moe_autotune.backends.triton.ranking import ranked_tilings
from moe_autotune.backends.triton.refinements import Leader, epilogue_changes, main_loop_changes
from moe_autotune.core.formats import Precision
from moe_autotune.core.tactic import UNSET, Params, Tactic
from moe_autotune.kernels.triton.schedule import MAX_LOCAL_EXPERTS, MAX_UNSORTED_ROUTES, Schedule, Step, Tiling, steps
from moe_autotune.kernels.triton.scratch import scratch_bytes

_PRECISIONS = (Precision.BF16, Precision.FP16, Precision.FP8, Precision.FP8_BLOCK)
_MAX_INDEX = 2**30  # routes and tiles are numbered in int32, with room for a loop to step past its end
_DEFAULT_UNSORTED_ROUTES = 32
_MAX_PDL_TOKENS = 512  # beyond this, the gaps between launches are too small a share to measure
_LEADERS = 3


class TritonSpace(Space):
    name = "triton"
    runner = f"{__package__}.runner:TritonRunner"
    depends_on = ("torch", "triton", "triton_kernels")
    compiles = True

    @cached_property
    def gemms(self) -> tuple[GemmSpace, GemmSpace]:
        return GemmSpace("up", self.problem, self.device), GemmSpace("down", self.problem, self.device)

    def _unsupported(self) -> str | None:
        precision = self.problem.precision
        if precision not in _PRECISIONS:
            return f"has no {precision} kernels, only {', '.join(_PRECISIONS)}"
        if reason := self.device.lacks(precision):
            return reason
        if self.problem.num_local_experts > MAX_LOCAL_EXPERTS:
            return f"takes at most {MAX_LOCAL_EXPERTS:,} experts on one rank"
        return None

    def unavailable(self, versions: Mapping[str, str]) -> str | None:
        return super().unavailable(versions) or unfit_release(self.device, versions["triton"])

    def default(self, tokens: int) -> Tactic:
        up, down = (default_tiling(gemm, tokens) for gemm in self.gemms)
        short = max(up.block_m, down.block_m) <= MAX_UNSORTED_BLOCK_M
        tiny = short and tokens * self.problem.top_k <= _DEFAULT_UNSORTED_ROUTES
        return self.tactic(Schedule(up, down, sort=not tiny, inline_quantize=tiny))

    def candidates(self, tokens: int) -> Candidates:
        """A few whole tactics, each GEMM's tilings, refinements of the best, and then grouping and overlap."""
        default = self.default(tokens)
        up, down = self.gemms
        ups, downs = ranked_tilings(up, tokens), ranked_tilings(down, tokens)
        leaders = Leader(up, ups[0]), Leader(down, downs[0])
        busy = expected_load(up, tokens).rows > MAX_UNSORTED_BLOCK_M
        stages: list[list[Params]] = [
            self._whole_tactics(default, ups, downs, tokens),
            [_tiling_change(up, tiling) for tiling in ups],
            [_tiling_change(down, tiling) for tiling in downs],
            main_loop_changes(*leaders, tokens),
            epilogue_changes(*leaders),
            [{"up_group_m": size, "down_group_m": size} for size in up.choices["group_m"] if busy],
            self._overlap_changes(tokens),
        ]
        return Candidates(default, tuple(tuple(stage) for stage in stages if stage))

    def _whole_tactics(self, default: Tactic, ups: list[Tiling], downs: list[Tiling], tokens: int) -> list[Params]:
        leaders = [
            default.changed({**_tiling_change(self.gemms[0], up), **_tiling_change(self.gemms[1], down)})
            for up, down in zip(ups[:_LEADERS], downs, strict=False)
        ]
        whole = dict.fromkeys([leaders[0], *map(leaders[0].changed, self._paths(tokens)), *leaders[1:]])
        no_options = dict.fromkeys(self._options, UNSET)
        return [{**no_options, **t.params} for t in whole if t != default and not self.rejects(t, tokens)]

    def _overlap_changes(self, tokens: int) -> list[Params]:
        if not self.device.has_pdl or tokens > _MAX_PDL_TOKENS:
            return []
        # Overlap makes a launch cheaper, so the path is worth choosing again with it.
        paths = [{"pdl": True, **path} for path in self._paths(tokens)]
        return [{"pdl": True, "late_wait": UNSET}, {"pdl": True, "late_wait": True}, *paths]

    def _paths(self, tokens: int) -> list[Params]:
        """The ways through the launches, where the batch is small enough to have a choice."""
        if tokens * self.problem.top_k > MAX_UNSORTED_ROUTES:
            return []
        if "inline_quantize" not in self._switches:
            return [{"sort": False}, {"sort": True}]
        return [
            {"sort": sort, "inline_quantize": inline} for sort, inline in ((False, False), (False, True), (True, False))
        ]

    def rejects(self, tactic: Tactic, tokens: int) -> str | None:
        used = {name: values for name, values in self._options.items() if name in tactic.params}
        if reason := outside_choices(tactic.params, {**self._choices, **used}):
            return reason
        schedule, routes = self.schedule(tactic), tokens * self.problem.top_k
        if schedule.inline_quantize and schedule.sort:
            return "inline_quantize is for tiny batches, with sort=False"
        if not schedule.sort and routes > MAX_UNSORTED_ROUTES:
            return f"sort=False takes at most {MAX_UNSORTED_ROUTES} routes (tokens x top-k), not {routes:,}"
        for gemm, tiling in zip(self.gemms, (schedule.up, schedule.down), strict=True):
            if not schedule.sort and (tiling.persistent or tiling.block_m > MAX_UNSORTED_BLOCK_M):
                return f"sort=False needs {gemm.name}_persistent=0 and {gemm.name}_block_m <= {MAX_UNSORTED_BLOCK_M}"
            tiles = (routes // tiling.block_m + self.problem.num_local_experts) * (gemm.columns // tiling.block_n + 1)
            if max(routes, tiles) > _MAX_INDEX:
                return f"{tokens:,} tokens make more than {_MAX_INDEX:,} routes or tiles"
            if reason := gemm.rejects(tiling, schedule.inline_quantize):
                return reason
            if not gemm.has_room_for(tiling.split_k, tokens):
                return f"{gemm.name}_split_k={tiling.split_k} is for fewer tokens than {tokens:,}"
        return _conflict(schedule)

    def must_repeat(self, tactic: Tactic) -> bool:
        return True

    def parameter_names(self) -> Iterable[str]:
        return [*self._choices, *self._options]

    def builds(self, tactic: Tactic, tokens: int) -> list[Step]:
        return steps(self.problem, self.schedule(tactic))

    def workspace_bytes(self, tokens: int) -> int:
        return sum(scratch_bytes(self.problem, tokens))

    def tactic(self, schedule: Schedule) -> Tactic:
        """The schedule, less the fields that are no choice for this problem and device."""
        up, down = self.gemms
        switches = {name: getattr(schedule, name) for name in self._switches}
        late_wait = True if schedule.late_wait and self.device.has_pdl else UNSET
        tilings = {**_tiling_change(up, schedule.up), **_tiling_change(down, schedule.down)}
        return Tactic(self.name, switches).changed({**tilings, "late_wait": late_wait})

    def schedule(self, tactic: Tactic) -> Schedule:
        params: dict[str, Any] = dict(tactic.params)
        up, down = (_tiling(gemm, params) for gemm in self.gemms)
        switches = {name: params[name] for name in self._switches}
        late_wait = self.device.has_pdl and params.get("late_wait", False)
        return Schedule(up, down, **switches, late_wait=late_wait, device_has_pdl=self.device.has_pdl)

    @cached_property
    def _switches(self) -> tuple[str, ...]:
        applies = {"sort": True, "inline_quantize": self.problem.format.is_fp8, "pdl": self.device.has_pdl}
        return tuple(name for name in applies if applies[name])

    @cached_property
    def _choices(self) -> dict[str, tuple[int, ...]]:
        per_gemm = {f"{gemm.name}_{name}": values for gemm in self.gemms for name, values in gemm.choices.items()}
        return {**dict.fromkeys(self._switches, (False, True)), **per_gemm}

    @cached_property
    def _options(self) -> dict[str, tuple[int, ...]]:
        per_gemm = {f"{gemm.name}_{name}": values for gemm in self.gemms for name, values in gemm.options.items()}
        return {"late_wait": (False, True), **per_gemm} if self.device.has_pdl else per_gemm


def _conflict(schedule: Schedule) -> str | None:
    """Why the options of the two GEMMs and of the whole call do not go together."""
    if schedule.late_wait and not schedule.pdl:
        return "late_wait needs pdl"
    if schedule.down.tma_store and schedule.up.split_k > 1:
        return "down_tma_store and up_split_k need the same part of the workspace"
    return None


def _tiling(gemm: GemmSpace, params: dict[str, Any]) -> Tiling:
    chosen = {name: params[f"{gemm.name}_{name}"] for name in gemm.choices}
    options = {name: params.get(f"{gemm.name}_{name}", values[0]) for name, values in gemm.options.items()}
    return Tiling(**chosen, **options)


def _tiling_change(gemm: GemmSpace, tiling: Tiling) -> Params:
    """What gives any tactic exactly that tiling."""
    return gemm.spelt({name: getattr(tiling, name) for name in (*gemm.choices, *gemm.options)})
