"""The spaces of the engines' layers, and a backend for each kernel. Only the engine knows what each will accept."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from moe_autotune.backends.flashinfer_cutlass.space import unsafe_release
from moe_autotune.backends.space import Candidates, Space
from moe_autotune.core.device import Device
from moe_autotune.core.formats.fp8_block import FP8_BLOCK, LEAST_FP8_BLOCK, split_block
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import digest
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import MIB, round_up
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.layer.setup import ServerSetup

CLASS = "class"  # the parameter that records what ran. Each other one is an operator of FlashInfer's tuner.
PICKED_BY = "kernel_picked_by"  # in a result's settings: "engine", or "flag"

_LIBRARIES = ("torch", "triton", "flashinfer", "flashinfer_cubin", "cutlass_dsl", "deep_gemm", "humming")
_ALIGNMENT = 256
_MOST_PADDED_ROWS = 255  # for each expert: TRT-LLM's widest tile has 256
_COLD_INPUTS_BYTES = 400 * MIB  # FlashInfer's tuner copies its inputs until they fill three L2 caches
# CuTe-DSL compiles every tactic in the first bucket, and CUTLASS may be built from source.
_FLASHINFER_BUILD_S = 3600.0
_OTHER_BUILD_S = 480.0
_FLASHINFER_NOTE = "FlashInfer may first download or compile this kernel, which can take many minutes."


def layer_backend(engine: str, kernel: str) -> str:
    """The name of the backend that times that engine's layer with that kernel."""
    return f"{engine}_layer_{kernel}"


@dataclass(frozen=True)
class LayerBackend:
    """The `Backend` that times one engine's layer with one kernel."""

    engine: str
    kernel: str  # as the engine's backend flag calls it

    device_kind = "cuda"
    engines = ()
    serves = False

    @property
    def depends_on(self) -> tuple[str, ...]:
        return *ENGINES[self.engine].layer.libraries, *_LIBRARIES

    def __call__(self, problem: Problem, device: Device, setup: ServerSetup | None = None) -> "LayerSpace":
        return LayerSpace(problem, device, self.engine, self.kernel, setup or ServerSetup())


LAYER_BACKENDS = {
    layer_backend(engine.name, kernel): LayerBackend(engine.name, kernel)
    for engine in ENGINES.values()
    for kernel in engine.layer.kernels
}


