"""Whether our plugin would load, and act on its variables. `plan`, the advice and `verify` all ask here."""

from collections.abc import Mapping

from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.core.variables import CACHE_VARIABLE, ENTRIES_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines.engine import Engine
from moe_autotune.planning.job import Job
from moe_autotune.server import pieces
from moe_autotune.server.release import Release

_PLUGIN = "moe_autotune"  # as pyproject.toml names its entry points
_OUR_VARIABLES = (WORKSPACE_VARIABLE, CACHE_VARIABLE, KERNELS_VARIABLE, ENTRIES_VARIABLE)
# The plugins see these habits in the layer itself. A plan has only the model's class, and the flags, to go by.
_SUMS_EXPERTS_ITSELF = ("MuseSpark", "Ergo")
_OFFLOAD_FLAGS = ("kt-weight-path", "enable-paged-experts")


def left_out(engine: Engine, release: Release, variables: Mapping[str, str], variable: str) -> str | None:
    """Why a server with those variables would not act on this one, to follow "because"."""
    if variable not in _OUR_VARIABLES:
        return None
    if not engine.releases.is_tunable(release):
        return f"our plugin does not work on {engine.title} {release.version}"
    return None if _is_listed(engine, variables) else f"{engine.plugins_variable} does not list {_PLUGIN}"


def way_to_load(engine: Engine, release: Release) -> str:
    """The sentence that follows what `left_out` says."""
    return "Add that, after a comma." if engine.releases.is_tunable(release) else f"Upgrade {engine.title}."


def _is_listed(engine: Engine, variables: Mapping[str, str]) -> bool:
    listed = variables.get(engine.plugins_variable)
    return listed is None or engine.lists_plugin(listed, _PLUGIN)


def with_plugins(engine: Engine, variables: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to a server that has `variables`: `added`, and a longer list of plugins if they need it."""
    together = {**variables, **added}
    if _is_listed(engine, together) or added.keys().isdisjoint(_OUR_VARIABLES):
        return dict(added)
    listed = together[engine.plugins_variable]
    return {**added, engine.plugins_variable: f"{listed},{_PLUGIN}" if listed else _PLUGIN}


def obstacle_to_pieces(job: Job, kernel: CallMemory, is_batched: bool) -> str | None:
    """Why the plugin would leave that kernel's workspace as it is, to follow "because"."""
    if reason := left_out(job.engine, job.deployment.release, job.variables, WORKSPACE_VARIABLE):
        return reason
    if job.model.architecture.startswith(_SUMS_EXPERTS_ITSELF):
        return pieces.SUMS_EXPERTS_ITSELF
    if job.leaves_out(_OFFLOAD_FLAGS):
        return pieces.OFFLOADS_EXPERTS
    if job.engine.reserves_workspace(job.model, kernel):
        return pieces.RESERVES_WORKSPACE
    exchange, has_lora = job.deployment.exchange, job.deployment.has_lora
    context = pieces.KernelContext(kernel=kernel.name, exchange=exchange, is_batched=is_batched, has_lora=has_lora)
    return pieces.obstacle(context)
