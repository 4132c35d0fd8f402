"""Builds the engines' own layers on a CPU, through our runner. Tests call this through `engine_process`.

Selection, loading and the Triton path are the engines' own. `cpu_engines` replaces the CUDA operators round them.
"""

import contextlib
import functools
import importlib
import inspect
import itertools
import operator
import os
import warnings
from unittest import mock

import torch

from moe_autotune.backends import make_runner
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.engines.layer.space import CLASS
from moe_autotune.kernels.reference import activate, mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.tuning.asking import Asker
from tests.engines import cpu_engines, plugin_layers, vllm_gpu

CPU = torch.device("cpu")
GPT_OSS = Activation(alpha=1.702, beta=1, limit=7)
_ANY_SIZES = {"num_experts": 1, "top_k": 1, "hidden_size": 16, "intermediate_size": 16}


def run_layer(space, tokens):
    """The class that ran, how its output differs from the reference's, and the tile heights that it launched."""
    with _engine(space), mock.patch.dict(os.environ):
        runner = make_runner(space, CPU)
        runner.prepare()
        problem = runner.problem
        first_expert = problem.first_expert(problem.ep_ranks[0])
        weights, batch = synthetic_weights(problem), synthetic_batch(problem, tokens)
        batch.topk_ids[0] = (first_expert + torch.arange(problem.top_k)) % problem.num_experts
        assert problem == space.problem  # Triton's kernels need no padding
        roundings = runner.roundings()
        expected = reference_moe(problem, weights, batch, first_expert, roundings[0])
        packed = runner.pack(weights, consume=True)
        tactic = runner.candidates(1).default
        out = torch.full_like(batch.hidden, torch.nan)
        workspace = torch.full((runner.workspace_bytes(tokens),), 0xFF, dtype=torch.uint8)
        runner.stage(batch, workspace)
        launched = cpu_engines._launched(lambda: runner.run(tactic, packed, batch, out, workspace, first_expert))
        runner.collect(out)
    return tactic.params[CLASS], mismatch(problem, out, expected, roundings[0]), launched


def chosen_classes(spaces):
    """For each, the class that vLLM's own selection gives our layer once our weights are in it, or else the reason."""
    results = []
    for space in spaces:
        with _engine(space):
            runner = make_runner(space, CPU)
            try:
                runner.prepare()
                runner.layer.load(synthetic_weights(runner.problem))
            except UnavailableError as error:
                results.append(str(error))
            else:
                results.append(runner.layer.chosen_class)
    return results


def answers(questions):
    """As `tune`'s worker gives them."""
    results = []
    for _, on_one_gpu in itertools.groupby(questions, lambda question: question.space.device):
        first, *others = on_one_gpu
        # Collecting garbage would take most of the time.
        with _engine(first.space), mock.patch.dict(os.environ), mock.patch("gc.collect"):
            results += map(Asker(first, "cpu").ask, (first, *others))
    return results


def block_fp8_operators(space):
    """Which of FlashInfer's TRT-LLM operators for block FP8 the layer calls."""
    names = "trtllm_fp8_block_scale_moe", "trtllm_fp8_block_scale_routed_moe"
    operators = {name: mock.Mock(return_value=torch.zeros(1)) for name in names}
    with (
        _engine(space),
        mock.patch.multiple("flashinfer.fused_moe", **operators),
        mock.patch.object(torch.accelerator, "current_device_index", lambda: 0),
    ):
        runner = make_runner(space, CPU)
        runner.prepare()
        runner.pack(synthetic_weights(runner.problem))
        runner.layer.forward(*runner._random_inputs(2))
    return [name for name in names if operators[name].called]


def layer_attribute(space, path):
    """Of our runner's `layer`, once that is built."""
    with _engine(space), mock.patch.dict(os.environ):
        runner = make_runner(space, CPU)
        runner.prepare()
        return operator.attrgetter(path)(runner.layer)


