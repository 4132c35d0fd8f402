"""A job whose kernels are those that the installed engine builds, where our rules expect others."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from moe_autotune.core.device import Device
from moe_autotune.planning.job import Job
from moe_autotune.server.kernel import Kernel, Refusal, unchecked_kernel


@dataclass(frozen=True, kw_only=True)
class BuiltJob(Job):
    """All that follows from the kernel follows the built one: the plan, its KV cache, and whether it repeats."""

    built: Mapping[str, str] = field(hash=False)  # the kernel that a value of the engine's kernel flag gives

    @classmethod
    def of(cls, job: Job, built: Mapping[str, str]) -> "BuiltJob":
        return cls(**{each.name: getattr(job, each.name) for each in fields(Job)}, built=built)

    def kernel(self, device: Device) -> Kernel | Refusal:
        name = self.built.get(self.deployment.moe_backend)
        if name is None:
            return expected_kernel(self, device)
        named = expected_kernel(self.deployed(moe_backend=name), device)
        if isinstance(named, Kernel) and named.name == name:
            return named
        return unchecked_kernel(name, self.problems(device)[0], device)


def expected_kernel(job: Job, device: Device) -> Kernel | Refusal:
    """By our rules alone, which are all that `plan` and `verify` have."""
    return Job.kernel(job, device)
