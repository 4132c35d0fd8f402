"""The installed FlashInfer, asked about one problem."""

import inspect
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moe_autotune.backends.flashinfer_cutlass.call import ACTIVATION_TYPES, operands_of, precision_flags
from moe_autotune.backends.flashinfer_cutlass.space import STAGES, CutlassSpace
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.versions import installed_versions


class CutlassLibrary:
    """Loads the compiled module, which the first time on a machine means building it. Raises `UnavailableError`."""

    def __init__(self, space: CutlassSpace, device: torch.device, fuses_finalize: bool) -> None:
        if reason := space.unavailable(installed_versions()):
            raise UnavailableError(reason)
        problem = self._problem = space.kernel_problem
        if problem.format.block_scaled:
            _require_block_compiler()
        self._device = device
        operands = operands_of(problem.precision, mixed=space.has_mixed_input)
        self._dtypes = {"x_dtype": getattr(torch, operands.input_dtype)}
        self._dtypes["weight_dtype"] = getattr(torch, operands.weight_dtype)
        try:
            with warnings.catch_warnings(record=True):  # its other kernels warn of deprecations, whatever the filters
                from flashinfer.fused_moe import core

            self._core = core
            self.options: dict[str, Any] = {
                "output_dtype": getattr(torch, operands.output_dtype),
                "activation_type": core.ActivationType(ACTIVATION_TYPES[problem.activation.name]),
                "tp_size": problem.tp_size,
                # Block FP8 guards against a batch with no local row only when it believes that there are other ranks.
                "ep_size": max(problem.ep_size, 2 if problem.format.block_scaled else 1),
                "use_fused_finalize": fuses_finalize,
                **precision_flags(problem.precision, mixed=space.has_mixed_input),
            }
            self.workspace_bytes(1)  # builds the module, and creates its runner on the right device
            self._native = self._native_runner(space.device.arch)
            first, second = self._native.get_gemm1_tactic_count(), self._native.get_gemm2_tactic_count()
            self.stage_ids = (range(first), range(first, first + second))
            self.misfits = self._misfits(space)
        except Exception as error:  # a failed import or build can raise anything
            raise UnavailableError(_one_line(error)) from error

    def fused_moe(self, **arguments: Any) -> Any:
        return call_with_workspace(self._core.cutlass_fused_moe, arguments)

    def workspace_bytes(self, tokens: int) -> int:
        """FlashInfer's own figure. Under block FP8, asking raises the need of every later call: ask only to run."""
        problem = self._problem
        return self._core.cutlass_fused_moe_workspace_size(
            tokens,
            problem.hidden_size,
            problem.intermediate_size,
            problem.num_local_experts * self.options["ep_size"],
            problem.top_k,
            device=self._device,
            **self._dtypes,
            **self.options,
        )

    def can_launch(self, tactic_id: int) -> bool:
        """Whether a tactic fits the layer's shape and this GPU's shared memory, as FlashInfer's own tuner asks."""
        if tactic_id in self.misfits:
            return False
        try:
            return self._native.get_tactic_occupancy(tactic_id) > 0
        except (AttributeError, RuntimeError):
            return True  # a trial will tell

    def interleave_weights(self, weights: torch.Tensor) -> torch.Tensor:
        """uint8 [e, N, K/2] in the order of Hopper's mixed-input kernels, which differs between releases."""
        from flashinfer.fused_moe import interleave_moe_weights_for_sm90_mixed_gemm

        return interleave_moe_weights_for_sm90_mixed_gemm(weights, "fp4")

    def interleave_scales(self, scales: torch.Tensor) -> torch.Tensor:
        """As `interleave_weights`, for uint8 [e, N, K/32]."""
        from flashinfer.fused_moe import interleave_moe_scales_for_sm90_mixed_gemm

        return interleave_moe_scales_for_sm90_mixed_gemm(scales)

    def _misfits(self, space: CutlassSpace) -> set[int]:
        """The ids whose tiles do not divide the layer. The binding would launch them all the same."""
        fitting_ids = getattr(self._native, "get_valid_tactics_for_shape", None)
        if fitting_ids is None or not space.has_mixed_input:
            return set()
        misfits: set[int] = set()
        for stage, (ids, shape) in enumerate(zip(self.stage_ids, space.stage_shapes, strict=True), start=1):
            misfits |= set(ids).difference(map(int, fitting_ids(stage, *shape)))
        return misfits

    def _native_runner(self, arch: int) -> Any:
        module = self._core.get_cutlass_fused_moe_module(str(arch))
        runner_class = getattr(module, "MoERunner", None)
        if runner_class is None:  # 0.6.16 keeps it to itself
            runner_class = inspect.getclosurevars(module.cutlass_fused_moe_workspace_size).nonlocals["MoERunner"]
        given = {**self._dtypes, **self.options, "top_k": self._problem.top_k, "cluster_size": 1, "enable_pdl": True}
        # The rest are ranks and switches, which releases add and drop; all are 0 or off for us.
        parameters = inspect.signature(runner_class).parameters
        arguments = {name: given.get(name, 0 if name.endswith("_rank") else False) for name in parameters}
        return runner_class(**arguments).fused_moe_runner


