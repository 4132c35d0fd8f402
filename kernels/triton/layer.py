"""One schedule, compiled once and then launched for any batch on any rank."""

import functools
from typing import Any, NamedTuple

import torch

from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div
from moe_autotune.kernels.triton.binaries import Binary, resources, with_pdl
from moe_autotune.kernels.triton.call import Launch, Weights
from moe_autotune.kernels.triton.given_scales import scale_strides
from moe_autotune.kernels.triton.launch_list import LaunchList
from moe_autotune.kernels.triton.launches import KERNELS, Sequencer
from moe_autotune.kernels.triton.native_launcher import NativeLauncher, is_plain, is_watched
from moe_autotune.kernels.triton.schedule import Schedule, input_group
from moe_autotune.kernels.triton.scratch import scratch_bytes
from moe_autotune.kernels.weights import Batch, QuantizedBatch, hidden_dtype
from triton import knobs
from triton.runtime import driver

POINTER_ALIGNMENT_BYTES = 16  # what Triton assumes of a pointer that it has seen aligned
_MAX_REGISTERS = 255
_REMEMBERED_SIZES = 512  # decode sizes recur, and a model's layers meet each prefill size in a row


class _Form(NamedTuple):
    """All that a list of launches takes from a batch, but for addresses."""

    tokens: int
    id_dtype: torch.dtype = torch.int32
    weight_dtype: torch.dtype = torch.float32
    scale_strides: tuple[int, int] = (0, 0)  # of a `QuantizedBatch`


class _MetaCall(NamedTuple):
    batch: Batch | QuantizedBatch
    out: torch.Tensor
    workspace: torch.Tensor


