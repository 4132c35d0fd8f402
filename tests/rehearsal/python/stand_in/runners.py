"""After a runner's real launches, which compute nothing, the reference writes its output."""

import dataclasses
import functools

from moe_autotune.backends.runner import Runner
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.formats.rounding import spread
from moe_autotune.kernels.reference import reference_moe
from moe_autotune.kernels.weights import Batch, ExpertWeights, Projection, QuantizedBatch
from stand_in import driver
from stand_in.known_tokens import write_output
from stand_in.torch_operators import without_values
from stand_in.work import alias, enqueue, is_large


def attach(module):
    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, Runner) and value.__module__ == module.__name__:
            value.run = _with_result(value.run)


def _with_result(run):
    @functools.wraps(run)
    def run_with_result(runner, tactic, packed, batch, out, workspace, first_expert):
        with without_values():  # its operators would read what the kernels before them never wrote
            run(runner, tactic, packed, batch, out, workspace, first_expert)
        if out.is_cuda and not is_large(out):
            compute = _reference(runner.problem, packed, batch, out, first_expert)
            enqueue(compute, [out, workspace, *batch, *packed.values()], duration_us=0)

    return run_with_result


def _reference(problem, packed, batch, out, first_expert):
    """A function that writes the output. It keeps no device tensor alive."""
    weights = ExpertWeights(_projection(problem, packed, "gate_up_"), _projection(problem, packed, "down_"))
    inputs, target = batch._make(map(alias, batch)), alias(out)

    def compute():
        if driver.is_timing():  # nobody reads the result of a timed replay, and it is slow
            return
        given_weights, rows = _unquantized(problem, weights, inputs)
        layer_key = problem, first_expert, weights.gate_up.weight.data_ptr()
        write_output(
            target, layer_key, rows, lambda *rows: reference_moe(problem, given_weights, Batch(*rows), first_expert)
        )

    return compute


def _unquantized(problem, weights, batch):
    """Weights and a batch that the reference rounds to the FP8 values that were given."""
    if not isinstance(batch, QuantizedBatch):
        return weights, batch
    hidden, ids, route_weights, scale = batch.rows(slice(len(batch.topk_ids)))
    if problem.format.block_scaled:
        scale = spread(scale.reshape(len(ids), -1), FP8_BLOCK, problem.hidden_size)
    elif scale.numel() == 1:
        weights = weights._replace(gate_up=dataclasses.replace(weights.gate_up, input_scale=scale.reshape(())))
    real = hidden.float() * scale.reshape(len(ids) if scale.numel() > 1 else 1, -1)
    return weights, Batch(real, ids, route_weights)


def _projection(problem, packed, prefix):
    parts = {name.removeprefix(prefix): alias(tensor) for name, tensor in packed.items() if name.startswith(prefix)}
    if problem.per_channel:  # the engines add an axis
        parts["scale"] = parts["scale"].flatten(1)
    return Projection(**parts)
