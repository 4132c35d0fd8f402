"""Contenders: each way to serve the layer that this run has results for, with the settings that its exporter gives."""

from dataclasses import dataclass
from pathlib import Path

from moe_autotune.advice.command import with_changed_command, with_plugin_list
from moe_autotune.advice.lineup import keeping_layer
from moe_autotune.advice.record import Row, Status
from moe_autotune.backends import find_backend
from moe_autotune.cache import BackendResult
from moe_autotune.cache.wins import OUR_BACKEND
from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.engines.layer.space import LAYER_BACKENDS
from moe_autotune.export.exporter import exporters_for
from moe_autotune.export.provenance import Export
from moe_autotune.export.writer import export_caches
from moe_autotune.planning.job import Job
from moe_autotune.server.change import Change
from moe_autotune.server.kernel import Kernel
from moe_autotune.tuning.tuner import Outcome


@dataclass(frozen=True, kw_only=True)
class Contender:
    label: str
    backend: str
    kernel: Kernel
    change: Change
    job: Job  # with that change
    export: Export | None  # None where its folder holds only defaults, and is left out
    first_pass: BackendResult | None  # where its backend is the engine's own layer, and so can be set beside others


def export_results(job: Job, outcome: Outcome, folder: Path) -> tuple[dict[str, Export], list[Row]]:
    """The exports by backend, and a row for each refusal. Each is made on its own, so that it costs no other."""
    exporters = exporters_for(job.engine.name)
    exports: dict[str, Export] = {}
    refused = []
    for backend in dict.fromkeys(space.name for space in outcome.results if space.name in exporters):
        try:
            exported = export_caches(list(outcome.caches), job.engine.name, folder, backend=backend)
        except InputError as error:
            label = _label(backend, backend, is_tuned=True)
            refused.append(Row(label=label, kernel="", backend=backend, status=Status.NOT_TIMED, reason=error.cause))
        else:
            exports |= {export.backend: export for export in exported.exports if export.backend == backend}
    return exports, refused


def make_contender(job: Job, export: Export, outcome: Outcome, device: Device) -> Contender | Row:
    """Or else its row, if the engine would not run it."""
    is_as_exported = not export.environment or _holds_more_than_defaults(export.backend, outcome)
    change = with_plugin_list(job, export.change) if is_as_exported else _without_variables(export.change)
    change |= keeping_layer(job, job.changed(change), device)
    changed = with_changed_command(job, change)
    kernel = changed.kernel(device)
    name = kernel.name if isinstance(kernel, Kernel) else changed.deployment.moe_backend
    is_tuned = is_as_exported and bool(export.files)
    label = _label(export.backend, changed.deployment.moe_backend if change.flags else name, is_tuned=is_tuned)
    if not isinstance(kernel, Kernel):
        return Row(label=label, kernel=name, backend=export.backend, status=Status.REFUSED, reason=kernel.reason)
    is_ignored = changed.deployment.moe_backend not in (job.deployment.moe_backend, name)
    if is_ignored or name not in job.engine.layer.kernels:
        reason = f"With its settings, {job.engine.title} would run {name}."
        return Row(label=label, kernel=name, backend=export.backend, status=Status.REFUSED, reason=reason)
    results = (result for space, result in outcome.results.items() if space.name == export.backend)
    return Contender(
        label=label,
        backend=export.backend,
        kernel=kernel,
        change=change,
        job=changed,
        export=export if is_as_exported else None,
        first_pass=next(results) if export.backend in LAYER_BACKENDS else None,
    )


def _without_variables(change: Change) -> Change:
    settings = {name: value for name, value in change.settings.items() if name != "uses_plugin"}  # no flag gives it
    return Change(settings=settings, flags=change.flags)


def _holds_more_than_defaults(backend: str, outcome: Outcome) -> bool:
    """Our own kernels' defaults are new to the engine, and so is whatever took the place of a denied default."""
    results = [outcome.stored(space) for space in outcome.results if space.name == backend]
    if backend == OUR_BACKEND or any("deny" in result.settings for result in results):
        return True
    return any(winner.params != winner.default_params for result in results for winner in result.winners)


def _label(backend: str, kernel: str, *, is_tuned: bool) -> str:
    if backend not in LAYER_BACKENDS and not find_backend(backend).engines:
        return f"moe-autotune's {backend}"
    return f"{kernel}, tuned" if is_tuned else kernel
