"""What the runners of vLLM's and SGLang's Triton kernels share: the baseline, the weights and compiling."""

import dataclasses
import functools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moe_autotune.backends.runner import Packed, Runner
from moe_autotune.backends.space import Candidates, Compiled
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.formats.fp8_block.codec import refined_scales
from moe_autotune.core.formats.kernel_rounding import DEFAULT_ROUNDING, Rounding
from moe_autotune.core.tactic import Tactic
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.plugin.seams import why_unusable
from moe_autotune.engines.triton.space import Block, Config, EngineTritonSpace, down_config, up_config
from moe_autotune.kernels.triton.binaries import compiling_for, resources
from moe_autotune.kernels.weights import ExpertWeights, gemm_sizes, hidden_dtype, projection_layout


class MetaGemm(NamedTuple):
    """One GEMM's tensors on the meta device, shaped as when serving."""

    is_down: bool
    inputs: Tensor  # quantized already, where the weights are
    input_scale: Tensor | None
    weight: Tensor
    weight_scale: Tensor | None
    bias: Tensor | None
    out: Tensor  # [tokens, top_k, columns]
    topk_weights: Tensor
    options: dict[str, Any]  # the keywords that both engines' launchers take


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


class EngineTritonRunner(Runner[EngineTritonSpace]):
    """Times the installed engine's own kernel, because a winner for ours is not a winner for theirs."""

    @abstractmethod
    def _load(self) -> None:
        """Import the engine, and set up what its layer would."""

    @abstractmethod
    def _stock_configs(self, tokens: int) -> tuple[Config, Config | None]:
        """The rows that the engine would look up for its two GEMMs."""

    @abstractmethod
    def _launches(self, up: Config, down: Config, tokens: int) -> list[Launch]:
        """What the engine's launcher would ask of Triton on `space.device`."""

    def prepare(self) -> None:
        with self._known_release():
            self._load()
            self._stock_configs(1)

    def candidates(self, tokens: int) -> Candidates:
        """The default is what the engine would use today, from its own table if it has one."""
        offered, stock = self.space.candidates(tokens), self._stock_tactic(tokens)
        return offered if self.space.rejects(stock, tokens) else dataclasses.replace(offered, default=stock)

    def notes(self, tokens: int) -> list[str]:
        if reason := self.space.rejects(self._stock_tactic(tokens), tokens):
            return [f"The baseline is the engine's built-in default, not the row in its table: {reason}."]
        return []

    def pack(self, weights: ExpertWeights, *, consume: bool = False) -> Packed:
        packed = {name: tensor.contiguous() for name, tensor in weights.tensors().items()}
        if self.problem.format.is_fp8:
            for (name, sizes), block in zip(gemm_sizes(self.problem).items(), self.space.blocks(), strict=True):
                packed[f"{name}_scale"] = self._engine_scale(packed[f"{name}_scale"], block, *sizes)
        return packed

    def _engine_scale(self, scale: Tensor, block: Block, columns: int, depth: int) -> Tensor:
        """A weight's, as the engines hold it."""
        if self._splits_blocks:
            return refined_scales(scale, block, columns, depth)
        return scale.unsqueeze(-1) if self.problem.per_channel else scale

    def roundings(self) -> tuple[Rounding, ...]:
        if not self._splits_blocks:
            return (DEFAULT_ROUNDING,)
        up, down = self.space.blocks()
        return (Rounding(input_blocks=(up.depth, down.depth)),)

    def launches(self, tactic: Tactic, tokens: int) -> list[Launch]:
        """The two launches of the engine's GEMM kernel, on meta tensors."""
        with self._known_release():
            return self._launches(up_config(tactic.params), down_config(tactic.params), tokens)

    def build(self, tactic: Tactic, tokens: int, index: int) -> Compiled:
        launch = self.launches(tactic, tokens)[index]  # first, because importing SGLang moves Triton's cache
        with compiling_for(self.space.device.arch):
            binary = launch.kernel.warmup(*launch.args, grid=(1,), **launch.options)
            return Compiled(*resources(binary))

    def _stock_tactic(self, tokens: int) -> Tactic:
        return self.space.tactic_from(*self._stock_configs(tokens))

    @contextmanager
    def _known_release(self) -> Iterator[None]:
        """The engines' MoE functions are not public, so another release may lack them or take other arguments."""
        try:
            yield
        except (ImportError, AttributeError, TypeError) as error:
            (engine,) = self.space.engines
            raise UnavailableError(why_unusable(ENGINES[engine], error)) from error

    @property
    def _block_shape(self) -> list[int] | None:
        """The first GEMM's, which also names the engine's table."""
        return list(self.space.blocks()[0]) if self.problem.format.block_scaled else None

    @property
    def _splits_blocks(self) -> bool:
        return self.problem.format.block_scaled and self.problem.intermediate_size % FP8_BLOCK > 0

    @property
    def _lookup_key(self) -> tuple[tuple[int, ...], tuple[int, ...], int, str | None]:
        """The first arguments of either engine's `try_get_optimal_moe_config`."""
        problem = self.problem
        up, down = ((problem.num_local_experts, *sizes) for sizes in gemm_sizes(problem).values())
        return up, down, problem.top_k, "fp8_w8a8" if problem.format.is_fp8 else None

    def _expert_map(self, first_expert: int) -> Tensor | None:
        """Each global id's local one, or -1. As in the engines, there is none without expert parallelism."""
        problem = self.problem
        if problem.ep_size == 1:
            return None
        return _expert_map(problem.num_experts, first_expert, problem.num_local_experts, self.device)

    def _meta_gemms(self, tokens: int) -> Iterator[MetaGemm]:
        problem = self.problem
        for (name, (columns, depth)), block in zip(gemm_sizes(problem).items(), self.space.blocks(), strict=True):
            is_down, layout = name == "down", projection_layout(problem, columns, depth)
            weights = {part: meta_tensor(*shape, dtype=dtype) for part, (shape, dtype) in layout.items()}
            rows = tokens * (problem.top_k if is_down else 1)
            input_scale, weight_scale = weights.get("input_scale"), weights.get("scale")
            if weight_scale is not None:
                weight_scale = self._engine_scale(weight_scale, block, columns, depth)
            if weight_scale is not None and input_scale is None:
                input_scale = meta_tensor(rows, 1 if problem.per_channel else depth // block.depth, dtype=torch.float32)
            yield MetaGemm(
                is_down=is_down,
                inputs=meta_tensor(rows, depth, dtype=weights["weight"].dtype),
                input_scale=input_scale,
                weight=weights["weight"],
                weight_scale=weight_scale,
                bias=weights.get("bias"),
                out=meta_tensor(tokens, problem.top_k, columns, dtype=hidden_dtype(problem)),
                topk_weights=meta_tensor(tokens, problem.top_k, dtype=torch.float32),
                options=self._launch_options(is_down, block),
            )

    def _launch_options(self, is_down: bool, block: Block) -> dict[str, Any]:
        problem = self.problem
        return {
            "mul_routed_weight": is_down,
            "top_k": 1 if is_down else problem.top_k,
            "compute_type": tl.float16 if hidden_dtype(problem) is torch.float16 else tl.bfloat16,
            "use_fp8_w8a8": problem.format.is_fp8,
            **dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"), False),
            "per_channel_quant": problem.per_channel,
            "block_shape": list(block) if problem.format.block_scaled else None,
        }

    def _scale_options(self, packed: Packed) -> dict[str, Tensor | None]:
        """Under both engines' names."""
        return {
            "w1_scale": packed.get("gate_up_scale"),
            "w2_scale": packed.get("down_scale"),
            "a1_scale": packed.get("gate_up_input_scale"),
            "a2_scale": packed.get("down_input_scale"),
        }


def meta_tensor(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@contextmanager
def replaced(target: object, **values: object) -> Iterator[None]:
    """Set attributes that already exist, until the block ends."""
    originals = {name: getattr(target, name) for name in values}
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(target, name, value)


@contextmanager
def recorded_launches(module: ModuleType) -> Iterator[list[Launch]]:
    """Collect the launches of an engine module's `fused_moe_kernel`, in place of running them."""
    kernel, launches = module.fused_moe_kernel, []

    def record(*args: Any, **options: Any) -> None:
        launches.append(Launch(kernel, args, options))

    with replaced(module, fused_moe_kernel=defaultdict(lambda: record)):  # a launch is `kernel[grid](...)`
        yield launches


@functools.cache
def _expert_map(num_experts: int, first_expert: int, num_local_experts: int, device: torch.device) -> Tensor:
    local_ids = torch.arange(num_experts, dtype=torch.int32, device=device) - first_expert
    return local_ids.masked_fill((local_ids < 0) | (local_ids >= num_local_experts), -1)
