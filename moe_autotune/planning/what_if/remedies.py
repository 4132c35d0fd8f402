"""What to change when a plan does not fit. Each remedy is planned in its turn, and offered only if it is enough."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from moe_autotune.core.errors import LayoutError
from moe_autotune.core.units import MIB, format_bytes
from moe_autotune.core.variables import CACHE_VARIABLE
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.planning.plugins import with_plugins
from moe_autotune.planning.what_if import changes
from moe_autotune.planning.what_if.layouts import MOST_STAGES, SERVER_SIZES, layouts_of
from moe_autotune.server.change import Change, combined
from moe_autotune.server.deployment import PLUGIN_BACKEND

MOST_REMEDIES = 5
_MOST_COMBINED_LAYOUTS = 6
_CHECKED_BY_PARSER = ("kv_cache_dtype", "moe_backend")  # against its list of choices

# Each list runs from the least disruptive kind of change to the most.
_ALONE = (
    *(changes.expandable_segments, changes.split_limits, changes.bounded_workspace),
    *(changes.lower_caps, changes.default_kernel, changes.leaner_kernels),
    *(changes.larger_shares, changes.other_static_shares, changes.fewer_seqs, changes.safe_batches),
    *(changes.shorter_contexts, changes.context_parallel, changes.fp8_cache, changes.no_engine_tuner),
)
_TOGETHER = (
    *(changes.allocator_options, changes.bounded_workspace, changes.lower_caps, changes.larger_shares),
    *(changes.usual_static_share, changes.smaller_batches),
    *(changes.fewer_seqs, changes.shorter_contexts, changes.fp8_cache, changes.no_engine_tuner),
)


@dataclass(frozen=True)
class Remedy:
    """Changes that are enough together."""

    change: str  # variables, then flags, as the engine and `plan` both take them
    effect: str
    replaces: tuple[str, ...] = ()  # what must first go from the command, as the user spelled it
    is_sure: bool = True  # False after a logged failure that the arithmetic does not show


def find_remedies(plan: ServerPlan) -> list[Remedy]:
    """The ways to `fits`: single changes if any will do, or else several at once, or else more GPUs."""
    if plan.is_sure or not _can_be_sized(plan):
        return []
    found = [*_single_changes(plan), _plugin(plan)]
    if not any(found) and _is_curable(plan):
        # Several changes give up much at once, so also say how many GPUs would spare that.
        found = [_several_changes(plan, _first_steps(plan)), _more_gpus(plan)]
    return _offered(plan, found)


def find_possible_layouts(plan: ServerPlan) -> list[Remedy]:
    """The remedies for a layout that cannot be: on the same GPUs, on the usual count below, and on more."""
    if not _is_curable(plan):
        return []
    own_gpus = plan.job.deployment.num_gpus
    fewer = [size for size in SERVER_SIZES if size < own_gpus][-1:]
    more = [size for size in SERVER_SIZES if size > own_gpus]
    kinds = [[each for size in sizes for each in _other_layouts(plan, size)] for sizes in ([own_gpus], fewer, more)]
    found = [mildest_cure(plan, layouts) for layouts in kinds]
    if any(found):
        return _offered(plan, found)
    return _offered(plan, [_several_changes(plan, ([layout] for layout in chain.from_iterable(kinds)))])


def _offered(plan: ServerPlan, found: Iterable[list[Change] | None]) -> list[Remedy]:
    by_outcome: dict[str, Remedy] = {}
    for steps in filter(None, found):
        changed = plan.replanned(plan.job.changed(combined(steps)))
        outcome = repr((changed.job.deployment, changed.job.tune_max_num_tokens))
        by_outcome.setdefault(outcome, _remedy(plan, changed, steps))
    return list(by_outcome.values())[:MOST_REMEDIES]


def _is_curable(plan: ServerPlan) -> bool:
    """A refusal that remains on one GPU, after every repair, remains on any number."""
    return _repaired(plan, _other_layouts(plan, 1)) is not None


def _can_be_sized(plan: ServerPlan) -> bool:
    """No change makes `fits` of a model whose weights or cache are unknown."""
    return plan.budget.is_given or (plan.memory.stage.is_sized and plan.memory.request is not None)


def _remedy(plan: ServerPlan, changed: ServerPlan, steps: Sequence[Change]) -> Remedy:
    # A later change of the same settings overrules an earlier one.
    change = combined({frozenset(step.settings): step for step in steps}.values())
    effect = change.effect
    if not changed.budget.is_given and changed.memory.kv_cache_tokens:
        effect += f"; the KV cache then holds about {round_tokens(changed.memory.kv_cache_tokens):,} tokens"
    return Remedy(change.text, effect, tuple(_replaced(plan, change)))


def _replaced(plan: ServerPlan, change: Change) -> Iterator[str]:
    """The last of a repeated flag wins, unless the parser stops at the first, or the first is a part of a group."""
    for key in change.settings:
        spelling = plan.job.spellings.get(key, "")
        is_refused = plan.refusals and key in _CHECKED_BY_PARSER
        if spelling and (is_refused or "." in spelling):
            yield spelling
    yield from (name for name in change.variables if name in plan.job.variables)


def round_tokens(tokens: int) -> int:
    """To three digits, which is more than the estimate deserves."""
    return round(tokens, min(3 - len(str(tokens)), 0))


def mildest_cure(plan: ServerPlan, candidates: Iterable[Change]) -> list[Change]:
    """The first that is enough by itself, if any is."""
    return list(islice(filter(plan.is_cured_by, candidates), 1))


def _single_changes(plan: ServerPlan) -> Iterator[list[Change]]:
    """The mildest change of each kind that is enough."""
    if plan.refusals:
        repairs = defaultdict(list)
        for repair in changes.repairs(plan):
            repairs[frozenset(repair.settings)].append(repair)
        kinds = list(repairs.values())
    else:
        kinds = [list(kind(plan)) for kind in _ALONE]
    if plan.refusals or plan.budget.shortfall_bytes:
        kinds.append(_other_layouts(plan, plan.job.deployment.num_gpus))
    return (mildest_cure(plan, kind) for kind in kinds)


def _other_layouts(plan: ServerPlan, num_gpus: int) -> list[Change]:
    is_same = num_gpus == plan.job.deployment.num_gpus
    effect = "the same GPUs, divided otherwise" if is_same else f"{num_gpus} GPUs"
    layouts = layouts_of(plan.job, num_gpus)
    # Whoever asked for expert parallelism keeps it, since other flags may count on it.
    needs_ep = num_gpus > 1 and _has_ep(plan)
    return [
        replace(change, effect=effect)
        for job, change in layouts
        if job != plan.job and (job.layout().ep_size > 1 or not needs_ep)
    ]


def _has_ep(plan: ServerPlan) -> bool:
    try:
        return plan.job.layout(plan.device).ep_size > 1
    except LayoutError:  # which the engines raise only of EP
        return True


def _repaired(plan: ServerPlan, first: Sequence[Change]) -> list[Change] | None:
    """Those changes, and then the repairs that each lift a refusal. None if one remains."""
    steps, current = list(first), plan.changed(*first)
    if current is None:
        return None
    for repair in changes.repairs(current) if current.refusals else ():
        changed = plan.changed(*steps, repair)
        if changed and len(changed.refusals) < len(current.refusals):
            steps, current = [*steps, repair], changed
    return None if current.refusals else steps


def _completed(plan: ServerPlan, first: Sequence[Change]) -> list[Change] | None:
    """Those changes with the fewest and mildest others that give `fits`, if any do."""
    base = _repaired(plan, first)
    start = None if base is None else plan.changed(*base)
    if base is None or start is None:
        return None
    kinds = [ladder for kind in _TOGETHER if (ladder := list(kind(start)))]
    chosen = {index: ladder[-1] for index, ladder in enumerate(kinds)}

    def fits(choice: dict[int, Change]) -> bool:
        return plan.is_cured_by(*base, *choice.values())

    if not fits(chosen):
        return None
    for index in reversed(range(len(kinds))):
        without = {other: change for other, change in chosen.items() if other != index}
        if fits(without):
            chosen = without
    # The context's length is what a deployer would least like to lose, so the later kinds relax first.
    for index in reversed(list(chosen)):
        chosen[index] = next(change for change in kinds[index] if fits({**chosen, index: change}))
    return [*base, *chosen.values()]


def _several_changes(plan: ServerPlan, first_steps: Iterable[list[Change]]) -> list[Change] | None:
    completed = (_completed(plan, first) for first in first_steps)
    return next(filter(None, completed), None)


def _first_steps(plan: ServerPlan) -> Iterator[list[Change]]:
    """From which several changes may lead to `fits`: the same layout, then others of the same GPUs, then of more."""
    others = [*changes.default_kernel(plan), *_other_layouts(plan, plan.job.deployment.num_gpus)]
    yield []
    yield from ([change] for change in others[: _MOST_COMBINED_LAYOUTS - 1])
    for layouts in _larger_layouts(plan):
        # A larger share of the GPU may make room for the weights of the most usual layouts. Others must have it.
        roomy = (layout for layout in layouts[2:] if _holds_weights(plan, layout))
        for layout in islice(chain(layouts[:2], roomy), _MOST_COMBINED_LAYOUTS):
            yield [layout]


def _larger_layouts(plan: ServerPlan) -> Iterator[list[Change]]:
    """The layouts of each larger count of GPUs that could hold the experts."""
    own_gpus = plan.job.deployment.num_gpus
    for num_gpus in SERVER_SIZES if not plan.budget.is_given else ():
        # Twice their memory, since padding may shrink with another layout.
        has_room = plan.memory.stage.expert_bytes * own_gpus < 2 * num_gpus * plan.device.memory_bytes
        if num_gpus > own_gpus and has_room:
            yield _other_layouts(plan, num_gpus)


def _more_gpus(plan: ServerPlan) -> list[Change]:
    """With no other change, and no deep pipeline."""
    layouts = chain.from_iterable(_larger_layouts(plan))
    shallow = (each for each in layouts if plan.job.deployment.changed(each).pipeline_parallel_size <= MOST_STAGES)
    return mildest_cure(plan, shallow)


def _holds_weights(plan: ServerPlan, layout: Change) -> bool:
    changed = plan.changed(layout)
    return changed is not None and not changed.budget.shortfall_bytes


def _plugin(plan: ServerPlan) -> list[Change] | None:
    """Only for the kernel that the engine runs anyway."""
    job, engine = plan.job, plan.job.engine
    runs_cutlass = plan.kernel is not None and plan.kernel.backend == PLUGIN_BACKEND
    if not (engine.has_cutlass_plugin and runs_cutlass) or plan.tuning.engine_refusal(PLUGIN_BACKEND):
        return None
    if engine.tuning_refusal(job.deployment.release):
        return None
    served = plan.replanned(job.deployed(uses_plugin=True))
    # Pieces shrink the workspace but not the input and output, whose segments may need an allocator option too.
    options = chain(changes.expandable_segments(served), changes.split_limits(served))
    for first in ([], *([option] for option in options)):
        changed = served.changed(*first)
        if changed and changed.call and changed.is_sure:
            tune = "moe-autotune tune -o DIR"
            if changed.call.piece_budget_bytes:
                tune += f" --memory-budget {changed.call.piece_budget_bytes // MIB}MiB"
            workspace = format_bytes(changed.call.profile_run_workspace_bytes)
            effect = f"after `{tune}`, our {engine.title} plugin runs the same batches in pieces, in {workspace}"
            variables = with_plugins(engine, job.variables, {CACHE_VARIABLE: "DIR"})
            return [*first, Change(settings={"uses_plugin": True}, variables=variables, effect=effect)]
    return None
