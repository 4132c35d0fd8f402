"""vLLM's `RoutedExperts` and SGLang's `FusedMoE`, built as a server builds them once it has loaded our plugin.

Importing an engine changes a process for good, so tests call these in one of their own.
"""

import contextlib
import copy
import dataclasses
import functools
import importlib.machinery
import logging
import multiprocessing
import os
import sys
import tomllib
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.engines.plugin import piece_check
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.kernels.weights import hidden_dtype
from tests.engines import cpu_engines

_FUSED_MOE = "vllm.model_executor.layers.fused_moe"
_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
_QUANTIZATION = {"fp8": _FP8, "fp8_block": _FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}}
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_PER_CHANNEL = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _FLOAT8 | {"strategy": "channel", "dynamic": False},
            "input_activations": _FLOAT8 | {"strategy": "token", "dynamic": True},
        }
    },
}


@functools.cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_own_process(test):
    """Runs a test's body in the one process that holds the engines. Its arguments must be picklable."""

    @functools.wraps(test)
    def submit(**arguments):
        _pool().submit(_run_test, test.__module__, test.__name__, arguments).result(timeout=600)

    return submit


def _run_test(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def same(actual, expected):
    """pytest does not explain a failed `assert` in another process."""
    assert actual == expected, f"{actual} is not {expected}"


def vllm_module(name=""):
    return importlib.import_module(f"{_FUSED_MOE}.{name}".rstrip("."))


def declared_entry_point(group):
    """From pyproject.toml, since an editable installation may be older than it."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    return EntryPoint("moe_autotune", project["entry-points"][group]["moe_autotune"], group)


class Server:
    """The last rank's layer, and what reached each kernel."""

    def __init__(self, problem, device, stack):
        self.problem, self.device = problem, torch.device(device)
        self.weights = synthetic_weights(problem)
        self.first_expert = problem.first_expert(problem.ep_size - 1)
        self.stack = stack
        self.calls = []  # ("ours" or "theirs", tokens)
        self.log = []
        self.checks_pieces = True
        self.scale = 1.0  # what the layer multiplies its output by

    def start(self, engine, environment):
        handler, logger = logging.Handler(), logging.getLogger(f"{engine}.moe_autotune")
        handler.emit = lambda record: self.log.append(record.getMessage())
        self.stack.enter_context(mock.patch.multiple(logger, handlers=[handler], propagate=False))
        logger.setLevel(logging.INFO)
        self.stack.enter_context(mock.patch.dict(os.environ, environment))
        if not self.checks_pieces:  # to save time
            self.patch(piece_check, "_trial", lambda _: None)
        self.watch(TritonRunner, "run", "ours", lambda _, tactic, packed, batch, *rest, **named: len(batch.topk_ids))

    def watch(self, owner, name, label, count_tokens):
        original = getattr(owner, name)

        def watched(*positional, **named):
            self.calls.append((label, count_tokens(*positional, **named)))
            return original(*positional, **named)

        watched.__wrapped__ = original
        self.patch(owner, name, watched)

    def patch(self, owner, name, value):
        self.stack.enter_context(mock.patch.object(owner, name, value))

    def batch(self, tokens, padding=0, seed=0):
        """Its last `padding` tokens have ids of -1."""
        batch = synthetic_batch(self.problem, tokens, seed=seed)
        batch.topk_ids[:1] = (self.first_expert + torch.arange(self.problem.top_k)) % self.problem.num_experts
        batch.topk_ids[tokens - padding :] = -1
        return batch

    def mismatch(self, out, batch):
        """Of the tokens that are not padding, whose rows nobody reads."""
        real = batch.rows(batch.topk_ids[:, 0] >= 0)
        expected = reference_moe(self.problem, self.weights, real, self.first_expert) * self.scale
        return mismatch(self.problem, out.cpu()[: len(expected)], expected) if len(expected) else None

    def serve(self, tokens, padding=0):
        """The calls that a batch led to. Raises if the result is wrong."""
        batch = self.batch(tokens, padding)
        self.calls.clear()
        out = self.forward(*(tensor.to(self.device, copy=True) for tensor in batch))
        assert out.shape == batch.hidden.shape
        assert (reason := self.mismatch(out, batch)) is None, f"{tokens} tokens: {reason}"
        return list(self.calls)

    def said(self, words):
        """Raises unless exactly one line of the log has those words."""
        assert sum(words in line for line in self.log) == 1, f"{words!r} in {self.log}"

    def lock(self):
        """What the engine does once it has warmed up."""

    def quantization(self, get_config_class):
        """The engine's reading of the checkpoint's `quantization_config`."""
        config = _PER_CHANNEL if self.problem.per_channel else _QUANTIZATION.get(self.problem.precision)
        return config and get_config_class(config["quant_method"]).from_config(copy.deepcopy(config))

    def checkpoint(self):
        """(global expert, projection, parameter, tensor) for each tensor of the local experts."""
        problem, (gate_up, down) = self.problem, self.weights
        scale_name = "weight_scale_inv" if problem.format.block_scaled else "weight_scale"
        for local in range(problem.num_local_experts):
            for name, source, half in (("gate_proj", gate_up, 0), ("up_proj", gate_up, 1), ("down_proj", down, None)):
                tensors = {"weight": source.weight[local]}
                if source.scale is not None:
                    tensors[scale_name] = source.scale[local, :, None] if problem.per_channel else source.scale[local]
                if source.input_scale is not None:
                    tensors["input_scale"] = source.input_scale
                for parameter, tensor in tensors.items():
                    is_split = half is not None and tensor.dim()
                    yield self.first_expert + local, name, parameter, tensor.chunk(2)[half] if is_split else tensor


class VllmServer(Server):
    def build(self, environment, backend="triton", layer_options=(), **config_options):
        import vllm.plugins
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.distributed import parallel_state
        from vllm.v1.worker import workspace

        self.start("vllm", {"VLLM_PLUGINS": "moe_autotune", "VLLM_USE_DEEP_GEMM_E8M0": "0", **environment})
        kernel = vllm_module("modular_kernel").FusedMoEKernel
        cutlass = vllm_module("experts.flashinfer_cutlass_moe")
        self.patch(kernel, "__init__", kernel.__init__)  # so that the plugin's changes are undone
        self.patch(cutlass, "flashinfer_cutlass_fused_moe", cutlass.flashinfer_cutlass_fused_moe)
        files = importlib.import_module("vllm.model_executor.warmup.flashinfer_autotune_cache")
        self.patch(files, "flashinfer_autotune_cache_hash", files.flashinfer_autotune_cache_hash)
        self.patch(vllm.plugins, "plugins_loaded", False)
        self.patch(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0))
        for experts in (vllm_module("experts.triton_moe").TritonExperts, cutlass.FlashInferExperts):
            self.watch(experts, "apply", "theirs", lambda _, **call: len(call["topk_ids"]))
        vllm.plugins.load_general_plugins()
        workspace.init_workspace_manager(self.device)
        self.stack.callback(workspace.reset_workspace_manager)
        self.manager = workspace.current_workspace_manager()
        self.stack.enter_context(set_current_vllm_config(_vllm_config(VllmConfig, self.device)))
        with self.device:
            self.layer = self._layer(self.config(backend, **config_options), **dict(layer_options))
        tensors = [(f"{expert}.{name}.{parameter}", value) for expert, name, parameter, value in self.checkpoint()]
        list(self.layer.load_weights(tensors))
        self.layer.quant_method.process_weights_after_loading(self.layer)
        return self

    def config(self, backend="triton", parallel=(), **options):
        problem, config = self.problem, vllm_module("config")
        ranks = {"ep_size": problem.ep_size, "ep_rank": problem.ep_size - 1, "use_ep": problem.ep_size > 1}
        ranks |= dict(parallel)
        return config.FusedMoEConfig(
            num_experts=problem.num_experts,
            num_logical_experts=problem.num_experts,
            num_local_experts=problem.num_local_experts,
            experts_per_token=problem.top_k,
            hidden_dim=problem.hidden_size,
            intermediate_size=problem.intermediate_size,
            activation=vllm_module().MoEActivation.SILU,
            in_dtype=hidden_dtype(problem),
            device=self.device,
            routing_method=config.RoutingMethodType.Renormalize,
            moe_parallel_config=dataclasses.replace(config.FusedMoEParallelConfig.make_no_parallel(), **ranks),
            moe_backend=backend,
            **options,
        )

    def _layer(self, config, **options):
        from vllm.model_executor.layers.quantization import get_quantization_config

        experts = vllm_module("expert_map_manager").ExpertMapManager(
            8192, config.experts_per_token, config.num_experts, 0, None, config.moe_parallel_config, "linear", False
        )
        quant = self.quantization(get_quantization_config)
        layer_class = vllm_module("routed_experts").RoutedExperts
        return layer_class("model.layers.0.mlp.experts", config.in_dtype, config, quant, experts, **options)

    def lock(self):
        self.manager.lock()

    def reverse_rows(self):
        pieces = self.experts.apply.__self__
        kernel = pieces._apply

        def reversing(**call):
            kernel(**call)
            call["output"].copy_(call["output"].flip(0))

        pieces._apply = reversing

    @property
    def experts(self):
        return self.layer.quant_method.moe_kernel.fused_experts

    def forward(self, hidden, ids, weights):
        with torch.inference_mode():
            return self.layer.forward_modular(hidden, weights, ids)


