"""A plan as one screen of text. Its colours are ANSI codes, which `click.echo` drops outside a terminal."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import click

from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.units import counted, format_bytes, format_tokens
from moe_autotune.planning.choice.comparable import obstacle_to_comparing
from moe_autotune.planning.choice.payoff import find_payoff
from moe_autotune.planning.fit.reasons import describe_call
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.planning.what_if.remedies import Remedy, round_tokens
from moe_autotune.report.log_screen import log_paragraphs
from moe_autotune.report.memory_bar import bar_lines
from moe_autotune.report.phrases import VERDICT_COLOURS, VERDICT_WORDS, listed
from moe_autotune.report.plan_tuning import backend_table, bucket_lines, budget_lines
from moe_autotune.server.kernel import AUTO, UNKNOWN

_INDENT = " " * 10
_SOURCES = {
    "flag": "",
    "log": " (from the log)",
    "image": " (from the image's tag)",
    "installed": " (installed here)",
    "assumed": " (assumed)",
}


def plan_screen(
    plan: ServerPlan, remedies: Sequence[Remedy], notes: Sequence[str], width: int = 110, *, details: bool = False
) -> str:
    """The verdict and its remedies, the kernel, the memory, then what was read. `details` adds tuning's figures."""
    section = partial(section_lines, width=width)
    verdict = section("Verdict", _verdict(plan, has_remedies=bool(remedies)))
    word = VERDICT_WORDS[plan.verdict].upper()
    verdict[0] = verdict[0].replace(word, click.style(word, fg=VERDICT_COLOURS[plan.verdict], bold=True), 1)
    blocks = [[*verdict, *remedy_lines(remedies, width)], section("Log", log_paragraphs(plan))]
    if plan.problems:
        blocks += _figure_blocks(plan, width, details)
    blocks += [[*section("Notes", notes), *section("Ignored", [", ".join(plan.job.ignored)])]]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _figure_blocks(plan: ServerPlan, width: int, details: bool) -> list[list[str]]:
    section = partial(section_lines, width=width)
    shows_memory = not plan.budget.is_given and not plan.refusals
    blocks = [
        [
            *section("Kernel", _kernel(plan)),
            *section("KV cache", _cache(plan) if shows_memory else ()),
            *_labelled("Memory", bar_lines(plan, width - len(_INDENT)) if shows_memory else ()),
        ],
        [
            *section("Model", _model(plan)),
            *section("Shard", [_shard(plan)]),
            *section("Tokens", [_tokens(plan)]),
            *section("Tuning", _tuning(plan, details)),
        ],
    ]
    if details:
        skipped = [f"{name} {one.unsupported}." for name, one in plan.tuning.relevant.items() if one.unsupported]
        blocks += [section("Budget", budget_lines(plan)), backend_table(plan)]
        blocks += [[*section("Buckets", bucket_lines(plan)), *section("Skipped", skipped)]]
    return blocks


def section_lines(label: str, paragraphs: Iterable[str], width: int) -> list[str]:
    return _labelled(label, [line for text in paragraphs for line in _wrapped(text, width, hanging="  ")])


