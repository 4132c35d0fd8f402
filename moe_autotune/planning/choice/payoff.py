"""Whether tuning is likely to pay, from what the engine leaves untuned. No speed is known here."""

from dataclasses import dataclass

from moe_autotune.backends import make_space
from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.core.formats import Precision
from moe_autotune.engines.layer.setup import ServerSetup
from moe_autotune.engines.triton.space import EngineTritonSpace
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.server.deployment import PLUGIN_BACKEND
from moe_autotune.server.kernel import Kernel


@dataclass(frozen=True)
class Payoff:
    is_likely: bool
    reason: str  # a whole sentence


def find_payoff(plan: ServerPlan) -> Payoff | None:
    """None where the facts say nothing: of a kernel that has no tuning, or a server that loads results already."""
    job, kernel = plan.job, plan.kernel
    if kernel is None or kernel.is_batched or not job.deployment.release.is_known:
        return None
    if job.deployment.enable_deterministic_inference:
        return None
    if kernel.backend == job.engine.triton_backend:
        return _from_tables(plan, kernel)
    is_flashinfers = kernel.name.startswith("flashinfer") and kernel.name in job.engine.layer.kernels
    has_no_tactics = kernel.name == PLUGIN_BACKEND and kernel.problem.precision is Precision.FP8_BLOCK
    if is_flashinfers and not has_no_tactics and not job.deployment.plugin_backend:
        return _from_startup_tuning(plan, kernel)
    return None


def _from_tables(plan: ServerPlan, kernel: Kernel) -> Payoff | None:
    engine, release = plan.job.engine, plan.job.deployment.release
    space = make_space(engine.triton_backend, kernel.problem, plan.device)
    assert isinstance(space, EngineTritonSpace)
    if space.unsupported() or plan.job.variables.get(engine.tables.folder_variable):
        return None
    if space.table_name() in engine.releases.facts("tables", release):
        return Payoff(False, f"{engine.title} ships a tuned table for this shape and GPU.")
    return Payoff(True, f"{engine.title} ships no tuned table for this shape and GPU, so Triton runs on defaults.")


def _from_startup_tuning(plan: ServerPlan, kernel: Kernel) -> Payoff:
    job, title, largest = plan.job, plan.job.engine.title, plan.tokens.serving
    if not job.deployment.enable_flashinfer_autotune:
        return Payoff(True, f"{title}'s start-up tuning is off, so {kernel.name} runs on default tactics.")
    setup = ServerSetup(batch_limit=plan.tokens.batch_limit, variables=tuple(job.variables.items()))
    tuned = job.engine.complete_setup(setup, job.deployment, job.model, kernel, plan.device).startup_tuned_tokens
    if kernel.name == PLUGIN_BACKEND and job.engine.cutlass.keeps_default_cap:
        tuned = min(tuned, DEFAULT_TUNE_MAX_NUM_TOKENS)
    if tuned < largest:
        return Payoff(True, f"{title}'s start-up tuning stops at {tuned:,} tokens, and batches reach {largest:,}.")
    return Payoff(False, f"{title} tunes {kernel.name} as it starts, up to its largest batch.")
