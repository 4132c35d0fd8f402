"""The few places where vLLM's worker reads a result back from the GPU."""

import functools

import numpy as np

from stand_in.imports import after_import
from stand_in.server import tilelang_kernels

SAMPLED_TOKEN = 7


def attach(_vllm):
    tilelang_kernels.attach()
    after_import("vllm.v1.worker.gpu_worker", _compute_while_loading)
    after_import("vllm.v1.worker.gpu.model_runner", _sample_one_token)
    after_import("vllm.utils.deep_gemm", _idle_deep_gemm)
    after_import("vllm.v1.sample.ops.topk_topp_triton", _assume_occupancy)


def _compute_while_loading(gpu_worker):
    """Loading reads small tensors back, such as scales and the map of experts."""
    from stand_in.torch_operators import with_values

    load = gpu_worker.Worker.load_model

    @functools.wraps(load)
    def load_with_values(*args, **options):
        with with_values():
            return load(*args, **options)

    gpu_worker.Worker.load_model = load_with_values


def _sample_one_token(model_runner):
    """Each request whose prompt is done gets the same token, since no sampler ran."""
    sample = model_runner.GPUModelRunner.sample_tokens

    @functools.wraps(sample)
    def sample_fixed_token(runner, *args, **options):
        batch = getattr(runner.execute_model_state, "input_batch", None)
        output = sample(runner, *args, **options)
        if isinstance(output, model_runner.AsyncOutput):
            batch = getattr(runner.pcp_manager, "global_batch", batch) if hasattr(runner, "pcp_manager") else batch
            is_due = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
            output.sampled_token_ids = np.full_like(output.sampled_token_ids, SAMPLED_TOKEN)
            output.num_sampled_tokens_np = is_due.astype(np.int32)
        return output

    model_runner.GPUModelRunner.sample_tokens = sample_fixed_token


def _assume_occupancy(sampling):
    """It would ask a compiled kernel for its registers."""
    sampling.programs_per_sm_cuda = lambda *_: 1


def _idle_deep_gemm(wrappers):
    from stand_in.server import deep_gemm

    load = wrappers._import_deep_gemm

    def load_idle():
        if module := load():
            deep_gemm.attach(module)
        return module

    wrappers._import_deep_gemm = load_idle
