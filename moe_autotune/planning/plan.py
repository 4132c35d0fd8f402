"""A server's plan: its kernel, memory and verdict on one kind of GPU, worked out without touching it."""

from dataclasses import dataclass, replace
from functools import cached_property

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div
from moe_autotune.planning.fit.budget import Budget, serving_budget
from moe_autotune.planning.fit.memory import Memory, plan_memory
from moe_autotune.planning.fit.reasons import Reason, by_release, gap, memory_reasons, workspace_reasons
from moe_autotune.planning.fit.verdict import CallPlan, Verdict
from moe_autotune.planning.job import Job
from moe_autotune.planning.tuning_plan import TuningPlan
from moe_autotune.server.change import Change, combined
from moe_autotune.server.deployment import Tokens
from moe_autotune.server.kernel import UNKNOWN, Kernel, KernelChoice, Refusal
from moe_autotune.server.rank import Rank
from moe_autotune.server.weights import find_stages


@dataclass(frozen=True, kw_only=True)
class ServerPlan:
    """What a job needs on each GPU. Each part is worked out when it is first asked for."""

    job: Job
    device: Device
    problems: tuple[Problem, ...]  # two for an uneven split, the larger first; none for a `NoLayoutPlan`
    tokens: Tokens
    free_bytes: int | None  # on the live GPU, before the model loads; None for an idle one

    def replanned(self, job: Job) -> "ServerPlan":
        """The plan of a changed job, in the same circumstances."""
        return make_plan(job, self.device, self.free_bytes)

    def changed(self, *steps: Change) -> "ServerPlan | None":
        """None if the engine has no such layout."""
        try:
            return self.replanned(self.job.changed(combined(steps)))
        except InputError:
            return None

    def is_cured_by(self, *steps: Change) -> bool:
        changed = self.changed(*steps)
        return changed is not None and changed.is_sure

    @property
    def memory_share(self) -> float:
        return self.job.deployment.memory_share(self.job.model, self.device)

    @cached_property
    def _kernel_or_refusal(self) -> Kernel | Refusal:
        return self.job.kernel(self.device)

    @property
    def kernel(self) -> Kernel | None:
        """What the engine runs. None if it refuses the layer."""
        return self._kernel_or_refusal if isinstance(self._kernel_or_refusal, Kernel) else None

    @cached_property
    def kernels(self) -> KernelChoice:
        return self.job.kernels(self.device)

    @cached_property
    def _refusals_by_rule(self) -> list[str]:
        job, layer = self.job, self._kernel_or_refusal
        engines_own = job.engine.find_refusals(job.deployment, job.model, self.device)
        found = [*job.flag_refusals.values(), job.gpu_refusal, *engines_own, layer]
        return [each.reason for each in found if isinstance(each, Refusal)]

    @property
    def refusals(self) -> list[str]:
        """Why the engine would not start, whatever the memory."""
        return self._refusals_by_rule

    @cached_property
    def _ranks(self) -> list[Rank]:
        """One of each pipeline stage."""
        shard = self.kernel.padded if self.kernel else self.problems[0]
        fused = self.job.layout(self.device).fused_shared_experts
        deployment, model = self.job.deployment, self.job.model
        stages = find_stages(deployment, model, shard, fused)
        ranks = [
            Rank(deployment=deployment, model=model, device=self.device, kernel=self.kernel, stage=stage)
            for stage in stages
        ]
        return [replace(rank, stage=self.job.engine.loaded_stage(rank)) for rank in ranks]

    @cached_property
    def budget(self) -> Budget:
        heaviest = max((rank.stage for rank in self._ranks), key=lambda stage: stage.weights_bytes)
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
    def estimate(self) -> Memory:
        """By arithmetic alone."""
        free_bytes = self.device.memory_bytes - self.device.host_bytes if self.free_bytes is None else self.free_bytes
        return plan_memory(self.job, self._ranks, self.call, self.budget.bytes, free_bytes)

    @property
    def memory(self) -> Memory:
        return self.estimate

    @cached_property
    def reasons(self) -> list[Reason]:
        """Why the verdict is not `fits`."""
        return self._find_reasons()

    def _find_reasons(self) -> list[Reason]:
        reasons = [Reason("refused", Verdict.DOES_NOT_FIT, text) for text in self.refusals]
        risks = self.job.engine.find_risks(self.job.deployment, self.job.model, self.device)
        if self.kernel and self.kernel.risk:
            risks = [self.kernel.risk, *risks]
        reasons += [Reason("refused", Verdict.AT_RISK, text) for text in risks]
        if self.kernel and self.kernel.name == UNKNOWN:
            text = "This release's MoE kernel for such a job is not known, so its padding and workspace are a guess."
            reasons.append(gap("workspace", text))
        if self.budget.is_given:
            reasons += workspace_reasons(self.call)
        else:
            reasons += memory_reasons(self.job, self.budget, self.call, self.memory)
        return by_release(self.job, reasons)

    @property
    def verdict(self) -> Verdict:
        return max((reason.verdict for reason in self.reasons), key=list(Verdict).index, default=Verdict.FITS)

    @property
    def is_sure(self) -> bool:
        """Whether it fits, as far as it can be sized. No change of ours closes a gap, such as LoRA's adapters."""
        return all(reason.is_gap for reason in self.reasons)

    @cached_property
    def tuning(self) -> TuningPlan:
        """The buckets that there would be room for beside the whole model."""
        return TuningPlan(self.job, self.device, self.budget)

    def call_with(self, backend: str) -> CallPlan | None:
        """The same as `call`, if the engine ran the kernel that a backend tunes. None where no stock engine can."""
        planned = self.tuning.backends[backend]
        if planned.unsupported or not planned.space.engines:
            return None
        keeps_workspace = self.kernel is not None and self.kernel.backend == backend and self.kernel.keeps_workspace
        return CallPlan(
            self.job, planned.space.call_memory(), self.budget.bytes, self.budget.margin_bytes, keeps_workspace
        )

    @property
    def overflow_tokens(self) -> int:
        """The fewest tokens at which an offset into a GEMM's input or output passes a signed 32-bit index."""
        problem = self.problems[0]
        return ceil_div(2**31 + 1, problem.top_k * max(problem.hidden_size, problem.up_size))


def make_plan(job: Job, device: Device, free_bytes: int | None = None) -> ServerPlan:
    """Raises `InputError` for a layout or a batch that cannot be."""
    problems, tokens = job.problems(device), job.tokens(device)
    return ServerPlan(job=job, device=device, problems=problems, tokens=tokens, free_bytes=free_bytes)
