"""The tactics of our Triton kernels: a `Schedule` as flat parameters."""

from functools import cached_property
from typing import Any

from moe_autotune.backends.space import Candidates, Space, outside_choices
from moe_autotune.backends.triton.default import MAX_UNSORTED_BLOCK_M, default_tiling, expected_load
from moe_autotune.backends.triton.gemm_space import GemmSpace
from moe_autotune.backends.triton.ranking import ranked_tilings
from moe_autotune.formats import Precision
from moe_autotune.kernels.triton.schedule import MAX_LOCAL_EXPERTS, MAX_UNSORTED_ROUTES, Schedule, Step, Tiling, steps
from moe_autotune.kernels.triton.scratch import scratch_bytes
from moe_autotune.tactic import Params, Tactic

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

    def default(self, tokens: int) -> Tactic:
        up, down = (default_tiling(gemm, tokens) for gemm in self.gemms)
        short = max(up.block_m, down.block_m) <= MAX_UNSORTED_BLOCK_M
        tiny = short and tokens * self.problem.top_k <= _DEFAULT_UNSORTED_ROUTES
        return self.tactic(Schedule(up, down, sort=not tiny, inline_quantize=tiny))

    def candidates(self, tokens: int) -> Candidates:
        """A few whole tactics, each GEMM's tilings, and then what needs little or no compiling."""
        default = self.default(tokens)
        ups, downs = (ranked_tilings(gemm, tokens) for gemm in self.gemms)
        leaders = [
            default.changed({**_tiling_params(self.gemms[0], up), **_tiling_params(self.gemms[1], down)})
            for up, down in zip(ups[:_LEADERS], downs, strict=False)
        ]
        paths = self._paths(tokens)
        whole = dict.fromkeys([leaders[0], *map(leaders[0].changed, paths), *leaders[1:]])
        busy = expected_load(self.gemms[0], tokens).rows > MAX_UNSORTED_BLOCK_M
        overlap = "pdl" in self._switches and tokens <= _MAX_PDL_TOKENS
        stages: list[list[Params]] = [
            [tactic.params for tactic in whole if tactic != default and not self.rejects(tactic, tokens)],
            [_tiling_params(self.gemms[0], tiling) for tiling in ups],
            [_tiling_params(self.gemms[1], tiling) for tiling in downs],
            [{"up_group_m": size, "down_group_m": size} for size in self.gemms[0].choices["group_m"] if busy],
            # Overlap makes a launch cheaper, so the path is worth choosing again with it.
            [{"pdl": True, **path} for path in ({}, *paths) if overlap],
        ]
        return Candidates(default, tuple(tuple(stage) for stage in stages if stage))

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
        if reason := outside_choices(tactic.params, self._choices):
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
        return None

    def builds(self, tactic: Tactic, tokens: int) -> list[Step]:
        return steps(self.problem, self.schedule(tactic))

    def workspace_bytes(self, tokens: int) -> int:
        return sum(scratch_bytes(self.problem, tokens))

    def tactic(self, schedule: Schedule) -> Tactic:
        """The schedule, less the fields that are no choice for this problem and device."""
        up, down = self.gemms
        switches = {name: getattr(schedule, name) for name in self._switches}
        return Tactic(self.name, {**switches, **_tiling_params(up, schedule.up), **_tiling_params(down, schedule.down)})

    def schedule(self, tactic: Tactic) -> Schedule:
        params: dict[str, Any] = dict(tactic.params)
        up, down = (Tiling(**{name: params[f"{gemm.name}_{name}"] for name in gemm.choices}) for gemm in self.gemms)
        return Schedule(up, down, **{name: params[name] for name in self._switches})

    @cached_property
    def _switches(self) -> tuple[str, ...]:
        applies = {"sort": True, "inline_quantize": self.problem.format.is_fp8, "pdl": self.device.has_pdl}
        return tuple(name for name in applies if applies[name])

    @cached_property
    def _choices(self) -> dict[str, tuple[int, ...]]:
        per_gemm = {f"{gemm.name}_{name}": values for gemm in self.gemms for name, values in gemm.choices.items()}
        return {**dict.fromkeys(self._switches, (False, True)), **per_gemm}


def _tiling_params(gemm: GemmSpace, tiling: Tiling) -> Params:
    return {f"{gemm.name}_{name}": getattr(tiling, name) for name in gemm.choices}
