"""Runs vLLM's and SGLang's own Triton MoE paths on a CPU, in Triton's interpreter.

Their Python and their GEMM kernel are the real ones. Only the CUDA operators round the GEMMs, and the questions
about the GPU, are replaced. This changes a process for good, so tests call it through the `engine_process` fixture.
"""

import contextlib
import functools
import importlib.machinery
import itertools
import os
import sys
import traceback
from unittest import mock

import torch
import torch.nn.functional as F

from moe_autotune.backends import make_runner, make_space
from moe_autotune.core.formats.rounding import E4M3_MAX, group_amax, spread, to_e4m3
from moe_autotune.core.problem import Activation
from moe_autotune.engines.triton.runner import Launch
from moe_autotune.kernels.reference import activate, mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.measure.peak_memory import peak_bytes
from tests.interpreter import repair_interpreter

CPU = torch.device("cpu")
_VLLM = "vllm.model_executor.layers.fused_moe"
_SGLANG = "sglang.srt.layers.moe.moe_runner.triton_utils"


class _Gpu:
    """The GPU that the engines are told of, and the launches that reached it."""

    device = None
    launches = None


class _Kernel:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(*args, **options):
            if _Gpu.launches is not None:
                _Gpu.launches.append(signature(Launch(self.kernel, args, options)))
            if options.get("USE_GDC"):  # the interpreter has no dependent launch
                options = {**options, "USE_GDC": False}
            self.kernel[grid](*args, **options)

        return launch


def signature(launch):
    """What Triton specialises a launch on."""

    def describe(value):
        if hasattr(value, "block_shape"):
            return str(value.base.dtype), list(value.block_shape)
        return str(value.dtype) if isinstance(value, torch.Tensor) else value

    options = {name: str(value) if name == "compute_type" else value for name, value in launch.options.items()}
    return {"args": [describe(value) for value in launch.args], **options}


def install(backend, device):
    """Make that backend's engine run on CPU tensors, as if on `device`."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # SGLang compiles some activations
    repair_interpreter()
    _Gpu.device = device
    for cached in _install_vllm() if backend == "vllm_triton" else _install_sglang():
        cached.cache_clear()


def run_layer(backend, problem, device, tactic, tokens):
    """Run the last rank's layer through our runner. Also gives the launches that the runner would compile."""
    runner, call, check = _layer(backend, problem, device, tokens)
    launched = _launched(lambda: call(tactic))
    return {
        "mismatch": check(),
        "launched": launched,
        "compiled": [signature(launch) for launch in runner.launches(tactic, tokens)],
    }


def specialisations(backend, problem, device, tactics, sizes):
    """Our key for each build, beside all that Triton would compile into it."""
    runner, pairs = _runner(backend, problem, device), []
    for tactic, tokens in itertools.product(tactics, sizes):
        for key, launch in zip(runner.space.builds(tactic, tokens), runner.launches(tactic, tokens), strict=True):
            described = signature(launch)
            arguments = [
                (value == 1, value % 16 == 0) if type(value) is int else value for value in described.pop("args")
            ]
            pairs.append((key, str((arguments, sorted(described.items())))))
    return pairs


def allocated_bytes(backend, problem, device, tactic, tokens):
    """The peak of one call whose GEMMs are skipped and whose other operators, like the real ones, allocate nothing."""
    runner, call, _ = _layer(backend, problem, device, tokens)
    with mock.patch.object(_Kernel, "__getitem__", lambda *_: _skip), mock.patch.object(_Operator, "__call__", _skip):
        return runner.workspace_bytes(tokens) + peak_bytes(lambda: call(tactic), CPU)


def serve(backend, problem, device, environment, sizes):
    """For each batch size, the launches and any mismatch when nothing overrides the engine's own lookup."""
    results = []
    with mock.patch.dict(os.environ, environment):
        for tokens in sizes:
            runner, call, check = _layer(backend, problem, device, tokens)
            runner._override = lambda *_: contextlib.nullcontext()
            with mock.patch(f"{_VLLM}.override_config", runner._override) if "vllm" in backend else runner._override():
                results.append((_launched(functools.partial(call, runner.space.default(tokens))), check()))
    return results


def look_up(backend, problem, device, environment, sizes):
    """For each batch size, the tactic that the engine's loader gives."""
    with mock.patch.dict(os.environ, environment):
        runner = _runner(backend, problem, device)
        tactics = []
        for rows, alike in itertools.groupby(map(runner._stock_configs, sizes)):  # most sizes share their rows
            tactics += [runner.space.tactic_from(*rows)] * len(list(alike))
        return tactics


