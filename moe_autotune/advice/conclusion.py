"""From the rows to what the user should do, in words."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.advice.command import stored_command, verify_arguments, whole_command
from moe_autotune.advice.contenders import Contender
from moe_autotune.advice.judging import judge
from moe_autotune.advice.record import Advice, Decision, Phase, Row, Size, Status
from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.core.environment import Environment
from moe_autotune.core.faster import WORTHWHILE, Gain
from moe_autotune.core.units import format_tokens
from moe_autotune.planning.choice.built import expected_kernel
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.job import Job
from moe_autotune.server.kernel import Kernel

_EXCEPTIONS = (Status.MIXED, Status.BARRED, Status.WITHDRAWN)


@dataclass(frozen=True, kw_only=True)
class Findings:
    job: Job
    environment: Environment
    sizes: Sequence[Size]
    left_out: Sequence[Size]  # where the baseline could not be trusted
    rows: Sequence[Row]  # the baseline first
    winner: Contender | None
    export_folder: Path | None
    top_tokens: int  # that the advised results reach, or else all
    unfinished: Sequence[str]  # what the time or the effort did not reach
    skipped_tuners: Mapping[str, str]  # and why
    engine_notes: Sequence[str] = ()  # where the installed engine and our rules differ

    @property
    def is_short(self) -> bool:
        """Whether the results end below batches that the server runs, and that a usual tuning reaches."""
        reachable_tokens = self.job.tokens(self.environment.device).serving
        return self.top_tokens < min(reachable_tokens, DEFAULT_TUNE_MAX_NUM_TOKENS)

    @property
    def advised(self) -> Row | None:
        return next((row for row in self.rows if self.winner and row.backend == self.winner.backend), None)


def conclude(findings: Findings) -> Advice:
    job, winner = findings.job, findings.winner
    served = winner.job if winner else job
    decision, summary = _decision(findings)
    return Advice(
        decision=decision,
        summary=summary,
        command=stored_command(served.launch),
        whole_command=whole_command(served.launch),
        verify_command=_verify_command(findings, winner) if winner and winner.export else None,
        advised=findings.advised,
        export=str(findings.export_folder) if findings.export_folder else None,
        model=job.model.name,
        engine=job.engine.title,
        problem=job.problems(findings.environment.device)[0],
        measured_with=findings.environment,
        moe_layers=job.model.num_moe_layers,
        sizes=tuple(findings.sizes),
        kernels=tuple(findings.rows),
        notes=(
            *findings.engine_notes,
            *_about_the_gaps(findings),
            *_about_the_choice(findings),
            *_about_the_limits(findings),
            *_about_the_command(findings),
        ),
    )


def _decision(findings: Findings) -> tuple[Decision, str]:
    baseline, advised = findings.rows[0], findings.advised
    if baseline.status is not Status.BASELINE:
        return Decision.UNKNOWN, (
            f"Change nothing for now. The server's own kernel, {baseline.kernel}, could not be timed here, so no "
            "gain is claimed for any other."
        )
    if advised:
        return Decision.CHANGE, (
            f"Serve with {advised.label}. Over the sizes that matter, the MoE layer runs {advised.gain:.2f}x as fast "
            "as in the baseline."
        )
    if findings.unfinished:
        return Decision.UNKNOWN, (
            f"Change nothing for now. The comparison was cut short, so something may yet beat {baseline.kernel}."
        )
    if findings.skipped_tuners:
        return (
            Decision.KEEP,
            f"Change nothing. What was timed is no better than {baseline.kernel}, but a tuner was skipped.",
        )
    if all(row.status in (Status.REFUSED, Status.NOT_TIMED) for row in findings.rows[1:]):
        return Decision.KEEP, f"Change nothing. No kernel but {baseline.kernel} could be timed for this job."
    untimed = [row for row in findings.rows if row.status is Status.NOT_TIMED and row.kernel]
    has_exceptions = untimed or any(row.status in _EXCEPTIONS for row in findings.rows)
    subject = "Apart from the exceptions noted, no" if has_exceptions else "No"
    return Decision.KEEP, f"Change nothing. {subject} kernel beats {baseline.kernel} beyond the noise."


def verify_start(findings: Findings) -> list[str]:
    device, winner = findings.environment.device, findings.winner
    words = ["moe-autotune", "verify", str(findings.export_folder)]
    if findings.is_short:
        words.append("--allow-untuned-sizes")
    expected = expected_kernel(winner.job, device) if winner else None
    if winner and isinstance(expected, Kernel) and expected.name != winner.kernel.name:
        words += ["--backend", winner.backend]  # `verify` asks no engine, and would look for the expected kernel
    return words


def _verify_command(findings: Findings, winner: Contender) -> str | None:
    """None for a kernel that the engine takes and our rules refuse, since `verify` goes by those."""
    if not isinstance(expected_kernel(winner.job, findings.environment.device), Kernel):
        return None
    return f"{shlex.join(verify_start(findings))} {verify_arguments(winner.job.launch)}".rstrip()


def _about_the_gaps(findings: Findings) -> Iterator[str]:
    if findings.unfinished:
        yield (
            f"The comparison was cut short: {'; '.join(dict.fromkeys(findings.unfinished))}. "
            "Tune again with more time or effort. Finished timings are reused."
        )
    for name, reason in findings.skipped_tuners.items():
        yield f"The {name} tuner was skipped, and might have found faster tactics: {reason.rstrip('.')}."


def _about_the_choice(findings: Findings) -> Iterator[str]:
    timings = findings.advised.timings if findings.advised else ()
    losses = [(timing.gain, timing.tokens) for timing in timings if timing.gain and timing.gain * WORTHWHILE <= 1]
    if losses:
        gain, tokens = min(losses)
        others = f", and less so in {len(losses) - 1} more of the buckets" if len(losses) > 1 else ""
        yield f"At {format_tokens(tokens)} it is slower than the baseline ({gain:.2f}x){others}."
    for row in findings.rows:
        if row.status is Status.MIXED and (phase := _only_faster_phase(row, findings.sizes)):
            yield (
                f"{row.label} is faster in {phase} alone. If only {phase} matters to this server, "
                f"tune again with --sizes {phase}. Finished timings are reused."
            )


def _only_faster_phase(row: Row, sizes: Sequence[Size]) -> Phase | None:
    gains = {timing.tokens: Gain(timing.baseline_layer_us or 0, timing.layer_us) for timing in row.timings}
    by_phase = {phase: [size for size in sizes if size.phase is phase] for phase in Phase}
    if not all(by_phase.values()):
        return None
    faster = [phase for phase, own in by_phase.items() if judge(gains, own).status is Status.FASTER]
    return faster[0] if len(faster) == 1 else None


def _about_the_limits(findings: Findings) -> Iterator[str]:
    job, device = findings.job, findings.environment.device
    if findings.left_out:
        sizes = ", ".join(f"{size.tokens:,}" for size in findings.left_out)
        yield f"The baseline did not run as the server would at these sizes, which are left out: {sizes}."
    if findings.sizes and all(size.phase is Phase.DECODE for size in findings.sizes):
        yield f"Prefill was not timed, because the buckets end at {format_tokens(findings.sizes[-1].tokens)}."
    elif findings.winner and findings.is_short:
        yield (
            f"This server runs batches above {format_tokens(findings.top_tokens)}, where the results end, and may be "
            "slower at those. To time them, raise --tune-max-num-tokens or the memory budget."
        )
    if job.gpu and job.gpu.name != device.name:
        yield f"This holds for {device.name}, on which it was measured, and not for {job.gpu.name}."
    for name, switch in job.deployment.kernel_switches().items():
        if name in job.changed(switch).kernels(device).accepted and name not in job.kernels(device).accepted:
            yield (
                f"{name} was not timed, because {job.engine.title} offers it for {job.model.precision} only with "
                f"{switch.text}. To compare it, tune again with that variable set and with "
                f"{job.engine.naming(findings.rows[0].kernel).text}."
            )
    served = findings.advised or findings.rows[0]
    if served.verdict not in (None, Verdict.FITS):
        yield f"The plan for this server is {served.verdict}. Give the command to `moe-autotune plan` to see why."


def _about_the_command(findings: Findings) -> Iterator[str]:
    if not (winner := findings.winner):
        return
    if winner.change.flags and findings.job.deployment.has_draft:
        yield (
            "The draft model gets the same kernel, and the server will not start if that refuses the draft's "
            f"precision. Then give the draft its own, with {findings.job.deployment.draft_kernel_setting}."
        )
    yield from winner.export.notes if winner.export else ()
