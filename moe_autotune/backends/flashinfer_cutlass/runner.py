"""Runs `flashinfer.fused_moe.cutlass_fused_moe` with our tactic and our workspace, never through its profiler."""

import functools

import torch

from moe_autotune.backends.flashinfer_cutlass.inputs import quantize_fp8, quantize_mxfp8, shaped
from moe_autotune.backends.flashinfer_cutlass.library import CutlassLibrary, profile_ids
from moe_autotune.backends.flashinfer_cutlass.packing import ARGUMENTS, MIXED_SCALES, QUANT_SCALES, pack_weights
from moe_autotune.backends.flashinfer_cutlass.space import FALLBACK_ID, STAGES, CutlassSpace, fuses_finalize
from moe_autotune.backends.runner import Packed, Runner
from moe_autotune.backends.space import Candidates
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.kernel_rounding import DEFAULT_ROUNDING, WEIGHT_ONLY, Rounding, roundings_of
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import format_bytes
from moe_autotune.kernels.weights import Batch, ExpertWeights


class CutlassRunner(Runner[CutlassSpace]):
    def __init__(self, space: CutlassSpace, device: torch.device) -> None:
        super().__init__(space, device)
        self._library_that = functools.cache(functools.partial(CutlassLibrary, space, device))

    @property
    def _library(self) -> CutlassLibrary:
        """With the longest lists that the problem allows, and so the largest workspace."""
        return self._library_that(fuses_finalize=not self.problem.deterministic)

    def _library_for(self, tactic: Tactic) -> CutlassLibrary:
        return self._library_that(fuses_finalize=fuses_finalize(self.problem, tactic.params))

    def prepare(self) -> None:
        _ = self._library

    def roundings(self) -> tuple[Rounding, ...]:
        if self.problem.precision is Precision.NVFP4:
            return roundings_of(self.space.name, Precision.NVFP4, e8m0=False)
        return (WEIGHT_ONLY if self.space.has_mixed_input else DEFAULT_ROUNDING,)

    def candidates(self, tokens: int) -> Candidates:
        library = self._library_for(self.space.default(tokens))
        return self.space.candidates_among(tokens, library.stage_ids, library.can_launch)

    def cannot_run(self, tactic: Tactic) -> str | None:
        library = self._library_for(tactic)
        for stage, tactic_id, ids in zip(STAGES, profile_ids(tactic), library.stage_ids, strict=True):
            if tactic_id != FALLBACK_ID and tactic_id not in ids:
                return f"this FlashInfer build's {stage} ids are {ids.start} to {ids.stop - 1}, not {tactic_id}"
            if tactic_id in library.misfits:
                return f"the tiles of {stage} id {tactic_id} do not divide this layer"
        return None

    def workspace_bytes(self, tokens: int) -> int:
        return self.space.workspace_bytes(tokens) + max(self._excess_bytes(tokens), 0)

    def notes(self, tokens: int) -> list[str]:
        if not (excess := self._excess_bytes(tokens)):
            return []
        planned = self.space.call_memory().workspace_bytes(tokens)
        return [
            f"FlashInfer asks for {format_bytes(planned + excess)} of workspace at {tokens:,} tokens, "
            f"{abs(excess):,} bytes {'more' if excess > 0 else 'less'} than the plan's estimate. The larger is used."
        ]

    def pack(self, weights: ExpertWeights, *, consume: bool = False) -> Packed:
        interleaver = self._library if self.space.has_mixed_input else None
        return pack_weights(self.problem, weights, consume=consume, interleaver=interleaver)

    def run(
        self,
        tactic: Tactic,
        packed: Packed,
        batch: Batch,
        out: torch.Tensor,
        workspace: torch.Tensor,
        first_expert: int,
    ) -> None:
        library, (tokens, width) = self._library_for(tactic), out.shape
        sizes = self.space.staging_bytes(tokens)
        staging: dict[str, torch.Tensor] = {}
        if sizes:
            *buffers, workspace = workspace.split([*sizes.values(), len(workspace) - sum(sizes.values())])
            staging = dict(zip(sizes, buffers, strict=True))
        hidden, ids, result = batch.hidden, batch.topk_ids, out
        if "padded_input" in staging:
            shape = (tokens, packed["fc2_expert_weights"].shape[1])
            hidden, result = (shaped(staging[name], out.dtype, *shape) for name in ("padded_input", "padded_output"))
            hidden[:, :width] = batch.hidden
            hidden[:, width:] = 0
        ep_rank = first_expert // self.problem.num_local_experts
        if "shifted_ids" in staging:  # the kernel takes every rank to hold as many experts, so pose as the first
            ids, ep_rank = torch.sub(ids, first_expert, out=shaped(staging["shifted_ids"], ids.dtype, *ids.shape)), 0
        # The kernel's own part of the workspace is free until it starts, and always has four bytes per input value.
        hidden, input_scales = self._quantized(hidden, packed, staging, scratch=workspace)
        scale_names = MIXED_SCALES if self.space.has_mixed_input else QUANT_SCALES.get(self.problem.precision, ())
        library.fused_moe(
            input=hidden,
            input_sf=input_scales,
            swizzled_input_sf=input_scales is None,
            token_selected_experts=ids,
            token_final_scales=batch.topk_weights,
            quant_scales=[packed[name] for name in scale_names],
            output=result,
            ep_rank=ep_rank,
            profile_ids=profile_ids(tactic),
            workspace_buffer=workspace,
            **{name: packed.get(name) for name in ARGUMENTS},
            **library.options,
        )
        if result is not out:
            out.copy_(result[:, :width])

    def _quantized(
        self, hidden: torch.Tensor, packed: Packed, staging: dict[str, torch.Tensor], scratch: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The input and its scales as the kernel takes them. For NVFP4 and block FP8 it quantizes by itself."""
        if "quantized_input" not in staging:
            return hidden, None
        tokens, width = hidden.shape
        values = shaped(staging["quantized_input"], torch.float8_e4m3fn, tokens, width)
        if self.problem.precision is Precision.FP8:
            quantize_fp8(hidden, packed["input_scale"], values, scratch)
            return values, None
        exponents = shaped(staging["input_scales"], torch.uint8, tokens, width // 32)
        quantize_mxfp8(hidden, values, exponents, scratch)
        return values, exponents

    def _excess_bytes(self, tokens: int) -> int:
        return self._library.workspace_bytes(tokens) - self.space.call_memory().workspace_bytes(tokens)
