"""The tactic table: which backend and tactic serve each batch size, from a cache or from the defaults."""

from dataclasses import dataclass, replace

from moe_autotune.backends import BACKENDS, find_backend, make_space
from moe_autotune.backends.runner import Runner
from moe_autotune.backends.space import Space
from moe_autotune.cache.selection import Results
from moe_autotune.core.buckets import bucket_index, bucket_ladder
from moe_autotune.core.device import Device
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import CacheError, InputError
from moe_autotune.core.problem import Problem
from moe_autotune.core.tactic import Tactic
from moe_autotune.server.pieces import auto_piece_tokens


@dataclass(frozen=True)
class TacticTable:
    """A tactic for every batch up to the last bucket, which is the largest piece."""

    problem: Problem
    device: Device
    buckets: tuple[int, ...]
    tactics: tuple[Tactic, ...]

    @property
    def space(self) -> Space:
        return make_space(self.tactics[0].backend, self.problem, self.device)


def tuned_table(results: Results, device: Device) -> TacticTable:
    """For results that `cache.selection` chose. Raises `CacheError` if their backend is tuned only for export."""
    cache, backend = results.cache, results.backend
    space = cache.space(backend)
    if not space.serves:
        raise CacheError(
            f"TunedMoE cannot run {backend} from a cache that holds {', '.join(cache.backends)}. "
            f"Tune with --backend set to one of {', '.join(_served_backends())}."
        )
    result, tuned = results.result, cache.tactics(backend)
    piece = result.piece_tokens
    buckets = (*(tokens for tokens in result.buckets if tokens < piece), piece)
    tactics = [tuned[bucket_index(result.buckets, tokens)] for tokens in buckets]
    if result.limited_by == "time" and piece > result.buckets[-1]:  # nobody chose to end there, perhaps at one token
        unreached = [tokens for tokens in bucket_ladder(piece) if tokens > result.buckets[-1]]
        buckets = (*result.buckets, *unreached)
        tactics = [*tuned, *map(space.default, unreached)]
    if space.rejects(tactics[-1], piece):  # a tiny-batch tactic, under a tiny cap
        tactics[-1] = space.default(piece)
    return TacticTable(cache.problem, device, buckets, tuple(tactics))


def runnable_table(table: TacticTable, runner: Runner) -> tuple[TacticTable, str | None]:
    """The table with the default wherever this machine lacks a tool for the winner, and then a warning."""
    for objection in filter(None, map(runner.cannot_run, table.tactics)):
        raise CacheError(f"The cache has a tactic that cannot run here: {objection}.")
    tactics, warning = [], None
    for tokens, tactic in zip(table.buckets, table.tactics, strict=True):
        reason = runner.missing_tool(tactic)
        tactics.append(runner.space.default(tokens) if reason else tactic)
        if reason and not warning:
            warning = f"Default tactics replace those that cannot run here: {reason.rstrip('.')}."
    return replace(table, tactics=tuple(tactics)), warning


def default_table(problem: Problem, environment: Environment, backend: str | None) -> TacticTable:
    """The default tactics of that backend, or else of the first that can run here."""
    reasons = []
    for name in [backend] if backend else _served_backends():
        space = make_space(name, problem, environment.device)
        reason = space.unsupported() or space.unavailable(environment.versions)
        if space.serves and not reason:
            buckets = bucket_ladder(auto_piece_tokens(problem.num_experts, problem.top_k))
            return TacticTable(problem, environment.device, buckets, tuple(map(space.default, buckets)))
        reasons.append(f"\n  {name}: {reason or 'is tuned only for export'}")
    raise InputError(f"No backend can run {problem} on {environment.device.name}:{''.join(reasons)}")


def _served_backends() -> list[str]:
    return [name for name in BACKENDS if find_backend(name).serves]