def profile_ids(tactic: Tactic) -> list[int]:
    return [int(tactic.params[stage]) for stage in STAGES]


def call_with_workspace(fused_moe: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call `cutlass_fused_moe`, and survive block FP8 having outgrown the `workspace_buffer` since it was sized.

    All block FP8 layers of a process share one runner, whose need follows the largest batch that any has shown it.
    """
    try:
        return fused_moe(**arguments)
    except RuntimeError as error:  # this one comes before any kernel is launched
        if not (arguments.get("use_deepseek_fp8_block_scale") and "workspace_buffer too small" in str(error)):
            raise
    warnings.warn(
        "Another block FP8 layer in this process has raised FlashInfer's workspace above our buffer, so FlashInfer "
        "now allocates one for each call. Create the layer with the largest batches first to avoid that.",
        stacklevel=1,
    )
    return fused_moe(**{**arguments, "workspace_buffer": None})


def _require_block_compiler() -> None:
    """Block FP8 compiles a kernel for each shape as it runs. Without nvcc, each launch would fail obscurely.

    The paths are those of FlashInfer's deep_gemm/compiler.cuh, which unlike its build ignores /usr/local/cuda.
    """
    home = os.environ.get("CUDA_HOME")
    nvcc = os.environ.get("TRTLLM_DG_NVCC_COMPILER", f"{home}/bin/nvcc" if home else "nvcc")
    folder = os.environ.get("TRTLLM_DG_CACHE_DIR", f"{os.environ.get('HOME')}/.tensorrt_llm")
    if shutil.which(nvcc) or os.environ.get("TRTLLM_DG_ENABLED") == "0":
        return
    if not any(Path(folder).glob("cache/*/*.cubin")):  # a serving image may have been given them ready-made
        raise UnavailableError(
            f"needs {nvcc} for fp8_block, even with flashinfer-jit-cache: install the CUDA toolkit and set CUDA_HOME"
        )


def _one_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    if isinstance(error, ImportError):
        return f"cannot import FlashInfer ({lines[0]:.200}); reinstall flashinfer-python"
    if any("nvcc" in line and ("not find" in line or "not found" in line or "No such" in line) for line in lines):
        return "needs nvcc to compile its kernels: install the CUDA toolkit and set CUDA_HOME, or flashinfer-jit-cache"
    # A failed build's message is the whole log, in which command lines outnumber complaints.
    complaint = next((line for line in lines if "error:" in line.lower() or "fatal" in line.lower()), lines[0])
    return f"FlashInfer could not load its CUTLASS kernels: {complaint:.300}"
