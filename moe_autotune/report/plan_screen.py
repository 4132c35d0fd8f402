"""A plan as one screen of text. Its colours are ANSI codes, which `click.echo` drops outside a terminal."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence

import click

from moe_autotune.buckets import MAX_TOKENS
from moe_autotune.planning.buckets import LIMITS
from moe_autotune.planning.plan import Plan
from moe_autotune.planning.remedies import Remedy
from moe_autotune.planning.verdict import EnginePlan, Verdict
from moe_autotune.units import format_bytes, format_tokens

VERDICT_WORDS = {
    Verdict.FITS: "fits",
    Verdict.AT_RISK: "at risk",
    Verdict.DOES_NOT_FIT: "does not fit",
    None: "no backend",
}

_COLOURS = {Verdict.FITS: "green", Verdict.AT_RISK: "yellow", Verdict.DOES_NOT_FIT: "red", None: "red"}
_INDENT = " " * 9


def plan_screen(plan: Plan, remedies: Sequence[Remedy], notes: Sequence[str], width: int = 110) -> str:
    """The facts, a table of memory by backend, the verdict with its remedies, and the small print."""

    def section(label: str, paragraphs: Iterable[str]) -> list[str]:
        return _labelled(label, [line for text in paragraphs for line in _wrapped(text, width, hanging="  ")])

    unsupported = [f"{name} {one.unsupported}." for name, one in plan.relevant.items() if one.unsupported]
    verdict = section("Verdict", [f"{VERDICT_WORDS[plan.verdict].upper()}. {_reason(plan)}"])
    word = VERDICT_WORDS[plan.verdict].upper()
    verdict[0] = verdict[0].replace(word, click.style(word, fg=_COLOURS[plan.verdict], bold=True), 1)
    blocks = [
        [
            *section("Model", _model(plan)),
            *section("Shard", [_shard(plan)]),
            *section("Tokens", [_tokens(plan)]),
            *section("Budget", _budget(plan)),
        ],
        _table(plan),
        section("Buckets", _buckets(plan)),
        [*verdict, *_remedies(remedies, width)],
        [
            *section("Notes", notes),
            *section("Skipped", unsupported),
            *section("Ignored", [", ".join(plan.job.ignored)]),
        ],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _wrapped(text: str, width: int, *, first: str = "", hanging: str = "") -> list[str]:
    # A number stays with its unit, and a flag stays whole.
    glued = re.sub(r"(?<=\d) (?=[KMG]iB)", "\xa0", text)
    wrapper = textwrap.TextWrapper(width - len(_INDENT), first, hanging, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\xa0", " ") for line in wrapper.wrap(glued)]


def _labelled(label: str, lines: Sequence[str]) -> list[str]:
    heading = click.style(label, bold=True) + _INDENT[len(label) :]
    return [(_INDENT if index else heading) + line for index, line in enumerate(lines)]


def _model(plan: Plan) -> Iterator[str]:
    model = plan.job.model
    extras = ", per-channel scales" * model.per_channel + ", biases" * model.has_bias
    yield (
        f"{model.name}: {model.num_experts} experts, top {model.top_k}, hidden {model.hidden_size}, intermediate "
        f"{model.intermediate_size}, {model.precision}, {model.activation}{extras}, "
        f"{model.num_moe_layers} MoE layer{'s' * (model.num_moe_layers > 1)}"
    )
    if not model.is_preset:
        keys = ("num_experts", "top_k", "hidden_size", "intermediate_size", "precision", "activation", "num_moe_layers")
        yield f"Read in that order from {'; '.join(model.sources[key] for key in keys)}."


def _shard(plan: Plan) -> str:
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


def _tokens(plan: Plan) -> str:
    tokens = plan.tokens
    if tokens.serving == tokens.profile_run:
        return f"{tokens.serving:,} reach the kernel: {tokens.explanation}"
    return (
        f"{tokens.profile_run:,} reach the kernel in the profile run: {tokens.explanation}. "
        f"At most {tokens.serving:,} in serving."
    )


def _budget(plan: Plan) -> Iterator[str]:
    budget = plan.budget
    if budget.source == "memory_budget":
        yield f"{format_bytes(budget.bytes)}, {budget.explanation}"
        return
    yield f"{format_bytes(budget.bytes - budget.shortfall_bytes)} = {budget.explanation}"
    if budget.optimistic and budget.bytes:
        yield "This is optimistic: only the experts' weights are known exactly. Give --memory-budget to be sure."
    elif budget.bytes and not plan.job.engine.fills_memory_first:
        yield "Other activations and the KV cache must fit in this too."


def _table(plan: Plan) -> list[str]:
    backends, title = plan.supported, plan.job.engine.title

    def engines(cell: Callable[[EnginePlan], str]) -> list[str]:
        return [cell(backend.engine) if backend.engine else "" for backend in backends.values()]

    def size(size_bytes: int, applies: object = True) -> str:
        return format_bytes(size_bytes) if size_bytes and applies else ""

    def safe(count: int, applies: object = True, most: int = MAX_TOKENS) -> str:
        return {0: "none", most: "any"}.get(count, f"{count:,}") if applies else ""

    reach = plan.tokens.profile_run
    differ = plan.tokens.serving != reach
    rows = {
        "Tuning": [size(one.largest.tuning_bytes) for one in backends.values()],
        "Our layer's workspace": [
            size(one.largest.runtime_workspace_bytes, one.space.serves) for one in backends.values()
        ],
        "  during a call besides": [
            size(one.largest.runtime_transient_bytes, one.space.serves) for one in backends.values()
        ],
        f"{title}'s workspace": engines(lambda engine: size(engine.profile_run_workspace_bytes)),
        "  in serving alone": engines(lambda engine: size(engine.serving_workspace_bytes, differ)),
        "  input and output besides": engines(lambda engine: size(engine.profile_run_tensor_bytes)),
        "  kept by its tuner besides": engines(lambda engine: size(engine.tuner_bytes)),
        "  verdict": engines(lambda engine: VERDICT_WORDS[engine.verdict]),
        "  largest safe batch limit": engines(lambda engine: safe(engine.safe_max_num_batched_tokens)),
        "  largest safe cap": engines(lambda one: safe(one.safe_tune_max_num_tokens, one.tuner_bytes, reach)),
    }
    if not backends or plan.budget.shortfall_bytes:
        return []
    return _aligned({"Memory": list(backends), **{f"  {label}": cells for label, cells in rows.items() if any(cells)}})


def _aligned(rows: dict[str, list[str]]) -> list[str]:
    label_width = max(map(len, rows))
    widths = [max(map(len, column)) + 3 for column in zip(*rows.values(), strict=True)]
    heading, *lines = (
        label.ljust(label_width) + "".join((cell or "-").rjust(n) for cell, n in zip(cells, widths, strict=True))
        for label, cells in rows.items()
    )
    return [click.style(heading, bold=True), *lines]


def _buckets(plan: Plan) -> Iterator[str]:
    """One sentence for all the backends whose buckets end alike."""
    backends = plan.supported if plan.tunable else {}
    ends: dict[tuple[tuple[int, ...], str], list[str]] = {}
    for name, backend in backends.items():
        ends.setdefault((backend.largest.buckets, backend.largest.limited_by), []).append(name)
    for (buckets, limited_by), names in ends.items():
        text = f"{len(buckets)}, from 1 to {buckets[-1]:,} tokens" if buckets else "none"
        yield f"{' and '.join(names)}: " * (len(ends) > 1) + f"{text}, ended by {LIMITS[limited_by]}."
    if any(limited_by != "reachable_tokens" for _, limited_by in ends):
        yield _untuned(plan)


def _untuned(plan: Plan) -> str:
    """How batches above the top bucket are served. An exported table gives them the engine's own rows."""
    backends, serving = plan.supported, plan.tokens.serving
    tables = [name for name, one in backends.items() if not one.space.serves]
    tactic = "the top bucket's tactic" + f" (in {' and '.join(tables)}, the engine's default)" * bool(tables)
    if len(tables) == len(backends):
        tactic = "the engine's default tactic"
    piece = max((one.largest.piece_tokens for one in backends.values() if one.space.serves), default=0)
    pieces = f" Our layer runs them in pieces of at most {piece:,}." * (0 < piece < serving)
    return f"Larger batches, up to {serving:,} tokens, stay untuned and take {tactic}.{pieces}"


