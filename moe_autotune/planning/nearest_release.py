"""What a plan can say of a release whose facts we lack: nothing for sure, but that there are too few GPUs."""

from dataclasses import replace

from moe_autotune.planning.fit.reasons import Reason
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.job import Job


def by_release(job: Job, reasons: list[Reason]) -> list[Reason]:
    """The reasons as they stand for the job's release. They were found by the rules of the nearest one that we know."""
    release, title = job.deployment.release, job.engine.title
    if release.is_known:
        return reasons
    text = f"We do not know the rules of {release.version}, so the plan follows those of {title} {release.nearest}."
    doubted = [each if _is_certain(job, each) else _doubted(each, release.nearest) for each in reasons]
    return [Reason("release", Verdict.AT_RISK, text, is_gap=True), *doubted]


def _is_certain(job: Job, reason: Reason) -> bool:
    return reason.kind == "weights" or bool(job.gpu_refusal and reason.text == job.gpu_refusal.reason)


def _doubted(reason: Reason, nearest: str) -> Reason:
    if reason.verdict is not Verdict.DOES_NOT_FIT:
        return reason
    return replace(reason, verdict=Verdict.AT_RISK, text=f"On {nearest} it would not start. {reason.text}")