def _vllm_config(config_class, device):
    from vllm.config import DeviceConfig

    return config_class(device_config=DeviceConfig(device))


class SglangServer(Server):
    def build(self, environment, runner="triton", settings=(), **options):
        from sglang.srt import plugins, server_args
        from sglang.srt.layers.moe import utils
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
        from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
        from sglang.srt.layers.quantization import BASE_QUANTIZATION_METHODS
        from sglang.srt.runtime_context import get_parallel

        problem = self.problem
        self.start("sglang", {"SGLANG_PLUGINS": "moe_autotune", **environment})
        arguments = server_args.ServerArgs(model_path="dummy", moe_runner_backend=runner, **dict(settings))
        server_args.set_global_server_args_for_scheduler(arguments)
        utils.initialize_moe_config()
        ranks = {"moe_ep_size": problem.ep_size, "moe_ep_rank": problem.ep_size - 1, "moe_tp_size": 1, "moe_tp_rank": 0}
        ranks |= {f"{name}_size": problem.ep_size for name in ("tp", "attn_tp")}
        ranks |= {f"{name}_rank": problem.ep_size - 1 for name in ("tp", "attn_tp")}
        group = SimpleNamespace(world_size=problem.ep_size)
        self.stack.enter_context(get_parallel().override(**ranks, tp_group=group))
        self.patch(FusedMoE, "run_moe_core", FusedMoE.run_moe_core)  # so that the plugin's hooks are undone
        self.patch(FusedMoE, "__init__", FusedMoE.__init__)
        self.watch(fused_moe, "fused_experts_impl", "theirs", lambda hidden, *_, **__: len(hidden))
        self.patch(plugins, "_plugins_loaded", False)
        self.patch(plugins, "entry_points", lambda group: [declared_entry_point(group)])
        self.stack.callback(plugins.HookRegistry.reset)
        plugins.load_plugins()
        sizes = problem.num_experts, problem.hidden_size, problem.intermediate_size
        with self.device:
            self.layer = FusedMoE(
                *sizes,
                layer_id=0,
                top_k=problem.top_k,
                params_dtype=hidden_dtype(problem),
                quant_config=self.quantization(BASE_QUANTIZATION_METHODS.get),
                **options,
            )
        self._load()
        self.scale = options.get("routed_scaling_factor", 1.0)
        return self

    def reverse_rows(self):
        runner = self.layer.quant_method.apply

        def reversing(**call):
            result = runner(**call)
            return result._replace(hidden_states=result.hidden_states.flip(0))

        self.patch(self.layer.quant_method, "apply", reversing)

    def _load(self):
        shards = {"gate_proj": ("w13", "w1"), "up_proj": ("w13", "w3"), "down_proj": ("w2", "w2")}
        for expert, name, parameter, tensor in self.checkpoint():
            prefix, shard = shards[name]
            target = getattr(self.layer, f"{prefix}_{parameter}")
            self.layer.weight_loader(target, tensor, f"experts.{prefix}_{parameter}", shard, expert)
        self.layer.quant_method.process_weights_after_loading(self.layer)

    def forward(self, hidden, ids, weights):
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        with torch.inference_mode():
            return self.layer(hidden, StandardTopKOutput(weights, ids, None))