def baseline(backend, problem, device, tokens):
    return _runner(backend, problem, device).candidates(tokens).default


def later_stages(backend, problem, device, tokens):
    return _runner(backend, problem, device).candidates(tokens).stages[1:]


def table_name(backend, problem, device):
    runner = _runner(backend, problem, device)
    name = (problem.num_local_experts, problem.intermediate_size, runner._lookup_key[-1], runner._block_shape)
    if backend == "vllm_triton":
        return importlib.import_module(f"{_VLLM}.fused_moe").get_config_file_name(*name)
    return importlib.import_module(_SGLANG).get_config_file_name(*name, problem.per_channel)


def override_after_failure(problem, device):
    """vLLM's override once a call under it has raised."""
    runner, call, _ = _layer("vllm_triton", problem, device, 1)
    with mock.patch.object(_Kernel, "__getitem__", side_effect=MemoryError):
        try:
            call(runner.space.default(1))
        except MemoryError:
            return importlib.import_module(_VLLM).get_config()
    return "the call did not fail"


def failing_line(backend, problem, device):
    """The line of the engine at which a call fails an assertion."""
    runner, call, _ = _layer(backend, problem, device, 1)
    try:
        call(runner.space.default(1))
    except AssertionError as error:
        return traceback.extract_tb(error.__traceback__)[-1].line
    return "the call did not fail"


def _runner(backend, problem, device):
    install(backend, device)
    runner = make_runner(make_space(backend, problem, device), CPU)
    runner.prepare()
    return runner


def _layer(backend, problem, device, tokens):
    runner, first = _runner(backend, problem, device), problem.first_expert(problem.ep_ranks[-1])
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, tokens)
    batch.topk_ids[0] = (first + torch.arange(problem.top_k)) % problem.num_experts  # at least one local row
    packed, out = runner.pack(weights), torch.full_like(batch.hidden, torch.nan)
    workspace = torch.full((runner.workspace_bytes(tokens),), 0xFF, dtype=torch.uint8)
    return (
        runner,
        lambda tactic: runner.run(tactic, packed, batch, out, workspace, first),
        lambda: mismatch(problem, out, reference_moe(problem, weights, batch, first, *runner.roundings())),
    )


def _skip(*args, **options):
    """Unlike a mock, it keeps no tensor alive."""


def _launched(call):
    _Gpu.launches = []
    try:
        call()
        return _Gpu.launches
    finally:
        _Gpu.launches = None


class _Operator:
    """Stands for a CUDA operator, which writes into tensors that its caller allocated."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *args, **options):
        self.function(*args, **options)


def _sort(ids, tile_rows, sorted_rows, tile_experts, padded_count, keep_remote):
    ids, rows, experts = ids.flatten(), [], []
    for expert in ids.unique().tolist():
        if expert >= 0 or keep_remote:
            own = (ids == expert).nonzero()[:, 0]
            rows += F.pad(own, (0, -len(own) % tile_rows), value=len(ids)).tolist()
            experts += [expert] * (len(rows) // tile_rows - len(experts))
    sorted_rows.fill_(len(ids))[: len(rows)] = torch.tensor(rows)
    tile_experts.fill_(-1)[: len(experts)] = torch.tensor(experts)
    padded_count.fill_(len(rows))


def _activate(out, values, **activation):
    out.copy_(activate(Activation(**activation), values.float()))


def _quantize(out, values, scale, group=None):
    """Without a group the scale is given; with one it is written."""
    if group:
        scale = spread(scale.copy_(group_amax(values.float(), group) / E4M3_MAX), group, values.shape[-1])
    out.copy_(to_e4m3(values.float() / scale))


def _set_operators(target, **functions):
    for name, function in functions.items():
        setattr(target, name, _Operator(function))


@functools.cache
def _install_vllm():
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability, PlatformEnum

    kernels, utils = (importlib.import_module(f"{_VLLM}.{name}") for name in ("fused_moe", "utils"))
    importlib.import_module(f"{_VLLM}.experts.triton_moe")
    platform = type(current_platform)
    platform._enum = PlatformEnum.CUDA
    platform.get_device_name = classmethod(lambda *_: _Gpu.device.name)
    platform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(*divmod(_Gpu.device.arch, 10)))
    kernels.fused_moe_kernel = _Kernel(kernels.fused_moe_kernel)

    def align(ids, _, tile_rows, sorted_rows, tile_experts, count, expert_map, *__):
        _sort(ids if expert_map is None else expert_map[ids], tile_rows, sorted_rows, tile_experts, count, False)

    def add_up(rows, out, ids, expert_map):
        out.copy_((rows if ids is None else rows.where(expert_map[ids][..., None] >= 0, 0)).float().sum(1))

    _set_operators(torch.ops._moe_C, moe_align_block_size=align, moe_sum=add_up)
    _set_operators(
        torch.ops._C,
        silu_and_mul=_activate,
        relu_squared=functools.partial(_activate, name="relu2", gated=False),
        gelu_and_mul=functools.partial(_activate, name="geglu"),
        gelu_tanh_and_mul=functools.partial(_activate, name="geglu_tanh"),
        silu_and_mul_with_clamp=lambda out, x, limit, a, b: _activate(out, x, limit=limit, alpha=a, beta=b),
        static_scaled_fp8_quant=lambda out, x, scale, _: _quantize(out, x, scale),
        dynamic_per_token_scaled_fp8_quant=lambda out, x, scale, _: _quantize(out, x, scale, x.shape[1]),
        per_token_group_fp8_quant=lambda x, out, scale, group, *_: _quantize(out, x, scale, group),
        silu_and_mul_per_block_quant=lambda out, x, scale, group, *_: _quantize(
            out, activate(Activation(), x.float()), scale, group
        ),
    )
    return kernels.get_moe_configs, kernels.get_device_name_as_file_name, utils.enable_swap_ab


def stand_in_for_multimodal_packages():
    """SGLang's server settings import these. transformers must first find that they are absent."""
    importlib.import_module("transformers.models.auto.processing_auto")
    for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional", "sentencepiece"):
        sys.modules.setdefault(name, mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None)))


