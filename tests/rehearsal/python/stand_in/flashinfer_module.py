"""FlashInfer's Python runs as it is, over the tests' stand-in for its compiled CUTLASS module."""

import functools
import sys
from pathlib import Path
from types import SimpleNamespace

from torch.utils._pytree import tree_leaves, tree_map

from stand_in import driver, flashinfer_trtllm
from stand_in.known_tokens import write_output
from stand_in.work import alias, enqueue, is_large, luck, on_gpu

_REPOSITORY = Path(__file__).resolve().parents[4]
_LEAST_US = 20
_US_PER_TOKEN = 0.125


def attach(core):
    def describe_build(*_):
        return SimpleNamespace(build_and_load=_load)

    core.gen_cutlass_fused_moe_sm90_module = describe_build
    core.gen_cutlass_fused_moe_sm100_module = describe_build
    core.gen_trtllm_gen_fused_moe_sm100_module = flashinfer_trtllm.describe_build


def import_binding():
    sys.path.append(str(_REPOSITORY))
    from tests.flashinfer_stand_in import binding

    return binding


def duration_us(call):
    return (_LEAST_US + call.tokens * _US_PER_TOKEN) * (1 + luck(call.profile_ids))


@functools.cache
def _load():
    from moe_autotune.core.environment import describe_device

    binding = import_binding()
    check = binding._Runner.run_moe

    def check_and_compute(runner, *arguments):
        check(runner, *arguments)
        _enqueue_call(runner.module.calls.pop(), binding.run_layer)

    binding._Runner.run_moe = check_and_compute
    interleave = binding.Module.interleave_moe_weights_for_sm90_mixed_gemm

    def enqueue_interleave(module, weight, out, quant_type):
        compute = functools.partial(interleave, module, alias(weight), alias(out), quant_type)
        enqueue(compute, [weight, out], _LEAST_US)

    binding.Module.interleave_moe_weights_for_sm90_mixed_gemm = enqueue_interleave
    return binding.Module(describe_device("cuda"), computes=False)


def _enqueue_call(given, run_layer):
    call = SimpleNamespace(**tree_map(alias, vars(given)))

    def run_rows(hidden, ids, router_weights):
        rows = {"input": hidden, "ids": ids, "router_weights": router_weights, "tokens": len(ids)}
        return run_layer(SimpleNamespace(**vars(call) | rows))

    def compute():
        if driver.is_timing():  # nobody reads the result of a timed replay, and it is slow
            return
        if call.input_sf is None:
            layer_key = call.fc1.data_ptr(), call.ep_rank, call.fused_finalize
            write_output(call.output, layer_key, (call.input, call.ids, call.router_weights), run_rows)
        else:  # its scales are not laid out by token
            call.output.copy_(run_layer(call))

    tensors = list(filter(on_gpu, tree_leaves(vars(given))))
    enqueue(None if is_large(call.output) else compute, tensors, duration_us(call))