def _reason(plan: Plan) -> str:
    if plan.budget.shortfall_bytes:
        return f"Not even one token fits: the weights alone are {format_bytes(plan.budget.shortfall_bytes)} too large."
    if plan.verdict is None:
        return (
            "None of the backends planned here runs these experts on this GPU; each says why below. "
            f"{plan.job.engine.title} may still serve them with other kernels, whose workspace is not known."
        )
    if plan.refusal:
        return f"{plan.refusal}."
    if not plan.tunable:
        least = min(backend.largest.tuning_bytes for backend in plan.supported.values())
        return f"Not even one token fits: tuning it takes a budget of {format_bytes(least)}."
    if not plan.deciding and plan.job.backends:
        return "That is for tuning and for our layer only. Leave out --backend to check the engine's own kernels."
    if not plan.deciding:
        return f"That is for tuning and for our layer. None of {plan.job.engine.title}'s own kernels is planned."
    worst = [engine for engine in plan.deciding.values() if engine.verdict is plan.verdict]
    return _engine_reason(max(worst, key=lambda engine: engine.profile_run_enough_bytes))


def _engine_reason(engine: EnginePlan) -> str:
    """The sum, the room that it is held against, and what pinned segments add."""
    if engine.profile_run_least_bytes <= engine.room_bytes and engine.while_tuning_bytes > engine.free_bytes:
        peak, total = format_bytes(engine.tuner_peak_bytes), format_bytes(engine.while_tuning_bytes)
        return (
            f"The engine's own tuner holds {peak} at once for {engine.space.name}, at a cap of {engine.tuner_cap:,}. "
            f"With inputs and outputs, that is {total}."
        )
    sentences = [_call_sum(engine), _room(engine)]
    if engine.verdict is not Verdict.DOES_NOT_FIT and engine.profile_run_enough_bytes > engine.profile_run_least_bytes:
        joint = "But freed" if engine.verdict is Verdict.AT_RISK else "Freed"
        pinned = format_bytes(engine.profile_run_enough_bytes - engine.profile_run_least_bytes)
        enough = format_bytes(engine.profile_run_enough_bytes)
        sentences.append(f"{joint} segments can stay pinned and take {pinned} more, which makes {enough}.")
    return " ".join(sentences)


