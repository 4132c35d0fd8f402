"""The changes to a deployment that remedies are made of. Each function lists one kind, from the mildest on."""

from collections.abc import Iterator
from dataclasses import replace

from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.core.units import format_bytes
from moe_autotune.core.variables import WORKSPACE_VARIABLE
from moe_autotune.planning.choice.switching import objection_to_switch
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.server.change import Change, by_flag
from moe_autotune.server.kernel import AUTO
from moe_autotune.server.kv_cache import has_fp8_cache
from moe_autotune.server.pieces import Bound

# The largest that is enough is offered: from the limit up, a segment is reused only for a tensor of nearly its size.
_SPLIT_SIZES_MIB = (512, 128, 32)
_LEAST_SEQS, _LEAST_BATCH_TOKENS, _LEAST_LENGTH = 16, 1024, 4096
_SHARES = (0.9, 0.92, 0.95)


def setting(plan: ServerPlan, key: str, value: object, effect: str) -> Change:
    return by_flag(plan.job.engine.flags.spelling(key), key, value, effect)


def _round_numbers_below(number: int, least: int) -> list[int]:
    """Powers of two and the points halfway between them, from the largest down."""
    powers = [2**power for power in range(number.bit_length(), 0, -1)]
    return [each for power in powers for each in (power, power * 3 // 4) if least <= each < number]


def expandable_segments(plan: ServerPlan) -> Iterator[Change]:
    deployment = plan.job.deployment
    if deployment.expandable_segments or deployment.bars_expandable_segments:
        return
    effect = "PyTorch's allocator then keeps no freed segment pinned"
    if caveat := plan.job.engine.expandable_segments_caveat:
        effect += f" ({caveat})"
    variables = deployment.allocator_options.variables(expandable_segments=True)
    yield Change(settings={"expandable_segments": True}, variables=variables, effect=effect)


def split_limits(plan: ServerPlan) -> Iterator[Change]:
    deployment = plan.job.deployment
    # It can take the place of expandable segments that are refused, if they came from the variable that it replaces.
    is_refused = deployment.bars_expandable_segments and deployment.allocator_options.variable
    if deployment.expandable_segments and not is_refused:
        return
    for size_mib in _SPLIT_SIZES_MIB:
        options = deployment.allocator_options.with_max_split(size_mib)
        effect = f"PyTorch's allocator then pins only segments under {size_mib} MiB"
        settings = {"allocator_options": options, "expandable_segments": False}
        yield Change(settings=settings, variables=options.variables(expandable_segments=False), effect=effect)


def allocator_options(plan: ServerPlan) -> Iterator[Change]:
    """The one kind that goes furthest."""
    return iter(list(expandable_segments(plan)) or list(split_limits(plan)))


def bounded_workspace(plan: ServerPlan) -> Iterator[Change]:
    """Only where the plugin would cut the largest batch, and that saves memory."""
    if plan.call is None or plan.job.deployment.workspace_bound == Bound():
        return
    bounded = replace(plan.call, job=plan.job.deployed(workspace_bound=Bound()))
    if sum(bounded.profile_run_held_bytes) < sum(plan.call.profile_run_held_bytes):
        workspace = format_bytes(bounded.profile_run_workspace_bytes)
        effect = f"with no tuning, our plugin runs the same batches in pieces, in {workspace}"
        yield Change(settings={"workspace_bound": Bound()}, variables={WORKSPACE_VARIABLE: "auto"}, effect=effect)


def lower_caps(plan: ServerPlan) -> Iterator[Change]:
    """Stock engines have no flag for their tuner's cap, but whoever raised it can lower it."""
    if plan.call and plan.call.has_raised_cap:
        for cap in filter(None, (plan.call.safe_tune_max_num_tokens, DEFAULT_TUNE_MAX_NUM_TOKENS)):
            effect = (
                "--tune-max-num-tokens is our flag, so keep it out of the serve command: lower the engine's cap "
                "where it was raised, and its tuner keeps a smaller buffer"
            )
            yield setting(plan, "tune_max_num_tokens", cap, effect)


def no_engine_tuner(plan: ServerPlan) -> Iterator[Change]:
    if plan.call and plan.call.tuner_bytes:
        effect = "the engine keeps no tuner buffer, at the price of untuned FlashInfer kernels"
        yield by_flag(plan.job.engine.no_autotune_flag, "enable_flashinfer_autotune", False, effect)


def default_kernel(plan: ServerPlan) -> Iterator[Change]:
    if plan.job.deployment.moe_backend != AUTO and (default := plan.kernels.default):
        yield setting(plan, "moe_backend", AUTO, f"{plan.job.engine.title} then picks {default.name}, its own default")


def leaner_kernels(plan: ServerPlan) -> Iterator[Change]:
    """The engine's other kernels that need less workspace, and that would not make the server less repeatable."""
    job, kernel, tokens = plan.job, plan.kernel, plan.tokens.profile_run
    if kernel is None:
        return
    for other in plan.kernels.alternatives:
        before_bytes, after_bytes = kernel.workspace_bytes(tokens), other.workspace_bytes(tokens)
        changed = job.deployed(moe_backend=other.name)
        if after_bytes >= before_bytes or objection_to_switch(job, changed, plan.device):
            continue
        effect = (
            f"that kernel's workspace is {format_bytes(after_bytes)}, not {format_bytes(before_bytes)}, but it may be "
            f"slower than {kernel.name}: `moe-autotune tune` times both"
        )
        yield setting(plan, "moe_backend", other.name, effect)


def larger_shares(plan: ServerPlan) -> Iterator[Change]:
    if plan.budget.is_given or plan.job.engine.fills_memory_first:
        return
    for share in _SHARES:
        if share > plan.memory_share:
            yield setting(plan, "gpu_memory_utilization", share, "the server takes more of each GPU")


def other_static_shares(plan: ServerPlan) -> Iterator[Change]:
    """Where the share is for weights and cache alone, it may be too small for them or too large for the rest."""
    if plan.budget.is_given or not plan.job.engine.fills_memory_first:
        return
    current = round(100 * plan.memory_share)
    for percent in (current + step for step in (-2, 2, -4, 4, -6, -10, -15)):
        if 0 < percent <= 93:
            effect = "the KV cache grows" if percent > current else "a smaller KV cache leaves batches more room"
            yield setting(plan, "gpu_memory_utilization", percent / 100, effect)


def usual_static_share(plan: ServerPlan) -> Iterator[Change]:
    job = plan.job
    if job.engine.fills_memory_first and job.deployment.gpu_memory_utilization:
        usual = job.deployed(gpu_memory_utilization=None).deployment.memory_share(job.model, plan.device)
        if usual > 0:
            yield setting(plan, "gpu_memory_utilization", usual, f"{job.engine.title}'s own choice of share")


def fewer_seqs(plan: ServerPlan) -> Iterator[Change]:
    if plan.budget.is_given:
        return
    for each in _round_numbers_below(plan.estimate.limits.seqs, _LEAST_SEQS):
        seqs = each * plan.job.deployment.seqs_ranks
        yield setting(plan, "max_num_seqs", seqs, f"at most {seqs:,} requests run at once")


def smaller_batches(plan: ServerPlan) -> Iterator[Change]:
    return (_batch_limit(plan, limit) for limit in _round_numbers_below(plan.tokens.batch_limit, _LEAST_BATCH_TOKENS))


def safe_batches(plan: ServerPlan) -> Iterator[Change]:
    """The largest limit at which the workspace fits, and then `smaller_batches`."""
    limit = plan.call.safe_max_num_batched_tokens if plan.call and plan.call.verdict != "fits" else 0
    if limit:
        yield _batch_limit(plan, limit)
    yield from smaller_batches(plan)


def _batch_limit(plan: ServerPlan, limit: int) -> Change:
    return replace(plan.job.deployment.limited_to(limit), effect="long prompts take more steps")


def shorter_contexts(plan: ServerPlan) -> Iterator[Change]:
    length = plan.estimate.limits.length
    if length and not plan.budget.is_given:
        for shorter in _round_numbers_below(length, _LEAST_LENGTH):
            yield setting(plan, "max_model_len", shorter, f"requests of over {shorter:,} tokens are turned away")


def fp8_cache(plan: ServerPlan) -> Iterator[Change]:
    if plan.device.has_tma and not has_fp8_cache(plan.job.deployment, plan.job.model):
        yield setting(plan, "kv_cache_dtype", "fp8_e4m3", "each token takes less cache, at some cost in accuracy")


def context_parallel(plan: ServerPlan) -> Iterator[Change]:
    deployment, body = plan.job.deployment, plan.job.model.body
    if deployment.may_share_contexts(body):
        for ranks in (2, 4, 8):
            if deployment.tensor_parallel_size % ranks == 0:
                effect = f"{ranks} GPUs share each request's cache instead of copying it, and talk more"
                yield setting(plan, "decode_context_parallel_size", ranks, effect)


def repairs(plan: ServerPlan) -> Iterator[Change]:
    """What may lift one of the engine's refusals, on the same GPUs."""
    job, model = plan.job, plan.job.model
    yield from default_kernel(plan)
    yield from job.deployment.repairs()
    yield from split_limits(plan)
    yield setting(plan, "kv_cache_dtype", "bfloat16", "the KV cache stays in 16 bits")
    if model.max_model_len:
        yield setting(plan, "max_model_len", model.max_model_len, "the longest context that the config allows")
    if limit := job.deployment.max_num_batched_tokens:
        yield replace(job.deployment.limited_to(limit), effect="the scheduler's limits then agree")
    for kernel in plan.kernels.alternatives if plan.kernels.default is None else ():
        yield setting(plan, "moe_backend", kernel.name, "that kernel takes this shard")