SERVERS = {"vllm": VllmServer, "sglang": SglangServer}


@contextlib.contextmanager
def on_cpu(engine, problem, gpu, environment, checks_pieces=False, **options):
    """The server, with CPU tensors that count as being on that GPU."""
    with contextlib.ExitStack() as stack:
        server = SERVERS[engine](problem, "cpu", stack)
        server.checks_pieces = checks_pieces
        if engine == "vllm":
            importlib.import_module("vllm.model_executor.model_loader")  # before vLLM believes in CUDA
        cpu_engines.install(f"{engine}_triton", gpu)
        _widen_tiles(server)
        stack.enter_context(mock.patch("moe_autotune.core.environment.describe_device", lambda _: gpu))
        (_answer_for_vllm if engine == "vllm" else _answer_for_sglang)(server)
        yield server.build(environment, **options)


@contextlib.contextmanager
def on_gpu(engine, problem, environment, **options):
    with contextlib.ExitStack() as stack:
        server = SERVERS[engine](problem, "cuda", stack)
        if "REHEARSE_LEDGER" in os.environ and engine == "vllm":
            _quantize_for_vllm(server)
        yield server.build(environment, **options)


def _widen_tiles(server):
    """The interpreter's time follows the number of programs and steps, and hardly the size of the engine's tiles."""
    launcher = cpu_engines._Kernel.__getitem__

    def wide_launcher(kernel, grid):
        launch = launcher(kernel, grid)
        return lambda *args, **options: launch(*args, **options | {"BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 128})

    server.patch(cpu_engines._Kernel, "__getitem__", wide_launcher)


def _quantize_for_vllm(server):
    """On the stand-in its operator computes nothing, and our kernels take what it gives."""
    utils = vllm_module("utils")
    original = utils.per_token_group_quant_fp8

    def quantize(values, group, **options):
        out, scale = original(values, group, **options)
        cpu_engines._quantize(out, values, scale, group)
        return out, scale

    server.patch(utils, "per_token_group_quant_fp8", quantize)


def _answer_for_vllm(server):
    from vllm.platforms import current_platform

    for query in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{query}", lambda _: False)
    server.patch(torch.accelerator, "empty_cache", lambda: None)
    server.patch(type(current_platform), "supports_fp8", classmethod(lambda _: True))


def do_without_unused_libraries():
    """SGLang's layer imports its scheduler and every quantization method, which need more than is installed."""
    for name in ("gguf", "sglang.srt.batch_overlap.two_batch_overlap"):
        sys.modules.setdefault(name, mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None)))


def _answer_for_sglang(server):
    do_without_unused_libraries()
    from sglang.srt.layers.moe.token_dispatcher import standard

    server.patch(standard, "get_device", lambda: "cpu")
    method = importlib.import_module("sglang.srt.layers.quantization.unquant").UnquantizedFusedMoEMethod
    server.patch(method, "forward_native", method.forward_cuda)
    server.patch(method, "forward_cpu", method.forward_cuda)
    fused_moe = importlib.import_module("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe")
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)  # all that its custom operators are registered for
    for name in ("inplace_fused_experts", "outplace_fused_experts"):
        server.patch(fused_moe, name, functools.partial(getattr(torch.ops.sglang, name).default.redispatch, cuda))