@dataclass(frozen=True)
class LayerSpace(Space):
    """A bucket's default is what the server would run. FlashInfer's kernels also offer their tuner's other tactics."""

    engine: str
    kernel: str
    setup: ServerSetup

    runner = f"{__package__}.runner:LayerRunner"
    serves = False
    measures_candidates = True

    def __post_init__(self) -> None:
        """Other spaces have these from their class."""
        name = layer_backend(self.engine, self.kernel)
        note = _FLASHINFER_NOTE if self.uses_flashinfer else None
        vars(self).update(name=name, depends_on=LAYER_BACKENDS[name].depends_on, first_use_note=note)

    @property
    def uses_flashinfer(self) -> bool:
        return self.kernel.startswith("flashinfer")

    @property
    def searches(self) -> bool:
        """CUTLASS has a backend of its own, which tunes it within less memory."""
        return self.uses_flashinfer and self.kernel != "flashinfer_cutlass"

    @property
    def splits_blocks(self) -> bool:
        """Whether TP cuts the FP8 blocks and this kernel takes finer ones, where the others have the shard padded."""
        takes_finer = self.kernel in ENGINES[self.engine].layer.splitting_kernels
        is_cut = LEAST_FP8_BLOCK <= split_block(self.problem.intermediate_size) < FP8_BLOCK
        return self.problem.format.block_scaled and takes_finer and is_cut

    @property
    def held_problem(self) -> Problem:
        """The shard that the first rank holds: engines give it whole groups of scales, where TP would cut one."""
        if self.splits_blocks:
            return self.problem
        facts = self.problem.format
        multiple = FP8_BLOCK if facts.block_scaled else facts.scale_group or 1
        return replace(self.problem, intermediate_size=round_up(self.problem.intermediate_size, multiple))

    def conditions(self) -> dict[str, str]:
        return {PICKED_BY: "engine" if self.setup.engine_picks else "flag", "server": digest(self.setup)}

    def _unsupported(self) -> str | None:
        if self.problem.hidden_item_bytes != 2:
            return f"runs in 16 bits, not in {self.problem.precision}"
        return None

    def unavailable(self, versions: Mapping[str, str]) -> str | None:
        """The engine itself says which other library a kernel lacks."""
        if self.engine not in versions:
            return f"needs {self.engine}, which is not installed"
        return unsafe_release(self.problem, versions) if self.kernel == "flashinfer_cutlass" else None

    def default(self, tokens: int) -> Tactic:
        return Tactic(self.name, {CLASS: "unknown"})

    def candidates(self, tokens: int) -> Candidates:
        return Candidates(self.default(tokens))

    def rejects(self, tactic: Tactic, tokens: int) -> str | None:
        if not isinstance(tactic.params.get(CLASS), str):
            return f"its parameters must include {CLASS}"
        for name, value in tactic.params.items():
            if name != CLASS and read_choice(value) is None:
                return f"{name} is {value!r:.60}, not a runner's number and one of FlashInfer's tactics"
        return None

    def staged_bytes(self, tokens: int) -> list[int]:
        """The layer's two inputs: hidden states, and the router's logits."""
        problem = self.problem
        widths = problem.hidden_size, problem.num_experts
        return [round_up(tokens * width * problem.hidden_item_bytes, _ALIGNMENT) for width in widths]

    def workspace_bytes(self, tokens: int) -> int:
        """A bound for any kernel: two buffers with a row for each route, and a quantized copy of one."""
        problem = self._padded
        routes = tokens * problem.top_k
        rows = routes + min(routes, problem.num_local_experts) * _MOST_PADDED_ROWS
        narrow = max(problem.intermediate_size, problem.hidden_size)
        wide = max(problem.up_size, problem.hidden_size)
        return rows * ((narrow + wide) * problem.hidden_item_bytes + problem.intermediate_size)

    def transient_bytes(self, tokens: int) -> int:
        """The staged inputs, those of the start-up batch, and the layer's padded input, quantized input and output."""
        own_bytes = 2 * sum(self.staged_bytes(tokens))
        own_bytes += 3 * tokens * self._padded.hidden_size * self.problem.hidden_item_bytes
        return 2 * own_bytes + _COLD_INPUTS_BYTES if self.uses_flashinfer else own_bytes

    def packing_bytes(self) -> int:
        """The engine's copy of the weights, and another while it shuffles them."""
        return 2 * self._padded.weight_bytes

    def build_allowance_s(self) -> float:
        return _FLASHINFER_BUILD_S if self.uses_flashinfer else _OTHER_BUILD_S

    @property
    def _padded(self) -> Problem:
        """As much as any kernel pads."""
        hidden_size = round_up(self.problem.hidden_size, 256)
        intermediate_size = round_up(self.problem.intermediate_size, 128)
        return replace(self.problem, hidden_size=hidden_size, intermediate_size=intermediate_size)


def write_choice(runner_index: int, tactic: Any) -> str:
    """A parameter's value for one of FlashInfer's tactics, which are numbers or nested sequences of them."""
    return json.dumps([runner_index, tactic], separators=(",", ":"), default=list)


def read_choice(value: object) -> tuple[int, Any] | None:
    """The reverse, with tuples for sequences as FlashInfer reads them. None if it is no such value."""
    try:
        runner_index, tactic = _with_tuples(json.loads(str(value)))
    except (ValueError, TypeError, RecursionError):
        return None
    return (runner_index, tactic) if type(runner_index) is int and runner_index >= 0 else None


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