def sglang_precompiles(space):
    """Whether SGLang, in the environment that our runner leaves, would compile DeepGEMM for every batch size."""
    with _engine(space), mock.patch.dict(os.environ):
        make_runner(space, CPU).prepare()
        return importlib.import_module("sglang.srt.environ").envs.SGLANG_JIT_DEEPGEMM_PRECOMPILE.get()


def loaded_parameters(space):
    """What the engine's loader made of our weights, before any kernel's shuffle, and the weights themselves."""
    with _engine(space):
        runner = make_runner(space, CPU)
        runner.prepare()
        weights = synthetic_weights(runner.problem)
        runner.layer.load(weights)
    as_lists = {name: _plain(value.data) for name, value in runner.layer.experts.named_parameters()}
    return as_lists, {name: _plain(tensor) for name, tensor in weights.tensors().items()}


def parameters_of(names):
    """The parameters' names of each "module:attribute"."""
    _import_vllm_before_it_sees_a_gpu()
    found = {}
    for name in names:
        module, _, path = name.partition(":")
        target = importlib.import_module(module)
        for part in path.split("."):
            target = getattr(target, part)
        found[name] = list(inspect.signature(target).parameters)
    return found


def _plain(tensor):
    """As NumPy holds it, since torch would send it through shared memory."""
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _engine(space):
    return _vllm(space.device) if space.engine == "vllm" else _sglang(space.device)


@contextlib.contextmanager
def _vllm(device):
    _import_vllm_before_it_sees_a_gpu()
    cpu_engines.install("vllm_triton", device)

    def topk_softmax(weights, ids, _, logits, renormalize, *__, **___):
        assert renormalize
        _top_k(weights, ids, logits)

    def swigluoai(out, values):
        out.copy_(activate(GPT_OSS, torch.cat([values[:, 0::2], values[:, 1::2]], 1).float()))

    torch.ops._moe_C.topk_softmax = topk_softmax
    torch.ops._C.swigluoai_and_mul = swigluoai
    torch.ops._C.cutlass_scaled_mm_supports_fp8 = torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda _: True
    with mock.patch.object(torch.accelerator, "empty_cache"), vllm_gpu.seen_as(device.arch):
        yield


@functools.cache
def _import_vllm_before_it_sees_a_gpu():
    """On a GPU these would load CUDA extensions. And what is first imported under `_gpu` is forgotten after it."""
    importlib.import_module("vllm.model_executor.model_loader")
    importlib.import_module("moe_autotune.engines.vllm.layer")
    importlib.import_module("moe_autotune.engines.vllm.building").get_quantization_config("fp8")
    with warnings.catch_warnings(record=True):  # its kernels warn of deprecations, whatever the filters
        importlib.import_module("moe_autotune.engines.layer.flashinfer_tuner")


@contextlib.contextmanager
def _sglang(device):
    cpu_engines.install("sglang_triton", device)
    plugin_layers.do_without_unused_libraries()
    topk = importlib.import_module("sglang.srt.layers.moe.topk")

    def route(router, hidden, logits):
        assert router.topk_config.renormalize
        weights = torch.empty(len(hidden), router.topk_config.top_k)
        ids = torch.empty_like(weights, dtype=torch.int32)
        _top_k(weights, ids, logits)
        return topk.StandardTopKOutput(weights, ids, logits)

    platform = importlib.import_module("sglang.srt.runtime_context").override_platform(is_sm100=device.arch == 100)
    with contextlib.ExitStack() as stack, platform, mock.patch.object(topk.TopK, "forward", route):
        plugin_layers._answer_for_sglang(plugin_layers.Server(Problem(**_ANY_SIZES), "cpu", stack))
        yield


def _top_k(weights, ids, logits):
    chosen, indices = logits.float().topk(ids.shape[1])
    weights.copy_(chosen.softmax(-1))
    ids.copy_(indices)
