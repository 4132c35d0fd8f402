"""One schedule, compiled once and then launched for any batch on any rank."""

import functools

import torch

from moe_autotune.kernels.triton.binaries import Binary, resources
from moe_autotune.kernels.triton.launches import Launch, Sequencer, Weights
from moe_autotune.kernels.triton.schedule import Schedule
from moe_autotune.kernels.triton.scratch import scratch_bytes
from moe_autotune.kernels.weights import Batch, hidden_dtype
from moe_autotune.problem import Problem
from triton import knobs

POINTER_ALIGNMENT_BYTES = 16  # what Triton assumes of a pointer that it has seen aligned
_MAX_REGISTERS = 255


class Layer:
    """Runs any weights with the same strides as `weights`, whose matrices must start at aligned addresses.

    The binaries are built from tensors on the meta device and launched directly. So no batch can cause a
    compilation, a process without a GPU builds the very same ones, and a call skips the JIT's dispatch.
    """

    def __init__(self, problem: Problem, schedule: Schedule, weights: Weights, sm_count: int) -> None:
        self._problem, self._pdl = problem, schedule.pdl
        self._shapes = {
            name: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            for name, tensor in weights.items()
        }
        self._sequencer = Sequencer(problem, schedule, self._shapes, sm_count)
        self._aligned_rows = problem.hidden_size * problem.hidden_item_bytes % POINTER_ALIGNMENT_BYTES == 0
        self._interpreted = knobs.runtime.interpret

    def meta_launches(self, tokens: int) -> list[Launch]:
        """The launches for that many tokens, with every tensor on the meta device."""
        problem = self._problem
        empty = functools.partial(torch.empty, device="meta")
        # Where rows are not aligned, a piece of a batch may start anywhere, so the compiler must not see it aligned.
        skipped = 0 if self._aligned_rows else 1
        size = (tokens, problem.hidden_size)
        rows = empty(skipped + size[0] * size[1], dtype=hidden_dtype(problem))[skipped:].view(size)
        batch = Batch(
            rows, empty(tokens, problem.top_k, dtype=torch.int32), empty(tokens, problem.top_k, dtype=torch.float32)
        )
        workspace = empty(sum(scratch_bytes(problem, tokens)), dtype=torch.uint8)
        return self._sequencer.launches(self._shapes, batch, rows, workspace, 0)

    @functools.cached_property
    def binaries(self) -> list[Binary]:
        """One for each launch, for the device that is current when they are first asked for."""
        return [self._compile(launch) for launch in self.meta_launches(1)]

    def run(
        self, weights: Weights, batch: Batch, out: torch.Tensor, workspace: torch.Tensor, first_expert: int
    ) -> None:
        """Overwrites `out`. It allocates nothing and never waits for the device."""
        if (workspace.data_ptr() | out.data_ptr() * self._aligned_rows) % POINTER_ALIGNMENT_BYTES:
            raise ValueError(f"The output and the workspace must be aligned to {POINTER_ALIGNMENT_BYTES} bytes.")
        if self._aligned_rows and batch.hidden.data_ptr() % POINTER_ALIGNMENT_BYTES:
            # Only the last kernel writes the output, and by then the hidden states have been read.
            batch = batch._replace(hidden=out.copy_(batch.hidden))
        launches = self._sequencer.launches(weights, batch, out, workspace, first_expert)
        kernels = [launch.kernel for launch in launches] if self._interpreted else self.binaries
        for kernel, launch in zip(kernels, launches, strict=True):
            kernel[launch.grid](*launch.args)

    def _compile(self, launch: Launch) -> Binary:
        build = functools.partial(
            launch.kernel.warmup,
            *launch.args,
            grid=launch.grid,
            num_warps=launch.warps,
            num_stages=launch.stages,
            launch_pdl=self._pdl,
            enable_fp_fusion=True,  # which Triton 3.10 stops assuming
        )
        used = resources(binary := build())
        # Unless it is given a limit, ptxas sometimes spills with registers to spare.
        return build(maxnreg=_MAX_REGISTERS) if used.spill_bytes and used.registers < _MAX_REGISTERS else binary
