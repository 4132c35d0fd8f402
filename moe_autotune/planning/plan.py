"""The plan: a job's shard, tokens, budget and buckets on one device, worked out without touching it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from moe_autotune.backends import BACKENDS, make_space
from moe_autotune.backends.space import Space
from moe_autotune.device import Device
from moe_autotune.planning.buckets import BucketPlan, plan_buckets
from moe_autotune.planning.budget import Budget, serving_budget, tuning_budget
from moe_autotune.planning.deployment import PLUGIN_BACKEND, Tokens
from moe_autotune.planning.job import Job
from moe_autotune.planning.kernel import KernelChoice
from moe_autotune.planning.verdict import EnginePlan, Verdict
from moe_autotune.problem import Problem
from moe_autotune.units import ceil_div


@dataclass(frozen=True, kw_only=True)
class BackendPlan:
    """One backend's part of a plan. With `unsupported` set, the rest is empty."""

    space: Space  # of the largest problem
    unsupported: str | None = None
    bucket_plans: Mapping[Problem, BucketPlan] = field(default_factory=dict)
    engine: EnginePlan | None = None  # only where a stock engine runs the backend

    @property
    def largest(self) -> BucketPlan:
        """The buckets of the largest problem."""
        return self.bucket_plans[self.space.problem]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a job needs on one device."""

    job: Job
    device: Device
    problems: tuple[Problem, ...]  # two for an uneven split, the larger first
    tokens: Tokens
    budget: Budget
    backends: Mapping[str, BackendPlan]
    free_bytes: int | None  # with `serving`, as `make_plan` was given them
    serving: bool

    @cached_property
    def kernels(self) -> KernelChoice:
        return self.job.kernels(self.device)

    def replanned(self, job: Job) -> "Plan":
        """The plan of a changed job, in the same circumstances."""
        return make_plan(job, self.device, self.free_bytes, serving=self.serving)

    def bucket_plan(self, problem: Problem, backend: str) -> BucketPlan:
        """The buckets of a backend that is not `unsupported`."""
        return self.backends[backend].bucket_plans[problem]

    @property
    def relevant(self) -> dict[str, BackendPlan]:
        """The backends that were asked for, or else all but another engine's and another kind of device's."""
        return {
            name: backend
            for name, backend in self.backends.items()
            if self.job.backends
            or (
                backend.space.device_kind == self.device.kind
                and (self.job.deployment.engine in backend.space.engines or not backend.space.engines)
            )
        }

    @property
    def supported(self) -> dict[str, BackendPlan]:
        """The relevant backends that run the problem."""
        return {name: backend for name, backend in self.relevant.items() if not backend.unsupported}

    def engine_refusal(self, backend: str) -> str | None:
        """Why the engine would not run this shard with a backend that could."""
        return self.job.engine.cutlass.refusal(self.problems[0]) if backend == PLUGIN_BACKEND else None

    @property
    def choices(self) -> dict[str, str]:
        """The planned backends that the engine can be told to run, each with the value that its flag takes."""
        prefix = f"{self.job.deployment.engine}_"
        return {
            name: name.removeprefix(prefix)
            for name, backend in self.relevant.items()
            if self.job.deployment.engine in backend.space.engines and backend.engine and not self.engine_refusal(name)
        }

    @property
    def deciding(self) -> dict[str, EnginePlan]:
        """The backends behind the verdict: the one that the engine is told to run, or else each that it might."""
        engines = {name: backend.engine for name, backend in self.relevant.items() if backend.engine}
        chosen = self.job.deployment.backend
        if chosen in engines:
            return {chosen: engines[chosen]}
        return {name: engines[name] for name in self.choices} or engines

    @property
    def tunable(self) -> bool:
        """Whether some backend has room for at least one token."""
        return any(backend.largest.buckets for backend in self.supported.values())

    @property
    def refusal(self) -> str | None:
        """Why the engine would not start with its allocator's options, whatever the memory."""
        return self.job.deployment.allocator_refusal

    @property
    def verdict(self) -> Verdict | None:
        """The worst verdict of the deciding backends. None if the weights fit but no backend runs the problem."""
        if not self.budget.shortfall_bytes and not self.supported:
            return None
        if not self.tunable or self.refusal:
            return Verdict.DOES_NOT_FIT
        return max((engine.verdict for engine in self.deciding.values()), key=list(Verdict).index, default=Verdict.FITS)

    @property
    def overflow_tokens(self) -> int:
        """The fewest tokens at which an offset into a GEMM's input or output passes a signed 32-bit index."""
        problem = self.problems[0]
        return ceil_div(2**31 + 1, problem.top_k * max(problem.hidden_size, problem.up_size))


def make_plan(job: Job, device: Device, free_bytes: int | None = None, *, serving: bool = False) -> Plan:
    """Plan a job on a device.

    With `free_bytes`, the live device's free memory, the budget is for tuning one layer there, unless `serving`
    asks for the budget beside the whole model. Without it, the budget follows from the device's size.
    """
    problems, tokens = job.problems(device), job.tokens(device)
    if device.kind == "cpu" or (free_bytes is not None and not serving):
        budget = tuning_budget(job, device, free_bytes)
    else:
        budget = serving_budget(job, device, free_bytes)
    backends = {
        name: _plan_backend(job, [make_space(name, problem, device) for problem in problems], tokens, budget)
        for name in job.backends or BACKENDS
    }
    return Plan(
        job=job,
        device=device,
        problems=problems,
        tokens=tokens,
        budget=budget,
        backends=backends,
        free_bytes=free_bytes,
        serving=serving,
    )


def _plan_backend(job: Job, spaces: list[Space], tokens: Tokens, budget: Budget) -> BackendPlan:
    largest = spaces[0]
    if reason := next(filter(None, (space.unsupported() for space in spaces)), None):
        return BackendPlan(space=largest, unsupported=reason)
    bucket_plans = {
        space.problem: plan_buckets(space, job.tune_max_num_tokens, tokens.serving, budget.bytes) for space in spaces
    }
    engine = EnginePlan(job, largest, budget.bytes, budget.margin_bytes) if largest.engines else None
    return BackendPlan(space=largest, bucket_plans=bucket_plans, engine=engine)
