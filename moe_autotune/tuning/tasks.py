"""What a job asks of a cluster: a task for each problem and backend, or the reason that there is none."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from moe_autotune.backends.space import Space
from moe_autotune.core.errors import InputError, MoeAutotuneError
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import format_bytes
from moe_autotune.engines.layer.space import LAYER_BACKENDS
from moe_autotune.planning.fit.buckets import LIMITS, BucketPlan
from moe_autotune.planning.job import Job
from moe_autotune.planning.tuning_plan import TuningPlan, plan_tuning
from moe_autotune.tuning.layer_setup import layer_space
from moe_autotune.tuning.settings import Settings
from moe_autotune.workers.cluster import Cluster


@dataclass(frozen=True)
class Task:
    """One backend to tune for one problem."""

    space: Space
    plan: BucketPlan


@dataclass(frozen=True)
class Tasks:
    plan: TuningPlan
    device_count: int
    tasks: tuple[Task, ...]
    skipped: Mapping[str, str]  # backends, and why

    def require_some(self) -> None:
        if not self.tasks:
            reasons = "".join(f"\n  {name}: {reason}" for name, reason in self.skipped.items())
            error = MoeAutotuneError if self.plan.supported else InputError
            raise error(f"No backend can tune {self.plan.problems[0]} on {self.plan.device.name}:{reasons}")

    def allowing_varying(self) -> "Tasks":
        """With the tactics whose output differs from run to run back in their spaces."""
        spaces = (_space(self.plan, each.space.name, each.space.problem, allows_varying=True) for each in self.tasks)
        return replace(self, tasks=tuple(map(Task, spaces, (each.plan for each in self.tasks))))

    def described(self) -> Iterator[str]:
        job, device = self.plan.job, self.plan.device
        count = f"{self.device_count} x " if self.device_count > 1 else ""
        yield f"Tuning {job.model.name} on {count}{device.name}: {self.plan.problems[0]}"
        if job.gpu and job.gpu.name != device.name:
            yield f"The job names {job.gpu.name}, but results hold only for the device that they are measured on."
        for name, reason in self.skipped.items():
            yield f"Skipping {name}: {reason}"
        for task in self.tasks:
            plan, experts = task.plan, task.space.problem.num_local_experts
            is_the_one = (task.space.problem,) == self.plan.problems
            ranks = "" if is_the_one else f" where the local expert count is {experts}"
            yield (
                f"{task.space.name}{ranks}: {len(plan.buckets)} buckets up to {plan.buckets[-1]:,} tokens "
                f"({LIMITS[plan.limited_by]}), in {format_bytes(plan.tuning_bytes)} beside one layer's weights"
            )


def check_deny_rules(settings: Settings, tasks: Sequence[Task]) -> list[str]:
    """Refuses an unknown parameter. An unknown value only gets a warning, as a library may list more than we do."""
    if not settings.deny:
        return []
    for rule in settings.deny:
        rule.check(task.space for task in tasks)
    offered = [t for task in dict.fromkeys(tasks) for tokens in task.plan.buckets for t in task.space.listing(tokens)]
    return [
        f"Warning: the deny rule {rule} matches no listed candidate. `moe-autotune tactics` shows their values."
        for rule in settings.deny
        if not rule.can_match(offered)
    ]


def plan_tasks(job: Job, cluster: Cluster) -> Tasks:
    """Nothing is allocated."""
    plan = plan_tuning(job, cluster.environment.device, cluster.free_bytes)
    tasks, skipped = [], {}
    for name, backend in plan.relevant.items():
        if reason := backend.unsupported or backend.space.unavailable(cluster.environment.versions):
            skipped[name] = reason
        elif not backend.space.serves and (reason := plan.engine_refusal(name)):
            skipped[name] = reason.removesuffix(".")  # its results could only be exported
        elif not backend.largest.buckets:
            skipped[name] = (
                f"one token needs {format_bytes(backend.largest.tuning_bytes)}, and the budget is "
                f"{format_bytes(plan.budget.bytes)} ({plan.budget.explanation})"
            )
        else:
            tasks += [Task(_space(plan, name, problem), buckets) for problem, buckets in backend.bucket_plans.items()]
    return Tasks(plan, len(cluster.slots), tuple(tasks), skipped)


def _space(plan: TuningPlan, backend: str, problem: Problem, *, allows_varying: bool = False) -> Space:
    """The job's own engine gets the job's checkpoint and settings."""
    layer = LAYER_BACKENDS.get(backend)
    if layer and layer.engine == plan.job.engine.name:
        return layer_space(plan.job, layer.kernel, problem, plan.device)
    return plan.space(backend, problem, allows_varying=allows_varying)