def _blames_the_cap(engine: EnginePlan) -> bool:
    return engine.has_raised_cap or (bool(engine.tuner_bytes) and engine.verdict is Verdict.DOES_NOT_FIT)


def _call_sum(engine: EnginePlan) -> str:
    name, tokens = engine.space.name, format_tokens(engine.tokens.profile_run)
    workspace = format_bytes(engine.profile_run_workspace_bytes)
    if engine.in_pieces:
        text = f"Our plugin runs {name} in pieces, in one workspace of {workspace} for {tokens}"
    else:
        text = f"{name} needs {workspace} for {tokens}" + ", whatever the cap" * _blames_the_cap(engine)
    tensor_bytes, least_bytes = engine.profile_run_tensor_bytes, engine.profile_run_least_bytes
    rounding_bytes = least_bytes - engine.profile_run_workspace_bytes - tensor_bytes
    return (
        f"{text}. With {format_bytes(tensor_bytes)} of input and output and {format_bytes(rounding_bytes)} of "
        f"rounding, a call takes {format_bytes(least_bytes)}."
    )


def _room(engine: EnginePlan) -> str:
    room, kept = format_bytes(engine.room_bytes), format_bytes(engine.tuner_bytes)
    if not _blames_the_cap(engine):
        return f"The tuner's buffer leaves {room}." if engine.tuner_bytes else f"The budget is {room}."
    text = (
        f"The engine's tuner keeps {kept} more at a cap of {engine.tuner_cap:,}, a buffer that grows with the cap, "
        f"and that leaves {room}"
    )
    if engine.free_bytes < engine.budget_bytes:
        text += f" of the {format_bytes(engine.free_bytes)} that the KV cache has not taken by then"
    left_bytes = engine.room_bytes - engine.profile_run_tensor_bytes
    if engine.verdict is Verdict.DOES_NOT_FIT and left_bytes > 0:
        text += f", or {format_bytes(left_bytes)} for the workspace"
    return f"{text}."


def _remedies(remedies: Sequence[Remedy], width: int) -> list[str]:
    """Each change whole on a line of its own, so that it can be copied."""
    lines = ["Any one of these is enough:"] if len(remedies) > 1 else []
    for remedy in remedies:
        lines.append(click.style(remedy.change, fg="cyan", bold=True))
        lines += _wrapped(remedy.effect, width, first="    ", hanging="    ")
    return _labelled("Change", lines)
