"""Part 3: the time of every candidate, in tables that `search_replay.py` reads."""

import csv
import io
from functools import partial

from benchmarks.first_gpu.context import Context
from benchmarks.first_gpu.speed import cluster_of
from benchmarks.kernel_cases import MODELS
from benchmarks.kernel_timed import tuned
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.errors import MoeAutotuneError
from moe_autotune.core.files import write_atomically
from moe_autotune.kernels.triton.schedule import Schedule
from moe_autotune.selftest.checks import screened_trials
from moe_autotune.selftest.stages import Stage
from moe_autotune.selftest.step import Finding, Step
from moe_autotune.tuning.journal import Journal
from moe_autotune.tuning.settings import Settings

_LIMIT_S = 300


def stages(context: Context) -> list[Stage]:
    steps = []
    for model in context.models:
        space = TritonSpace(MODELS[model], context.environment.device)
        steps.append(
            Step(f"candidates: {model}", partial(time_all, context, model, space), space.unsupported(), _LIMIT_S)
        )
    return [Stage(steps, parallel=False)]


def time_all(context: Context, model: str, space: TritonSpace) -> Finding:
    """An exhaustive search, which checks each candidate before it times it. Its journal holds the times."""
    folder = context.folder / "exhaustive"
    cache = tuned(space, context.sizes, cluster_of(context), folder, Settings(effort=context.effort or "exhaustive"))
    rows: dict[int, list[dict[str, float]]] = {tokens: [] for tokens in context.sizes}
    for tactic, tokens, trial in screened_trials(Journal(folder, space.problem, context.environment), space.name):
        if tokens in rows and not trial.failure:
            rows[tokens].append({**_fields(space.schedule(tactic)), "latency_ms": trial.latency_us / 1000})
    for tokens, table in rows.items():
        write_atomically(context.folder / "candidates" / f"{model}-{tokens}.csv", _csv(table))
    faults = [each for each in cache.backends[space.name].rejections if each.discredits]
    if faults:
        raise MoeAutotuneError(f"{len(faults)} candidates failed, the first at {faults[0].tokens} tokens: {faults[0]}")
    return Finding(f"{sum(map(len, rows.values()))} candidates are right, and were timed")


def _fields(schedule: Schedule) -> dict[str, int]:
    """Every choice as a number, the options that are off included."""
    choices = schedule._asdict()
    del choices["device_has_pdl"]
    for gemm in ("up", "down"):
        choices |= {f"{gemm}_{name}": value for name, value in choices.pop(gemm)._asdict().items()}
    return {name: int(value) for name, value in choices.items()}


def _csv(rows: list[dict[str, float]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
