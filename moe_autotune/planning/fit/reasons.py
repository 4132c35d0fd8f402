"""Why a start is not sure to succeed, in a deployer's words."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from moe_autotune.core.units import format_bytes, format_tokens
from moe_autotune.planning.fit.budget import Budget
from moe_autotune.planning.fit.memory import Memory
from moe_autotune.planning.fit.verdict import CallPlan, Verdict
from moe_autotune.planning.job import Job
from moe_autotune.server.overhead import may_be_older


@dataclass(frozen=True)
class Reason:
    kind: str  # refused, release, weights, workspace or kv_cache; from a log, also other
    verdict: Verdict
    text: str
    is_gap: bool = False  # whether it is only that something cannot be sized


def gap(kind: str, text: str) -> Reason:
    """A risk that comes only from what cannot be sized or known."""
    return Reason(kind, Verdict.AT_RISK, text, is_gap=True)


def by_release(job: Job, reasons: list[Reason]) -> list[Reason]:
    """Of a release whose facts we lack, nothing is sure but that there are too few GPUs."""
    release, title = job.deployment.release, job.engine.title
    if release.is_known:
        return reasons
    text = f"We do not know the rules of {release.version}, so the plan follows those of {title} {release.nearest}."
    return [gap("release", text), *(_doubted(job, each) for each in reasons)]


def _doubted(job: Job, reason: Reason) -> Reason:
    lacks_gpus = reason.kind == "weights" or (job.gpu_refusal and reason.text == job.gpu_refusal.reason)
    if lacks_gpus or reason.verdict is not Verdict.DOES_NOT_FIT:
        return reason
    text = f"On {job.deployment.release.nearest} it would not start. {reason.text}"
    return replace(reason, verdict=Verdict.AT_RISK, text=text)


def memory_reasons(job: Job, budget: Budget, call: CallPlan | None, memory: Memory) -> list[Reason]:
    """Weights, workspace and KV cache, in that order and up to the first that rules a start out."""
    reasons = []
    known = [*_weights(budget, memory), *workspace_reasons(call), *_spare(job, memory), *_cache(job, budget, memory)]
    for reason in (*known, *gap_reasons(job, memory)):
        reasons.append(reason)
        if reason.verdict is Verdict.DOES_NOT_FIT:
            break
    return reasons


def _weights(budget: Budget, memory: Memory) -> Iterator[Reason]:
    if budget.shortfall_bytes:
        size = format_bytes(budget.weight_bytes) + ("" if memory.stage.is_sized else " or more")
        excess = format_bytes(budget.shortfall_bytes)
        yield Reason("weights", Verdict.DOES_NOT_FIT, f"The weights take {size} on each GPU, {excess} too much.")


def gap_reasons(job: Job, memory: Memory) -> Iterator[Reason]:
    for name in job.leaves_out(job.engine.flags.unsized):
        yield gap("weights", f"The plan leaves out {name}, which divides the model otherwise, so a GPU may hold more.")
    if job.deployment.has_lora:
        yield gap("weights", "The plan leaves out LoRA's adapters, which on the experts can take gigabytes each.")
    if job.deployment.may_load_whole_draft_model:
        yield gap("weights", "The plan leaves out the draft model, which may be a whole model of any size.")
    if not memory.stage.is_sized:
        cause = job.model.body.weights_gap
        yield gap("weights", f"The weights, and so the KV cache, cannot be sized, because {cause}.")
    elif memory.cache_gap:
        yield gap("kv_cache", f"What a request needs of the KV cache cannot be sized, because {memory.cache_gap}.")


def workspace_reasons(call: CallPlan | None) -> Iterator[Reason]:
    if call and call.verdict is not Verdict.FITS:
        yield Reason("workspace", call.verdict, describe_call(call))


def _spare(job: Job, memory: Memory) -> Iterator[Reason]:
    if memory.spare_bytes and memory.spare_bytes[0] < 0:
        expected_bytes, best_bytes = memory.spare_bytes
        flag = job.engine.flags.spelling("gpu_memory_utilization")
        text = f"What {flag} leaves is about {format_bytes(-expected_bytes)} too little for batches and graphs."
        yield Reason("workspace", Verdict.DOES_NOT_FIT if best_bytes < 0 else Verdict.AT_RISK, text)


def _cache(job: Job, budget: Budget, memory: Memory) -> Iterator[Reason]:
    if given_bytes := memory.given_cache_bytes:
        yield from _room_for(given_bytes, f"The KV cache is set to {format_bytes(given_bytes)}", memory)
    request = memory.request
    if request is None:
        if memory.most_room_bytes <= 0:
            yield Reason("kv_cache", Verdict.DOES_NOT_FIT, "Nothing is left for the KV cache.")
        return
    is_whole = request.least_cache_bytes >= request.size_bytes
    which = f"One request of {format_tokens(memory.limits.length or 0)}" if is_whole else "Even a short request"
    need = f"{which} needs {format_bytes(request.size_bytes if is_whole else request.least_cache_bytes)} of KV cache"
    if request.pool_bytes:
        need = f"The pools that flags size, and a short request, need {format_bytes(request.least_cache_bytes)}"
    if not given_bytes:
        yield from _room_for(request.least_cache_bytes, need, memory)
    elif given_bytes < request.least_cache_bytes:
        yield Reason("kv_cache", Verdict.DOES_NOT_FIT, f"{need}, and it is set to {format_bytes(given_bytes)}.")
    if request.has_states and job.deployment.seqs_need_blocks:
        yield from _blocks_for_seqs(job, budget, memory, request.block_bytes)


def _room_for(needed_bytes: int, need: str, memory: Memory) -> Iterator[Reason]:
    if memory.most_room_bytes < needed_bytes:
        left = f"at most {format_bytes(memory.most_room_bytes)}" if memory.most_room_bytes > 0 else "nothing"
        yield Reason("kv_cache", Verdict.DOES_NOT_FIT, f"{need}, and {left} is left for it.")
    elif memory.least_room_bytes < needed_bytes:
        yield Reason("kv_cache", Verdict.AT_RISK, f"{need}. {_what_is_left(memory)}")


def _what_is_left(memory: Memory) -> str:
    least, most = (format_bytes(max(size, 0)) for size in (memory.least_room_bytes, memory.most_room_bytes))
    least = least if memory.least_room_bytes > 0 else "nothing"
    return f"Between {least} and {most} is left, depending on overheads that only a real start shows."


def _blocks_for_seqs(job: Job, budget: Budget, memory: Memory, block_bytes: int) -> Iterator[Reason]:
    seqs = memory.limits.seqs
    needed_bytes = seqs * block_bytes
    need = (
        f"{job.engine.title} wants a block of cache for the recurrent state of each of its {seqs:,} sequences "
        f"(--max-num-seqs), which is {format_bytes(needed_bytes)}"
    )
    # The rule holds only where attention lets whole steps be captured, so no estimate may make it certain.
    most_bytes = memory.given_cache_bytes or budget.bytes + budget.context_bytes
    if most_bytes < needed_bytes and not may_be_older(job.deployment):  # old releases lack the rule
        yield Reason("kv_cache", Verdict.DOES_NOT_FIT, f"{need}. The cache cannot pass {format_bytes(most_bytes)}.")
    elif (memory.given_cache_bytes or memory.least_room_bytes) < needed_bytes:
        outlook = " It will probably refuse to start." if memory.room_bytes < needed_bytes else ""
        yield Reason("kv_cache", Verdict.AT_RISK, f"{need}. {_what_is_left(memory)}{outlook}")


def describe_call(call: CallPlan) -> str:
    """The sum, the room that it is held against, and what pinned segments add."""
    if call.profile_run_least_bytes <= call.room_bytes and call.while_tuning_bytes > call.free_bytes:
        peak, total = format_bytes(call.tuner_peak_bytes), format_bytes(call.while_tuning_bytes)
        return (
            f"The engine's own tuner holds {peak} at once for {call.memory.name}, at a cap of {call.tuner_cap:,}. "
            f"With inputs and outputs, that is {total}."
        )
    sentences = [_call_sum(call), _room(call)]
    if call.verdict is not Verdict.DOES_NOT_FIT and call.profile_run_enough_bytes > call.profile_run_least_bytes:
        joint = "But freed" if call.verdict is Verdict.AT_RISK else "Freed"
        pinned = format_bytes(call.profile_run_enough_bytes - call.profile_run_least_bytes)
        enough = format_bytes(call.profile_run_enough_bytes)
        sentences.append(f"{joint} segments can stay pinned and take {pinned} more, which makes {enough}.")
    return " ".join(sentences)


def _blames_the_cap(call: CallPlan) -> bool:
    return call.has_raised_cap or (bool(call.tuner_bytes) and call.verdict is Verdict.DOES_NOT_FIT)


def _call_sum(call: CallPlan) -> str:
    name, tokens = call.memory.name, format_tokens(call.tokens.profile_run)
    workspace = format_bytes(call.profile_run_workspace_bytes)
    if call.in_pieces:
        text = f"Our plugin runs {name} in pieces, in one workspace of {workspace} for {tokens}"
    elif call.bound_tokens < call.tokens.profile_run:
        text = f"In pieces of {call.bound_tokens:,}, {name} needs {workspace} for {tokens}"
    else:
        text = f"{name} needs {workspace} for {tokens}"
        if _blames_the_cap(call):
            text += ", whatever the cap"
    tensor_bytes, least_bytes = call.profile_run_tensor_bytes, call.profile_run_least_bytes
    rounding_bytes = least_bytes - call.profile_run_workspace_bytes - tensor_bytes
    return (
        f"{text}. With {format_bytes(tensor_bytes)} of input and output and {format_bytes(rounding_bytes)} of "
        f"rounding, a call takes {format_bytes(least_bytes)}."
    )


def _room(call: CallPlan) -> str:
    room, kept = format_bytes(call.room_bytes), format_bytes(call.tuner_bytes)
    if not _blames_the_cap(call):
        return f"The tuner's buffer leaves {room}." if call.tuner_bytes else f"The budget is {room}."
    text = (
        f"The engine's tuner keeps {kept} more at a cap of {call.tuner_cap:,}, a buffer that grows with the cap, "
        f"and that leaves {room}"
    )
    if call.free_bytes < call.budget_bytes:
        text += f" of the {format_bytes(call.free_bytes)} that the KV cache has not taken by then"
    left_bytes = call.room_bytes - call.profile_run_tensor_bytes
    if call.verdict is Verdict.DOES_NOT_FIT and left_bytes > 0:
        text += f", or {format_bytes(left_bytes)} for the workspace"
    return f"{text}."
