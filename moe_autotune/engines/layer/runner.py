"""Runs an engine's own layer. It routes by itself, so a batch reaches it as the logits that give that routing."""

import contextlib
import json
import os
import pkgutil
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from moe_autotune.backends.runner import Packed, Runner
from moe_autotune.backends.space import Candidates
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.formats.kernel_rounding import DEFAULT_ROUNDING, Rounding, roundings_of
from moe_autotune.core.tactic import Tactic
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.layer.layer import EngineLayer
from moe_autotune.engines.layer.space import CLASS, LayerSpace
from moe_autotune.engines.layer.split_blocks import finer_blocks, load_split
from moe_autotune.engines.plugin.seams import why_unusable
from moe_autotune.kernels.weights import Batch, ExpertWeights, hidden_dtype

if TYPE_CHECKING:
    from moe_autotune.engines.layer.flashinfer_tuner import FlashInferTuner

_UNCHOSEN_LOGIT = -60.0  # far below the logarithm of any router weight, and yet no infinity
_GAVE_UP = "FlashInfer's tuner lacked memory or could run no tactic here, so the default may not be the server's"


def import_layer(space: LayerSpace) -> type[EngineLayer]:
    timed = ENGINES[space.engine].layer
    # Before the engine is imported, which reads some of them.
    os.environ.update(space.setup.variables, **timed.variables)
    try:
        return pkgutil.resolve_name(timed.builder)
    except ImportError as error:
        raise UnavailableError(why_unusable(ENGINES[space.engine], error)) from error


class LayerRunner(Runner[LayerSpace]):
    """Unlike other runners it holds its weights, and serves only the problem's first rank."""

    def __init__(self, space: LayerSpace, device: torch.device) -> None:
        super().__init__(space, device)
        self.problem = space.held_problem
        self.result: Tensor | None = None  # of the last call, or of each replay of the last one that was captured
        self._tuner: FlashInferTuner | None = None
        self._input_blocks: tuple[int, int] | None = None

    def prepare(self) -> None:
        self.layer = import_layer(self.space)(self.space, self.device)
        if self.space.splits_blocks:
            (_, up_depth), (_, down_depth) = finer_blocks(self.layer.experts)
            self._input_blocks = up_depth, down_depth
        if self.space.uses_flashinfer:
            from moe_autotune.engines.layer.flashinfer_tuner import FlashInferTuner

            self._tuner = FlashInferTuner()

    def roundings(self) -> tuple[Rounding, ...]:
        own = roundings_of(self.layer.chosen_class, self.problem.precision, e8m0=self.layer.uses_e8m0)
        has_our_plugin = any(name.startswith("MOE_AUTOTUNE_") for name, _ in self.space.setup.variables)
        if has_our_plugin:
            own += (DEFAULT_ROUNDING,)
        return tuple(dict.fromkeys(replace(rounding, input_blocks=self._input_blocks) for rounding in own))

    def pack(self, weights: ExpertWeights, *, consume: bool = False) -> Packed:
        if self.space.splits_blocks:
            load_split(self.layer.experts, weights)
        else:
            self.layer.load(weights)
        if consume:
            for tensor in weights.tensors().values():
                tensor.set_(torch.UntypedStorage(0, device=tensor.device))  # the engine is about to need this room
        self.layer.finish_loading()
        return {}

    def candidates(self, tokens: int) -> Candidates:
        """Runs the layer on a random batch, as a server does when it starts."""
        hidden, logits = self._random_inputs(tokens)

        def forward() -> None:
            self.layer.forward(hidden, logits)

        if self._tuner is None:
            forward()
            return Candidates(self._tactic({}))
        untuned = self._tuner.look_up(forward)
        is_tuned_at_start = tokens <= self.space.setup.startup_tuned_tokens
        if not (is_tuned_at_start or self.space.searches):
            return Candidates(self._tactic(untuned.choices))
        tuned = self._tuner.tune(forward, tokens)
        default = self._tactic(untuned.choices | tuned.choices if is_tuned_at_start else untuned.choices)
        if not tuned.is_complete:
            return Candidates(default, doubt=_GAVE_UP)
        if not (self.space.searches and tuned.entries):
            return Candidates(default)
        stages = tuple(tuple({name: other} for other in others) for name, others in tuned.others.items() if others)
        return Candidates(default, stages, opaque=True, tuner_entries=json.dumps(tuned.entries))

    def workspace_bytes(self, tokens: int) -> int:
        return sum(self.space.staged_bytes(tokens))

    def borrowed_bytes(self) -> int:
        return self.layer.workspace_bytes

    def stage(self, batch: Batch, workspace: Tensor) -> None:
        hidden, logits = self._staged(workspace, len(batch.hidden))
        hidden.copy_(batch.hidden)
        # Relative to the largest, so that the weights that matter most lose least in 16 bits.
        relative = batch.topk_weights / batch.topk_weights.amax(1, keepdim=True)
        logits.fill_(_UNCHOSEN_LOGIT)
        logits.scatter_(1, batch.topk_ids.long(), relative.log().to(logits.dtype))

    def run(
        self, tactic: Tactic, packed: Packed, batch: Batch, out: Tensor, workspace: Tensor, first_expert: int
    ) -> None:
        self.result = None
        with self._tuner.forced(tactic.params) if self._tuner else contextlib.nullcontext():
            self.result = self.layer.forward(*self._staged(workspace, len(out)))

    def collect(self, out: Tensor) -> None:
        assert self.result is not None
        out.copy_(self.result[:, : out.shape[1]])

    def _tactic(self, choices: dict[str, str]) -> Tactic:
        return Tactic(self.space.name, {CLASS: self.layer.ran_class, **choices})

    def _staged(self, workspace: Tensor, tokens: int) -> list[Tensor]:
        sizes = self.space.staged_bytes(tokens)
        parts = workspace[: sum(sizes)].view(hidden_dtype(self.problem)).split([size // 2 for size in sizes])
        widths = self.problem.hidden_size, self.problem.num_experts
        return [part[: tokens * width].view(tokens, width) for part, width in zip(parts, widths, strict=True)]

    def _random_inputs(self, tokens: int) -> list[Tensor]:
        self.result = None
        generator = torch.Generator(self.device).manual_seed(tokens)
        options = {"generator": generator, "device": self.device, "dtype": hidden_dtype(self.problem)}
        widths = self.problem.hidden_size, self.problem.num_experts
        return [torch.randn(tokens, width, **options) for width in widths]  # type: ignore[call-overload]
