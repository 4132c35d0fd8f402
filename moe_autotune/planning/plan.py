"""The plan: a job's kernel, memory, verdict and buckets on one device, worked out without touching it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from moe_autotune.backends import BACKENDS, make_space
from moe_autotune.backends.flashinfer_cutlass.space import CutlassSpace
from moe_autotune.backends.space import Space
from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div
from moe_autotune.planning.choice.repeatability import is_repeatable
from moe_autotune.planning.fit.buckets import BucketPlan, plan_buckets
from moe_autotune.planning.fit.budget import Budget, serving_budget, tuning_budget
from moe_autotune.planning.fit.memory import Memory, plan_memory
from moe_autotune.planning.fit.reasons import Reason, memory_reasons, workspace_reasons
from moe_autotune.planning.fit.verdict import CallPlan, Verdict
from moe_autotune.planning.job import Job
from moe_autotune.server.deployment import PLUGIN_BACKEND, Tokens
from moe_autotune.server.kernel import Kernel, KernelChoice, Refusal
from moe_autotune.server.weights import PipelineStage, find_stages


@dataclass(frozen=True, kw_only=True)
class BackendPlan:
    """One backend's part of a plan. With `unsupported` set, the rest is empty."""

    space: Space  # of the largest problem
    unsupported: str | None = None
    bucket_plans: Mapping[Problem, BucketPlan] = field(default_factory=dict)
    engine: CallPlan | None = None  # only where a stock engine runs the backend

    @property
    def largest(self) -> BucketPlan:
        """The buckets of the largest problem."""
        return self.bucket_plans[self.space.problem]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a job needs on one device. Each part is worked out when it is first asked for."""

    job: Job
    device: Device
    problems: tuple[Problem, ...]  # two for an uneven split, the larger first
    tokens: Tokens
    free_bytes: int | None  # with `serving`, as `make_plan` was given them
    serving: bool

    def replanned(self, job: Job) -> "Plan":
        """The plan of a changed job, in the same circumstances."""
        return make_plan(job, self.device, self.free_bytes, serving=self.serving)

    @property
    def is_for_server(self) -> bool:
        """Whether the device is to hold the whole model, and not one layer for tuning."""
        return self.device.is_gpu and (self.serving or self.free_bytes is None)

    @cached_property
    def _kernel_or_refusal(self) -> Kernel | Refusal | None:
        return self.job.kernel(self.device) if self.device.is_gpu else None

    @property
    def kernel(self) -> Kernel | None:
        """What the engine runs. None if it refuses the layer, and on a CPU."""
        return self._kernel_or_refusal if isinstance(self._kernel_or_refusal, Kernel) else None

    @cached_property
    def kernels(self) -> KernelChoice:
        return self.job.kernels(self.device)

    @cached_property
    def refusals(self) -> list[str]:
        """Why the engine would not start, whatever the memory."""
        if not self.device.is_gpu:
            return []
        job, layer = self.job, self._kernel_or_refusal
        found = [job.flag_refusal, *job.engine.find_refusals(job.deployment, job.model, self.device), layer]
        return [each.reason for each in found if isinstance(each, Refusal)]

    @cached_property
    def _stages(self) -> list[PipelineStage]:
        shard = self.kernel.padded if self.kernel else self.problems[0]
        fused = self.job.layout(self.device).fused_shared_experts
        return find_stages(self.job.deployment, self.job.model, shard, fused)

    @cached_property
    def budget(self) -> Budget:
        if not self.is_for_server:
            return tuning_budget(self.job, self.device, self.free_bytes)
        heaviest = max(self._stages, key=lambda stage: stage.weights_bytes)
        return serving_budget(self.job, self.device, heaviest, self.free_bytes)

    @cached_property
    def call(self) -> CallPlan | None:
        """What a call of the engine's kernel allocates."""
        if self.kernel is None:
            return None
        kernel, budget = self.kernel, self.budget
        return CallPlan(
            self.job, kernel.memory, budget.bytes, budget.margin_bytes, kernel.keeps_workspace, kernel.checked
        )

    @cached_property
    def memory(self) -> Memory:
        """Only where the plan `is_for_server`."""
        free_bytes = self.device.memory_bytes if self.free_bytes is None else self.free_bytes
        return plan_memory(self.job, self.device, self._stages, self.call, free_bytes)

    @cached_property
    def reasons(self) -> list[Reason]:
        """Why the verdict is not `fits`. A given budget stands for all of the memory but the workspace."""
        refusals = [Reason("refused", Verdict.DOES_NOT_FIT, text) for text in self.refusals]
        if self.kernel and self.kernel.risk:
            refusals.append(Reason("refused", Verdict.AT_RISK, self.kernel.risk))
        if self.budget.source == "memory_budget" or not self.is_for_server:
            return [*refusals, *workspace_reasons(self.call)]
        return [*refusals, *memory_reasons(self.job, self.budget, self.call, self.memory)]

    @property
    def verdict(self) -> Verdict:
        return max((reason.verdict for reason in self.reasons), key=list(Verdict).index, default=Verdict.FITS)

    @cached_property
    def backends(self) -> Mapping[str, BackendPlan]:
        return {name: self._plan_backend(name) for name in self.job.backends or BACKENDS}

    def space(self, backend: str, problem: Problem, *, allows_varying: bool = False) -> Space:
        """What to search for this job. Unless allowed, tactics that vary between runs are in it only if today's do."""
        space = make_space(backend, problem, self.device)
        if isinstance(space, CutlassSpace):
            return replace(space, may_vary=allows_varying or not is_repeatable(self.job, self.device))
        return space

    def bucket_plan(self, problem: Problem, backend: str) -> BucketPlan:
        """The buckets of a backend that is not `unsupported`."""
        return self.backends[backend].bucket_plans[problem]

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

    @property
    def overflow_tokens(self) -> int:
        """The fewest tokens at which an offset into a GEMM's input or output passes a signed 32-bit index."""
        problem = self.problems[0]
        return ceil_div(2**31 + 1, problem.top_k * max(problem.hidden_size, problem.up_size))

    def _plan_backend(self, name: str) -> BackendPlan:
        problems = self.job.running(name).problems(self.device)
        spaces = [self.space(name, problem) for problem in problems]
        largest, budget = spaces[0], self.budget
        for space in spaces:
            if reason := space.unsupported():
                return BackendPlan(space=largest, unsupported=reason)
        cap, reach = self.job.tune_max_num_tokens, self.tokens.serving
        bucket_plans = {space.problem: plan_buckets(space, cap, reach, budget.bytes) for space in spaces}
        engine = CallPlan(self.job, largest, budget.bytes, budget.margin_bytes) if largest.engines else None
        if engine and self.kernel and self.kernel.backend == name:
            engine = replace(engine, keeps_workspace=self.kernel.keeps_workspace)
        return BackendPlan(space=largest, bucket_plans=bucket_plans, engine=engine)


def make_plan(job: Job, device: Device, free_bytes: int | None = None, *, serving: bool = False) -> Plan:
    """Plan a job on a device.

    With `free_bytes`, the live device's free memory, the budget is for tuning one layer there, unless `serving`
    asks for the budget beside the whole model. Without it, the budget follows from the device's size.
    """
    return Plan(
        job=job,
        device=device,
        problems=job.problems(device),
        tokens=job.tokens(device),
        free_bytes=free_bytes,
        serving=serving,
    )
