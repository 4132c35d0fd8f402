"""From a job to the engine's layer that it would run."""

import hashlib
import itertools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from moe_autotune.backends import space_class
from moe_autotune.core.buckets import MAX_TOKENS, bucket_index, bucket_ladder
from moe_autotune.core.device import Device, Family
from moe_autotune.core.problem import Problem
from moe_autotune.engines.layer import KERNELS, layer_backend
from moe_autotune.engines.layer.setup import ServerSetup
from moe_autotune.engines.layer.space import LayerSpace
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.kernels import _all2all
from moe_autotune.planning.job import Job
from moe_autotune.readers.job import read_job
from moe_autotune.readers.launch.privacy import is_kept_variable
from moe_autotune.server.kernel import AUTO, Kernel

# A serve command may name its container's folders, and an allocator that is set up for a whole model.
_PLACE_ENDINGS = ("_DIR", "_ROOT", "_PATH", "_BASE", "_HOME")
_MOST_FILES = 5000  # of a folder that a variable names
_MOST_SGLANG_REQUESTS = 4096  # by default, on each attention rank
_SGLANG_PREFILL_TUNERS = ("Glm5Next", "KimiK3")  # the model classes that tune their experts for prefill too


def layer_space(job: Job, kernel: str, problem: Problem, device: Device) -> LayerSpace:
    """The job's layer under that value of the kernel flag, or without the flag if the job's own kernel is that."""
    kind = space_class(layer_backend(job.engine.name, kernel))
    assert issubclass(kind, LayerSpace)
    own = job.kernel(device)
    if not (isinstance(own, Kernel) and own.name == kernel):
        job = job.deployed(moe_backend=kernel)
    return kind(problem, device, server_setup(job, device))


def accepted_layers(engine: str, problem: Problem, device: Device) -> list[LayerSpace]:
    """For a layer that no job describes: the engine's default kernel, then each other one that it accepts."""
    job = _job_for(engine, problem)
    choice = job.kernels(device)
    names = [kernel.name for kernel in (choice.chosen, *choice.alternatives) if kernel]
    return [layer_space(job, name, problem, device) for name in names if name in KERNELS[engine]]


def _job_for(engine: str, problem: Problem) -> Job:
    settings = {name: getattr(problem, name) for name in ("num_experts", "top_k", "hidden_size")}
    settings |= {"engine": engine, "precision": problem.precision.value, "tp": problem.tp_size * problem.ep_size}
    settings["intermediate_size"] = problem.intermediate_size * problem.tp_size
    settings |= {"ep": problem.ep_size > 1} if engine == "vllm" else {"ep_size": problem.ep_size}
    job = read_job(settings, Path())
    form = {name: getattr(problem, name) for name in ("activation", "has_bias", "per_channel")}
    return replace(job, model=replace(job.model, **form))


def server_setup(job: Job, device: Device) -> ServerSetup:
    model, deployment = job.model, job.deployment
    kernel = job.kernel(device)
    batch_limit = job.tokens(device).batch_limit
    variables = _steering_variables(job)
    setup = ServerSetup(
        engine_picks=deployment.moe_backend == AUTO,
        expected_class=kernel.experts_class if isinstance(kernel, Kernel) else "",
        method=model.checkpoint.method,
        weights_only=model.checkpoint.weights_only,
        has_zero_points=model.checkpoint.has_zero_points,
        has_dynamic_inputs=model.checkpoint.dynamic_inputs,
        family=model.family,
        router=model.router.name.lower(),
        batch_limit=batch_limit,
        has_graphs=deployment.has_graphs,
        startup_tuned_tokens=_startup_tuned_tokens(job, device),
        variables=tuple(sorted(variables.items())),
        files_digest=_files_digest(variables, job.engine.tables.folder_variable),
    )
    if not isinstance(deployment, VllmDeployment):
        return setup
    return replace(
        setup,
        dp_size=deployment.data_parallel_size,
        pcp_size=deployment.prefill_context_parallel_size,
        sp_size=deployment.tensor_parallel_size if deployment.is_sequence_parallel else 1,
        all2all=_all2all(deployment, model, device) or setup.all2all,
        has_eplb=deployment.enable_eplb,
        has_lora=deployment.enable_lora,
        input_quantization=deployment.moe_input_quantization,
    )


def _startup_tuned_tokens(job: Job, device: Device) -> int:
    """The largest bucket that the server's own run of FlashInfer's tuner reaches."""
    deployment = job.deployment
    if not deployment.enable_flashinfer_autotune:
        return 0
    if isinstance(deployment, VllmDeployment):
        return _bucket_of(job.tokens(device).batch_limit)
    if _sglang_tunes_prefill(job, device):
        return MAX_TOKENS
    attention_ranks = deployment.tensor_parallel_size // deployment.dense_tp_size
    requests = deployment.max_num_seqs or _MOST_SGLANG_REQUESTS * attention_ranks
    return 1 << (requests - 1).bit_length()  # it gives FlashInfer the next power of two as its cap


def _sglang_tunes_prefill(job: Job, device: Device) -> bool:
    """It tunes on one batch of decodes. TRT-LLM's kernels then cover only that size, and CUTLASS covers all."""
    kernel = job.kernel(device)
    is_cutlass = device.family is not Family.BLACKWELL or (isinstance(kernel, Kernel) and "cutlass" in kernel.name)
    is_asked = "SGLANG_FLASHINFER_AUTOTUNE_EXTEND" in _steering_variables(job)
    has_wide_decodes = bool(job.deployment.speculative_method)  # by how much is not known here
    return is_cutlass or is_asked or has_wide_decodes or job.model.architecture.startswith(_SGLANG_PREFILL_TUNERS)


def _bucket_of(tokens: int) -> int:
    """FlashInfer keeps a size's tactic under the next bucket up, all of which it then serves."""
    buckets = bucket_ladder(MAX_TOKENS)
    return buckets[bucket_index(buckets, tokens)]


def _steering_variables(job: Job) -> dict[str, str]:
    """The serve command's, over those of this shell, from which it would be run."""
    inherited = {name: value for name, value in os.environ.items() if is_kept_variable(name, value)}
    return {
        name: value
        for name, value in {**inherited, **job.variables}.items()
        if name == job.engine.tables.folder_variable or not (name.endswith(_PLACE_ENDINGS) or "ALLOC_CONF" in name)
    }


def _files_digest(variables: Mapping[str, str], table_variable: str) -> str:
    """So that a timing is not reused once the tables behind it have changed."""
    named = {value for name, value in variables.items() if name == table_variable or name.startswith("MOE_AUTOTUNE_")}
    digest = hashlib.sha256()
    for place in sorted(filter(os.path.exists, named)):
        paths = Path(place).rglob("*.json") if os.path.isdir(place) else [Path(place)]  # noqa: PTH112 - it never raises
        for path in sorted(itertools.islice(paths, _MOST_FILES)):
            if path.is_file() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12] if named else ""