class Layer:
    """Runs any weights with the same strides as `weights`, whose matrices must start at aligned addresses.

    The binaries are built from tensors on the meta device and launched directly. So no batch can cause a
    compilation, a process without a GPU builds the very same ones, and a call skips the JIT's dispatch.

    With `quantized_hidden` it takes only a `QuantizedBatch`, and otherwise only a `Batch`.
    """

    def __init__(
        self, problem: Problem, schedule: Schedule, weights: Weights, sm_count: int, quantized_hidden: bool = False
    ) -> None:
        if quantized_hidden and not problem.format.is_fp8:
            raise InputError(f"FP8 hidden states need FP8 weights, not {problem.precision}. Pass them unquantized.")
        self._problem, self._pdl = problem, schedule.pdl
        self._quantized_hidden = quantized_hidden
        self._shapes = {
            name: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            for name, tensor in weights.items()
        }
        self._sequencer = Sequencer(problem, schedule, self._shapes, sm_count, quantized_hidden)
        self._aligned_rows = problem.hidden_size * problem.hidden_item_bytes % POINTER_ALIGNMENT_BYTES == 0
        self._interpreted = knobs.runtime.interpret
        self._workspace_bytes = functools.lru_cache(_REMEMBERED_SIZES)(lambda n: sum(scratch_bytes(problem, n)))
        self._launch_list = functools.lru_cache(_REMEMBERED_SIZES)(self._list_launches)

    def meta_launches(self, tokens: int) -> list[Launch]:
        """The launches for that many tokens, with every tensor on the meta device."""
        return self._sequencer.launches(self._shapes, *self._meta_call(_Form(tokens)), 0)

    @functools.cached_property
    def binaries(self) -> list[Binary]:
        """One for each launch, for the device that is current when they are first asked for."""
        built = [self.compile(launch) for launch in self.meta_launches(1)]
        return list(map(with_pdl, built)) if self._pdl else built

    def compile(self, launch: Launch) -> Binary:
        _hash_in_one_order()
        build = functools.partial(
            launch.kernel.warmup,
            *launch.args,
            grid=launch.grid,
            num_warps=launch.warps,
            num_stages=launch.stages,
            maxnreg=launch.registers,
            enable_fp_fusion=True,  # which Triton 3.10 stops assuming
        )
        used = resources(binary := build())
        if binary.metadata.num_warps != launch.warps:  # specialised warps share out the registers themselves
            return binary
        # Unless it is given a limit, ptxas sometimes spills with registers to spare.
        return build(maxnreg=_MAX_REGISTERS) if used.spill_bytes and used.registers < _MAX_REGISTERS else binary

    def load(self) -> None:
        """Build the binaries and load them on the current device, as the first call otherwise would."""
        if not self._interpreted:
            for binary in self.binaries:
                _ = binary.run  # Triton loads a binary when its launcher is first asked for

    def run(
        self,
        weights: Weights,
        batch: Batch | QuantizedBatch,
        out: torch.Tensor,
        workspace: torch.Tensor,
        first_expert: int,
    ) -> None:
        """Overwrites `out`. It allocates nothing and never waits for the device.

        The batch may also have int64 ids, and router weights in the type of its hidden states.
        """
        tokens = out.shape[0]
        out_address, workspace_address = out.data_ptr(), workspace.data_ptr()
        if (workspace_address | out_address * self._aligned_rows) % POINTER_ALIGNMENT_BYTES:
            raise ValueError(f"The output and the workspace must be aligned to {POINTER_ALIGNMENT_BYTES} bytes.")
        if workspace.numel() < (needed_bytes := self._workspace_bytes(tokens)):
            raise ValueError(f"{tokens:,} tokens need a workspace of {needed_bytes:,} bytes, not {len(workspace):,}.")
        strides = (0, 0)
        if isinstance(batch, QuantizedBatch):
            strides = scale_strides(self._problem, batch.hidden_scale, tokens)
            batch = self._readable(batch, workspace, tokens)
        elif self._aligned_rows and batch.hidden.data_ptr() % POINTER_ALIGNMENT_BYTES:
            # No kernel writes the output until the hidden states have been read.
            batch = batch._replace(hidden=out.copy_(batch.hidden))
        if self._native_launchers is None or is_watched():
            self._run_through_triton(weights, batch, out, workspace, first_expert)
            return
        arguments = [first_expert, out_address]
        for tensor in batch:
            arguments.append(tensor.data_ptr())
        for name in self._shapes:
            arguments.append(weights[name].data_ptr())
        launch_list = self._launch_list(tokens, batch.topk_ids.dtype, batch.topk_weights.dtype, strides)
        launch_list.launch(self._current_stream(), arguments, workspace_address)

    def _readable(self, batch: QuantizedBatch, workspace: torch.Tensor, tokens: int) -> QuantizedBatch:
        """The batch, with its hidden states copied to the workspace unless they are dense and aligned."""
        hidden, width = batch.hidden, self._problem.hidden_size
        if hidden.dtype is not torch.float8_e4m3fn or hidden.shape[1:] != (width,) or hidden.shape[0] < tokens:
            given = f"{hidden.dtype} {list(hidden.shape)}"
            raise InputError(f"With a scale, hidden must be torch.float8_e4m3fn [{tokens}, {width}], not {given}.")
        if hidden.is_contiguous() and not hidden.data_ptr() % POINTER_ALIGNMENT_BYTES:
            return batch
        spare = self._sequencer.carve(workspace, tokens).hidden_fp8
        copy = spare[: tokens * width].view(tokens, width)
        return batch._replace(hidden=copy.copy_(hidden[:tokens]))

    def _run_through_triton(
        self,
        weights: Weights,
        batch: Batch | QuantizedBatch,
        out: torch.Tensor,
        workspace: torch.Tensor,
        first_expert: int,
    ) -> None:
        launches = self._sequencer.launches(weights, batch, out, workspace, first_expert)
        kernels = [launch.kernel for launch in launches] if self._interpreted else self.binaries
        for kernel, launch in zip(kernels, launches, strict=True):
            kernel[launch.grid](*launch.args)

    @functools.cached_property
    def _native_launchers(self) -> list[NativeLauncher] | None:
        if self._interpreted or not all(map(is_plain, self.binaries)):
            return None
        return [NativeLauncher(binary) for binary in self.binaries]

    @functools.cached_property
    def _current_stream(self) -> "functools.partial[int]":
        return functools.partial(driver.active.get_current_stream, driver.active.get_current_device())

    def _list_launches(self, *form: Any) -> LaunchList:
        """For the fields of a `_Form`. Making one in every call would add to a decode step's time."""
        call = self._meta_call(_Form(*form))
        first_expert: Any = object()
        launches = self._sequencer.launches(self._shapes, *call, first_expert)
        placeholders = [first_expert, call.out, *call.batch, *self._shapes.values()]
        return LaunchList(launches, self._native_launchers or [], placeholders)

    def _meta_call(self, form: _Form) -> _MetaCall:
        problem, tokens = self._problem, form.tokens
        empty = functools.partial(torch.empty, device="meta")

        def rows() -> torch.Tensor:
            # Where rows are not aligned, a piece of a batch may start anywhere: the compiler must not see it aligned.
            skipped = 0 if self._aligned_rows else 1
            flat = empty(skipped + tokens * problem.hidden_size, dtype=hidden_dtype(problem))
            return flat[skipped:].view(tokens, problem.hidden_size)

        ids = empty(tokens, problem.top_k, dtype=form.id_dtype)
        route_weights = empty(tokens, problem.top_k, dtype=form.weight_dtype)
        workspace = empty(self._workspace_bytes(tokens), dtype=torch.uint8)
        if not self._quantized_hidden:
            return _MetaCall(Batch(rows(), ids, route_weights), rows(), workspace)
        hidden = empty(tokens, problem.hidden_size, dtype=torch.float8_e4m3fn)
        group = input_group(problem, problem.hidden_size)
        shape = (tokens, ceil_div(problem.hidden_size, group)) if group else (1, 1)
        scale = torch.empty_strided(shape, form.scale_strides, dtype=torch.float32, device="meta")
        return _MetaCall(QuantizedBatch(hidden, ids, route_weights, scale), rows(), workspace)


def _hash_in_one_order() -> list[str]:
    """Triton 3.6 counts a callee's constants in a kernel's cache key only if it has hashed the callee before.

    Our kernels share callees, so two processes that began with different ones would never find each other's builds.
    """
    return [kernel.cache_key for kernel in KERNELS]