@functools.cache
def _install_sglang():
    importlib.import_module("sglang")
    stand_in_for_multimodal_packages()
    # Before 1.0, its settings also import every quantization method.
    sys.modules.setdefault("gguf", mock.MagicMock(__spec__=importlib.machinery.ModuleSpec("gguf", None)))
    layer, tables, sorter = (
        importlib.import_module(f"{_SGLANG}.{name}")
        for name in ("fused_moe", "fused_moe_triton_config", "moe_align_block_size")
    )
    kernels = importlib.import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels")
    layer._is_cuda = kernels._is_cuda = True
    tables.get_device_name = lambda: _Gpu.device.name
    tables._get_cuda_shared_memory_per_block_optin = lambda: _Gpu.device.shared_bytes
    kernels.is_sm90_supported = lambda: _Gpu.device.arch == 90
    kernels.is_arch_support_pdl = lambda: _Gpu.device.arch >= 90
    kernels.fused_moe_kernel = _Kernel(kernels.fused_moe_kernel)

    def quantized(values, group_size, scale=None, **_):
        out = torch.empty(values.shape, dtype=torch.float8_e4m3fn)
        scale = torch.empty(len(values), values.shape[1] // group_size) if group_size else scale
        _Operator(_quantize)(out, values, scale, group_size)
        return out, scale

    def activated_and_quantized(values, group_size, **_):
        activated = activate(Activation(), values.float())
        out = torch.empty(activated.shape, dtype=torch.float8_e4m3fn)
        scale = torch.empty(len(values), 2)  # as the real operator allocates it
        _quantize(out, activated, scale, group_size)
        return out, scale

    layer.silu_and_mul_block_quant_two_group = activated_and_quantized
    kernels.sglang_per_token_group_quant_fp8 = layer.per_token_group_quant = quantized
    kernels.scaled_fp8_quant = lambda x, scale, **_: quantized(x, x.shape[1] if scale is None else None, scale)
    layer._use_moe_sum_reduce_torch_compile = lambda _: False
    _set_operators(sorter, sgl_moe_align_block_size=lambda ids, _, *buffers: _sort(ids, *buffers[:4], True))
    _set_operators(
        layer,
        silu_and_mul=lambda x, out, **_: _activate(out, x),
        gelu_and_mul=lambda x, out, **_: _activate(out, x, name="geglu"),
        gelu_tanh_and_mul=lambda x, out, **_: _activate(out, x, name="geglu_tanh"),
        moe_sum_reduce=lambda rows, out, scale: out.copy_(rows.float().sum(1) * scale),
    )
    return tables.get_moe_configs, kernels.should_enable_swap_ab
