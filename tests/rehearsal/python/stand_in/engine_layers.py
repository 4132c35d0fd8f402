"""An engine's layer is built, loaded and called as it is. Its kernels compute nothing, so the reference does."""

import functools

import torch

from moe_autotune.kernels.reference import reference_moe
from moe_autotune.kernels.weights import Batch, ExpertWeights, Projection
from stand_in import driver
from stand_in.known_tokens import write_output
from stand_in.torch_operators import without_values
from stand_in.work import alias, enqueue, is_large


def attach(module):
    runner = module.LayerRunner
    runner.pack = _keeping_weights(runner.pack)
    runner.candidates = without_values()(runner.candidates)
    runner.run = _with_result(runner.run)


def _keeping_weights(pack):
    @functools.wraps(pack)
    def keep_and_pack(runner, weights, **options):
        copies = [{name: alias(tensor).clone() for name, tensor in part.tensors().items()} for part in weights]
        runner.host_weights = ExpertWeights(*(Projection(**tensors) for tensors in copies))
        return pack(runner, weights, **options)

    return keep_and_pack


def _with_result(run):
    @functools.wraps(run)
    def run_with_result(runner, tactic, packed, batch, out, workspace, first_expert):
        hidden, logits = map(alias, runner._staged(workspace, len(out)))
        given = torch.empty_like(hidden)
        if not is_large(out):  # SGLang's layer, with our kernels in it, overwrites its input
            enqueue(functools.partial(given.copy_, hidden), [workspace], duration_us=0)
        with without_values():  # its operators would read what the kernels before them never wrote
            run(runner, tactic, packed, batch, out, workspace, first_expert)
        if not is_large(out):
            compute = _reference(runner, given, logits, alias(runner.result), first_expert)
            enqueue(compute, [runner.result, workspace], duration_us=0)

    return run_with_result


def _reference(runner, hidden, logits, result, first_expert):
    """From the logits that were staged, as the engine's router would read them."""
    problem, rounding = runner.problem, runner.roundings()[0]

    def reference(*rows):
        return reference_moe(problem, runner.host_weights, Batch(*rows), first_expert, rounding)

    def compute():
        if not driver.is_timing():  # nobody reads the result of a timed replay, and it is slow
            chosen, ids = logits.float().topk(problem.top_k)
            rows = hidden, ids.to(torch.int32), chosen.softmax(-1)
            write_output(result[:, : problem.hidden_size], (runner, first_expert), rows, reference)

    return compute