def _wrapped(text: str, width: int, *, first: str = "", hanging: str = "") -> list[str]:
    # A number stays with its unit, and a flag stays whole.
    glued = re.sub(r"(?<=\d) (?=[KMG]iB)", "\xa0", text)
    wrapper = textwrap.TextWrapper(width - len(_INDENT), first, hanging, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\xa0", " ") for line in wrapper.wrap(glued)]


def _labelled(label: str, lines: Sequence[str]) -> list[str]:
    heading = click.style(label, bold=True) + _INDENT[len(label) :]
    return [(_INDENT if index else heading) + line for index, line in enumerate(lines)]


def _verdict(plan: ServerPlan, *, has_remedies: bool) -> Iterator[str]:
    job, word = plan.job, VERDICT_WORDS[plan.verdict].upper()
    release = job.deployment.release
    server = f"{job.engine.title} {release.version}".rstrip() + _SOURCES[release.source]
    gravest_first = sorted(plan.reasons, key=lambda reason: reason.verdict is not plan.verdict)
    beside_refusals = ("refused", "release", "other")
    texts = [reason.text for reason in gravest_first if reason.kind in beside_refusals or not plan.refusals]
    if plan.refusals and release.is_known and not job.logged:
        texts[0] = f"{server} will refuse to start. {texts[0]}"
    elif plan.verdict is not Verdict.FITS:
        word += f" on {server}"
    elif plan.budget.is_given and plan.call:
        texts = [f"That is for {server}: the MoE workspace alone, within --memory-budget. {describe_call(plan.call)}"]
    else:
        texts = [f"{server} should start on {job.deployment.num_gpus} x {plan.device.name}."]
    yield f"{word}. {texts[0]}"
    yield from (*texts[1:], *job.surprises)
    if release.source in ("assumed", "installed") and job.flag_refusals:
        yield "If you run another release, name it with --engine-version."
    layouts_may_help = not (has_remedies or plan.job.flag_refusals) and job.memory_budget_bytes is None
    if plan.verdict is Verdict.DOES_NOT_FIT and layouts_may_help:
        yield "`moe-autotune layouts` with --num-gpus shows what other layouts, or more GPUs, would leave."


def remedy_lines(remedies: Sequence[Remedy], width: int) -> list[str]:
    """Each change whole on a line of its own, so that it can be copied."""
    lines = ["Any one of these lines is enough:"] if len(remedies) > 1 else []
    if not all(remedy.is_sure for remedy in remedies):
        lines = ["Our arithmetic does not show this failure, so only a start will tell. Worth trying:"]
    for remedy in remedies:
        lines.append(click.style(remedy.change, fg="cyan", bold=True))
        instead = f"in place of your {listed(remedy.replaces, 'and')}; " if remedy.replaces else ""
        lines += _wrapped(instead + remedy.effect, width, first="    ", hanging="    ")
    return _labelled("Change", lines)


def _kernel(plan: ServerPlan) -> Iterator[str]:
    engine, kernel, choice = plan.job.engine, plan.kernel, plan.kernels
    others = listed([each.name for each in choice.alternatives], "or")
    if kernel is None:
        yield f"None. {engine.kernel_flag} would take {others}." if others else "None."
        return
    asked = plan.job.deployment.moe_backend
    if kernel.name == UNKNOWN:
        text = "Not known for such a job on this release."
    elif asked == AUTO:
        text = f"{kernel.name}, which {engine.title} picks by itself."
    elif asked != kernel.name:
        text = f"{kernel.name}, since {engine.title} ignores {engine.kernel_flag} {asked[:60]} for this job."
    elif choice.default and choice.default.name != kernel.name:
        text = f"{kernel.name}, as {engine.kernel_flag} asks. By itself {engine.title} picks {choice.default.name}."
    else:
        text = f"{kernel.name}, as {engine.kernel_flag} asks."
    yield f"{text} {engine.kernel_flag} would also take {others}." if others else text
    shard = kernel.problem
    sizes = {
        "intermediate": (shard.intermediate_size, kernel.intermediate_size),
        "hidden": (shard.hidden_size, kernel.hidden_size),
    }
    if padded := [f"{name} size from {old} to {new}" for name, (old, new) in sizes.items() if old != new]:
        yield f"It pads the experts' {listed(padded, 'and')}."
    if kernel.fp8_block and kernel.fp8_block < FP8_BLOCK:
        yield f"TP cuts the checkpoint's FP8 blocks, so it runs on blocks of {kernel.fp8_block}."


def _cache(plan: ServerPlan) -> Iterator[str]:
    memory = plan.memory
    size_bytes, request, bounds = memory.kv_cache_bytes, memory.request, memory.kv_cache_range_bytes
    if size_bytes is None or bounds is None:
        yield "Unknown."
        return
    text = f"{format_bytes(size_bytes)} on each GPU" if size_bytes else "Probably none"
    if memory.kv_cache_tokens:
        text = f"About {round_tokens(memory.kv_cache_tokens):,} tokens, in {text}"
    if bounds[0] != bounds[1]:
        text += f" (from {format_bytes(bounds[0])} to {format_bytes(bounds[1])})"
    caches = plan.job.deployment.num_caches
    own = f" Each of the {caches} DP ranks has its own." if caches > 1 and size_bytes else ""
    yield f"{text}.{own}" if bounds[1] else "None."
    if request and memory.limits.length:
        text = f"One request of {format_tokens(memory.limits.length)} takes {format_bytes(request.size_bytes)}"
        concurrency = memory.concurrency or 0
        yield text + (f", so {concurrency:,.1f} of that length fit at once." if concurrency >= 1 else ".")


def _tuning(plan: ServerPlan, details: bool) -> Iterator[str]:
    if plan.kernel is None:
        return
    if refusal := plan.job.engine.tuning_refusal(plan.job.deployment.release):
        yield refusal
        return
    backend = plan.kernel.backend
    planned = plan.tuning.backends.get(backend or "")
    if payoff := find_payoff(plan):
        yield f"{'Likely to pay' if payoff.is_likely else 'Less likely to pay'}: {payoff.reason}"
    if obstacle := obstacle_to_comparing(plan.job, plan.device):
        is_tunable = backend and not (planned and planned.unsupported)
        yield obstacle + (f" `moe-autotune tune --backend {backend}` tunes this kernel alone." if is_tunable else "")
    else:
        yield "On the GPU, `moe-autotune tune` with these arguments times each kernel and says which to serve with."
    if not details:
        yield "--details shows what tuning needs."


def _model(plan: ServerPlan) -> Iterator[str]:
    model = plan.job.model
    form = [str(model.precision), str(model.activation)]
    if model.per_channel:
        form.append("per-channel scales")
    if model.has_bias:
        form.append("biases")
    yield (
        f"{model.name}: {model.num_experts} experts, top {model.top_k}, hidden {model.hidden_size}, intermediate "
        f"{model.intermediate_size}, {', '.join(form)}, {counted(model.num_moe_layers, 'MoE layer')}"
    )
    if not model.is_preset:
        keys = ("num_experts", "top_k", "hidden_size", "intermediate_size", "precision", "activation", "num_moe_layers")
        yield f"Read in that order from {'; '.join(model.sources[key] for key in keys)}."


def _shard(plan: ServerPlan) -> str:
    largest = plan.problems[0]
    sizes = [f"{name}{size}" for name, size in (("EP", largest.ep_size), ("TP", largest.tp_size)) if size > 1]
    text = f"{plan.job.engine.title} on {plan.device.name}, {' x '.join(sizes) or 'unsplit'}: "
    text += f"{largest.num_local_experts} experts of intermediate size {largest.intermediate_size} per GPU"
    layout = plan.job.layout(plan.device)
    extras = {"redundant": layout.redundant_experts, "fused shared": layout.fused_shared_experts}
    if added := " and ".join(f"{count} {kind}" for kind, count in extras.items() if count):
        text += f" ({largest.num_experts} in all, with {added})"
    for smaller in plan.problems[1:]:
        text += f"; {smaller.num_local_experts} from rank {smaller.ep_ranks[0]} on, which is a second problem to tune"
    return text


def _tokens(plan: ServerPlan) -> str:
    tokens = plan.tokens
    if tokens.serving == tokens.profile_run:
        return f"{tokens.serving:,} reach the kernel: {tokens.explanation}"
    return (
        f"{tokens.profile_run:,} reach the kernel in the profile run: {tokens.explanation}. "
        f"At most {tokens.serving:,} in serving."
    )
