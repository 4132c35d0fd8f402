"""An engine's own MoE layer, called again and again in the room that `plan` asked for."""

import contextlib
import dataclasses
import importlib
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from moe_autotune.backends import make_runner
from moe_autotune.cache.store import store_results
from moe_autotune.core.environment import current_environment
from moe_autotune.core.units import MIB
from moe_autotune.engines.vllm.plugin.cutlass import TunedCall
from moe_autotune.engines.vllm.triton.runner import VllmTritonRunner
from moe_autotune.engines.vllm.triton.space import VllmTritonSpace
from moe_autotune.kernels.weights import Batch, ExpertWeights, Projection, gemm_sizes, hidden_dtype, projection_layout
from tests.engines.cutlass_call_sites import _vllm_quant_config
from tests.flashinfer_stand_in import core
from tests.rehearsal.allocator_limit import only_free, runs_out, start_afresh
from tests.support import made_up_cache

CUDA = torch.device("cuda:0")
_KEPT_BYTES = (4096, MIB, 2 * MIB, 3 * MIB, 16 * MIB)
_CALLS = 24


def serving_runs_out(engine, options, random, share=1.0):
    """The small tensors that are kept stand for the rest of the model, so their own bytes are given on top."""
    kept_sizes = [random.choice(_KEPT_BYTES) if random.random() < 0.4 else 0 for _ in range(_CALLS)]
    planned_bytes = engine.tuner_bytes + engine.profile_run_enough_bytes
    start_afresh(options)
    with contextlib.ExitStack() as stack:
        layer = _LAYERS[engine.space.name](engine, stack)
        torch.cuda.empty_cache()
        stack.enter_context(only_free(int(share * planned_bytes) + sum(kept_sizes)))
        return runs_out(lambda: _serve(engine, layer, kept_sizes, random))


@torch.inference_mode()
def _serve(engine, layer, kept_sizes, random):
    """The profile run, the buffer that the engine's tuner keeps, and then batches of any size up to the limit."""
    problem, kept = engine.space.problem, []
    most = engine.tokens.profile_run // engine.job.deployment.senders
    for step, size_bytes in enumerate(kept_sizes):
        tokens = most if step < 4 or random.random() < 0.5 else random.randint(1, most)
        hidden = torch.empty(tokens, _hidden_size(engine), dtype=hidden_dtype(problem), device=CUDA)
        ids = torch.empty(tokens, problem.top_k, dtype=torch.int32, device=CUDA)
        out = layer(Batch(hidden, ids, torch.empty_like(ids, dtype=torch.float32)))
        del hidden, ids
        if random.random() < 0.5:
            out = None
        kept.append(torch.empty(size_bytes, dtype=torch.uint8, device=CUDA))
        del out
        if step == 1:
            kept.append(torch.empty(engine.tuner_bytes, dtype=torch.uint8, device=CUDA))


def _hidden_size(engine):
    return getattr(engine.space, "kernel_problem", engine.space.problem).hidden_size


def _packed_weights(runner):
    projections = []
    for sizes in gemm_sizes(runner.problem).values():
        layout = projection_layout(runner.problem, *sizes)
        tensors = {name: torch.empty(shape, dtype=dtype, device=CUDA) for name, (shape, dtype) in layout.items()}
        projections.append(Projection(**tensors))
    return runner.pack(ExpertWeights(*projections), consume=True)


def _vllm(name):
    return importlib.import_module(f"vllm.model_executor.layers.fused_moe.{name}")


def _vllm_runner(engine):
    """Ours, for the configuration objects that it makes for vLLM."""
    runner = VllmTritonRunner(VllmTritonSpace(engine.space.problem, engine.space.device), CUDA)
    runner._load()
    return runner


def _vllm_triton(engine, stack):
    runner = _vllm_runner(engine)
    packed = _packed_weights(runner)
    experts = runner._experts_class(runner._layer_config, runner._quant_config(packed))
    return _modular_kernel(engine, stack, runner, experts, packed["gate_up_weight"], packed["down_weight"])


