"""What tuning a job takes on one device: each backend's space and buckets, within a memory budget."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from moe_autotune.backends import BACKENDS, make_space
from moe_autotune.backends.flashinfer_cutlass.space import CutlassSpace
from moe_autotune.backends.space import Space
from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.planning.choice.repeatability import is_repeatable
from moe_autotune.planning.fit.buckets import BucketPlan, plan_buckets
from moe_autotune.planning.fit.budget import Budget, tuning_budget
from moe_autotune.planning.job import Job
from moe_autotune.server.deployment import PLUGIN_BACKEND, Tokens


@dataclass(frozen=True, kw_only=True)
class BackendPlan:
    """One backend's part of a plan. With `unsupported` set, the rest is empty."""

    space: Space  # of the largest problem
    unsupported: str | None = None
    bucket_plans: Mapping[Problem, BucketPlan] = field(default_factory=dict)

    @property
    def largest(self) -> BucketPlan:
        """The buckets of the largest problem."""
        return self.bucket_plans[self.space.problem]


@dataclass(frozen=True)
class TuningPlan:
    job: Job
    device: Device
    budget: Budget

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        return self.job.problems(self.device)

    @cached_property
    def tokens(self) -> Tokens:
        return self.job.tokens(self.device)

    @cached_property
    def backends(self) -> Mapping[str, BackendPlan]:
        return {name: self._plan_backend(name) for name in self.job.backends or BACKENDS}

    def space(self, backend: str, problem: Problem, *, allows_varying: bool = False) -> Space:
        """What to search for this job. Unless allowed, tactics that vary between runs are in it only if today's do."""
        space = make_space(backend, problem, self.device)
        if isinstance(space, CutlassSpace):
            return replace(space, may_vary=allows_varying or not is_repeatable(self.job, self.device))
        return space

    def buckets(self, space: Space) -> BucketPlan:
        return plan_buckets(space, self.job.tune_max_num_tokens, self.tokens.serving, self.budget.bytes)

    @property
    def relevant(self) -> dict[str, BackendPlan]:
        """The backends that were asked for, or else all but another engine's and another kind of device's."""
        if self.job.backends:
            return dict(self.backends)
        return {name: backend for name, backend in self.backends.items() if self._concerns(backend.space)}

    def _concerns(self, space: Space) -> bool:
        is_another_engines = space.engines and self.job.engine.name not in space.engines
        return space.device_kind == self.device.kind and not is_another_engines

    @property
    def supported(self) -> dict[str, BackendPlan]:
        """The relevant backends that run the problem."""
        return {name: backend for name, backend in self.relevant.items() if not backend.unsupported}

    def engine_refusal(self, backend: str) -> str | None:
        """Why the engine would not run a backend's tactics, though the backend takes the shard. As sentences."""
        job = self.job
        # `export` prints the flags that give MXFP4 weights the input that we tune.
        is_cutlass = backend == PLUGIN_BACKEND
        needs_flags = is_cutlass and job.engine.cutlass.mxfp4_change and job.model.precision is Precision.MXFP4
        if not needs_flags and (reason := job.backend_refusal(backend, self.device)):
            return reason
        if is_cutlass and (reason := job.engine.cutlass.refusal(job.running(backend).problems(self.device)[0])):
            return f"{job.engine.title} cannot run this shard with our tactics: {reason}."
        return None

    @property
    def tunable(self) -> bool:
        """Whether some backend has room for at least one token."""
        return any(backend.largest.buckets for backend in self.supported.values())

    def _plan_backend(self, name: str) -> BackendPlan:
        spaces = [self.space(name, problem) for problem in self.job.running(name).problems(self.device)]
        for space in spaces:
            if reason := space.unsupported():
                return BackendPlan(space=spaces[0], unsupported=reason)
        return BackendPlan(space=spaces[0], bucket_plans={space.problem: self.buckets(space) for space in spaces})


def plan_tuning(job: Job, device: Device, free_bytes: int | None) -> TuningPlan:
    """For a device that holds one layer and nothing else of the model. `free_bytes` is None where it is not known."""
    return TuningPlan(job, device, tuning_budget(job, device, free_bytes))
