"""The line-up: which of the engine's kernels a job compares, decided before anything is allocated."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from moe_autotune.core.device import Device
from moe_autotune.core.units import format_bytes
from moe_autotune.planning.choice.built import expected_kernel
from moe_autotune.planning.choice.comparable import obstacle_to_comparing
from moe_autotune.planning.job import Job
from moe_autotune.planning.tuning_plan import TuningPlan
from moe_autotune.server.change import Change
from moe_autotune.server.kernel import Kernel
from moe_autotune.tuning.asking import Asked
from moe_autotune.tuning.layer_setup import layer_space
from moe_autotune.tuning.tasks import Task, Tasks, plan_tasks
from moe_autotune.workers.cluster import Cluster


@dataclass(frozen=True, kw_only=True)
class Entrant:
    """One kernel, as the engine ships it."""

    kernel: Kernel
    tasks: tuple[Task, ...]  # one for each rank's problem, the largest first; none where there is an obstacle
    obstacle: str | None = None


@dataclass(frozen=True, kw_only=True)
class Lineup:
    plan: TuningPlan
    baseline: Entrant
    others: tuple[Entrant, ...]
    refused: Mapping[str, str]  # the kernels that the engine does not accept, and why
    tuned: frozenset[str]  # our backends that this run tunes
    notes: tuple[str, ...] = ()  # where the installed engine and our rules differ, or it could not be asked

    @property
    def entrants(self) -> tuple[Entrant, ...]:
        return self.baseline, *self.others

    @property
    def first_tasks(self) -> list[Task]:
        """A kernel that one of our backends tunes is timed later, with its export, and not also without."""
        entrants = [self.baseline, *(each for each in self.others if each.kernel.backend not in self.tuned)]
        return [task for entrant in entrants for task in entrant.tasks]

    @property
    def buckets(self) -> tuple[int, ...]:
        """Those that there is room for with every kernel."""
        plans = [entrant.tasks[0].plan for entrant in self.entrants if entrant.tasks]
        return min((plan.buckets for plan in plans), key=lambda buckets: buckets[-1], default=())

    @property
    def description(self) -> str:
        job = self.plan.job
        title = f"{job.engine.title} {job.deployment.release.version}".rstrip()
        others = ", ".join(entrant.kernel.name for entrant in self.others if entrant.tasks) or "no other kernel"
        return f"{title} runs {self.baseline.kernel.name} for this job, and it will be compared with {others}."


def obstacle_to_advice(job: Job, cluster: Cluster) -> str | None:
    """Why this run can only tune, as whole sentences."""
    device = cluster.environment.device
    return obstacle_to_asking(job, cluster) or obstacle_to_comparing(job, device) or _other_layer(job, device)


def obstacle_to_asking(job: Job, cluster: Cluster) -> str | None:
    """Why this run leaves the engine's choice of kernel alone, as whole sentences."""
    engine, device = job.engine, cluster.environment.device
    if job.backends:
        return f"--backend names what to tune. Leave it out to compare all of {engine.title}'s kernels."
    if not device.is_gpu:
        return f"{engine.title}'s kernels can be timed only on a GPU. Run this on the GPU that will serve."
    if engine.name not in cluster.environment.versions:
        return f"{engine.title} is not installed here, so its kernels cannot be timed. Run this in the serving image."
    return None


def _other_layer(job: Job, device: Device) -> str | None:
    """Which experts the layer holds can follow the kernel, and only our rules know how."""
    built, expected = job.kernel(device), expected_kernel(job, device)
    if built == expected or not isinstance(built, Kernel):
        return None
    naming = job.engine.naming(built.name)
    if job.changed(naming).problems(device) == job.problems(device):
        return None
    return f"{job.engine.title} picks {built.name} here, with another layer than we expect. Add {naming.text}."


def comparable_tasks(job: Job, cluster: Cluster) -> Tasks:
    """Our backends' tasks, for the layer that the advised command would build."""
    tasks = plan_tasks(job, cluster)
    change = keeping_layer(job, job.running(job.engine.triton_backend), tasks.plan.device)
    if not change.settings:
        return tasks
    return replace(plan_tasks(job.changed(change), cluster), plan=tasks.plan)


def plan_lineup(tasks: Tasks, asked: Asked) -> Lineup:
    """For a job that has no `obstacle_to_advice`."""
    plan = tasks.plan
    job, choice = plan.job, plan.job.kernels(plan.device)
    assert choice.chosen is not None
    own = choice.chosen.name
    others = {}
    for name in job.engine.kernel_names:
        named = job.changed(job.engine.naming(name))
        kernel = named.kernel(plan.device)
        if name != own and isinstance(kernel, Kernel) and (name in choice.accepted or asked.built.get(name) == name):
            named = named.changed(keeping_layer(job, named, plan.device))
            others[name] = _entrant(plan, named, kernel, asked.refusals.get(name))
    return Lineup(
        plan=plan,
        baseline=_entrant(plan, job, choice.chosen, asked.refusals.get(job.deployment.moe_backend)),
        others=tuple(others.values()),
        refused={name: reason for name, reason in choice.refused.items() if name != own},
        tuned=frozenset(task.space.name for task in tasks.tasks),
        notes=tuple(_about_the_answers(asked, own, plan.device)),
    )


def _about_the_answers(asked: Asked, own: str, device: Device) -> Iterator[str]:
    job, title = asked.job, asked.job.engine.title
    if asked.doubt:
        yield f"{title} could not be asked for its kernel ({asked.doubt.rstrip('.')}), so `plan`'s is taken: {own}."
    if job.deployment.moe_backend in asked.built:
        expected = expected_kernel(job, device)
        name = expected.name if isinstance(expected, Kernel) else "a refusal"
        yield f"The {title} that is installed here runs {own}, where `plan` expects {name}. This advice is for {own}."


def keeping_layer(job: Job, changed: Job, device: Device) -> Change:
    """Some kernels make an engine move the shared expert into the layer, which would then do more than the baseline."""
    is_newly_fused = changed.layout(device).fused_shared_experts > job.layout(device).fused_shared_experts
    return job.deployment.unfusing if is_newly_fused and job.deployment.unfusing else Change()


def _entrant(plan: TuningPlan, job: Job, kernel: Kernel, refusal: str | None) -> Entrant:
    if refusal:
        return Entrant(kernel=kernel, tasks=(), obstacle=refusal)
    device, unfusing = plan.device, job.deployment.unfusing
    if unfusing and job.layout(device).fused_shared_experts != plan.job.layout(device).fused_shared_experts:
        obstacle = f"it leaves out the shared expert, which the baseline runs. To compare them, add {unfusing.text}"
        return Entrant(kernel=kernel, tasks=(), obstacle=obstacle)
    tasks = []
    for problem in job.problems(device):
        space = layer_space(job, kernel.name, problem, device)
        if reason := space.unsupported():
            return Entrant(kernel=kernel, tasks=(), obstacle=f"our timing of it {reason}")
        buckets = plan.buckets(space)
        if not buckets.buckets:
            needed, budget = format_bytes(buckets.tuning_bytes), format_bytes(plan.budget.bytes)
            return Entrant(kernel=kernel, tasks=(), obstacle=f"timing it needs {needed}, and the budget is {budget}")
        tasks.append(Task(space, buckets))
    return Entrant(kernel=kernel, tasks=tuple(tasks))