def _vllm_cutlass(engine, stack):
    seam, problem, runner = _vllm("experts.flashinfer_cutlass_moe"), engine.space.problem, _vllm_runner(engine)
    packed = _packed_weights(make_runner(engine.space, CUDA))
    config = runner._layer_config
    parallel = dataclasses.replace(config.moe_parallel_config, ep_size=problem.ep_size, tp_size=problem.tp_size)
    config.moe_parallel_config = parallel
    is_mixed = problem.precision == "mxfp4" and engine.space.device.arch == 90
    experts = seam.FlashInferExperts(config, _vllm_quant_config(problem, packed, is_mixed))
    call = _plugin(engine, stack) if engine.in_pieces else core.cutlass_fused_moe
    stack.enter_context(mock.patch.object(seam, "flashinfer_cutlass_fused_moe", call))
    # Only the compiled kernel is replaced. FlashInfer's wrapper still allocates the swizzled scales.
    kernels = SimpleNamespace(build_and_load=lambda: SimpleNamespace(block_scale_interleave_sm100=lambda *_: None))
    quantization = importlib.import_module("flashinfer.quantization.fp4_quantization")
    stack.enter_context(mock.patch.object(quantization, "gen_fp4_quantization_sm100_module", lambda: kernels))
    weights = [packed[f"{gemm}_expert_weights"] for gemm in ("fc1", "fc2")]
    weights = [each.view(torch.uint8) if each.dtype == torch.int64 else each for each in weights]
    return _modular_kernel(engine, stack, runner, experts, *weights)


def _plugin(engine, stack):
    problem, folder = engine.space.problem, stack.enter_context(tempfile.TemporaryDirectory())
    cache = made_up_cache(problem, engine.space.device, engine.space.name, cap=1, piece_tokens=engine.piece_tokens)
    store_results(Path(folder), problem, current_environment(CUDA), cache.backends)

    def only_in_pieces(**arguments):
        is_trial = len(arguments["input"]) <= 160  # of pieces, which runs in FlashInfer's own workspace
        assert is_trial or arguments.get("workspace_buffer") is not None, "the plugin stepped aside"
        return core.cutlass_fused_moe(**arguments)

    return TunedCall(only_in_pieces, folder)


def _modular_kernel(engine, stack, runner, experts, w1, w2):
    """vLLM's whole call: it quantizes, exchanges tokens, and allocates the output and its workspaces."""
    from vllm.v1.worker import workspace

    workspace.init_workspace_manager(CUDA)
    stack.callback(workspace.reset_workspace_manager)
    if (senders := engine.job.deployment.senders) > 1:
        exchange = _vllm("prepare_finalize.naive_dp_ep")
        stack.enter_context(mock.patch.object(exchange, "get_ep_group", lambda: _ep_group(senders)))
        prepare = exchange.MoEPrepareAndFinalizeNaiveDPEPModular(num_dispatchers=senders)
    else:
        prepare = _vllm("prepare_finalize.no_dp_ep").MoEPrepareAndFinalizeNoDPEPModular()
    kernel = _vllm("modular_kernel").FusedMoEKernelModularImpl(prepare, experts)
    routing = (runner._layer_config.activation, engine.space.problem.num_experts, runner._expert_map(0))
    return lambda batch: kernel.apply(batch.hidden, w1, w2, batch.topk_ids, batch.topk_weights, *routing)


def _ep_group(ranks):
    """Collectives that allocate their results, and send nothing."""

    def gathered(tensor):
        return tensor.new_empty((ranks * len(tensor), *tensor.shape[1:]))

    def dispatch(*tensors, extra_tensors=None, **_):
        results = [gathered(each) for each in tensors]
        return (*results, [gathered(each) for each in extra_tensors]) if extra_tensors else results

    return SimpleNamespace(
        dispatch=dispatch,
        allocate_combine_input=lambda *_, **__: None,
        combine_into_output=lambda *_, **__: None,
    )


def _sglang_triton(engine, stack):
    runner = make_runner(engine.space, CUDA)
    runner.prepare()
    packed = _packed_weights(runner)

    def layer(batch):
        out = torch.empty_like(batch.hidden)
        runner.run(engine.space.default(len(out)), packed, batch, out, None, 0)
        return out

    return layer


_LAYERS = {"vllm_triton": _vllm_triton, "flashinfer_cutlass": _vllm_cutlass, "sglang_triton": _sglang_triton}
