"""What vLLM's and SGLang's Triton kernels share, one being a fork of the other. Tactics use their names."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

from moe_autotune.backends.space import Candidates, Space, outside_choices
from moe_autotune.backends.tile_prior import CHOICES, TILE_PARAMETERS, config_scores, tile_scores
from moe_autotune.core.device import Family
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK, LEAST_FP8_BLOCK, split_block
from moe_autotune.core.tactic import Params, Tactic
from moe_autotune.core.units import ceil_div, format_bytes, round_up

DOWN = "down_"  # the prefix of parameters that only the second GEMM takes

# Wider than what search tries, since the baseline may be any row of an engine's own tables.
_LIMITS: dict[str, tuple[object, ...]] = {
    "BLOCK_SIZE_M": (8, 16, 32, 64, 128, 256, 512),
    "BLOCK_SIZE_N": (16, 32, 64, 128, 256, 512),
    "BLOCK_SIZE_K": (16, 32, 64, 128, 256, 512),
    "GROUP_SIZE_M": tuple(range(1, 257)),
    "num_warps": (1, 2, 4, 8, 16, 32),
    "num_stages": tuple(range(1, 11)),
}
_TRITON_DEFAULTS = {"num_warps": 4, "num_stages": 3}
_LEADING_TILES = 8
_MOST_PADDING = 1.25
_WARP_THREADS, _MAX_REGISTERS = 32, 255
_LARGEST_BLOCK_M = max(CHOICES["BLOCK_SIZE_M"])

Config = Mapping[str, Any]  # one row of an engine's table
SearchStage = tuple[Params, ...]


class Block(NamedTuple):
    """The weights that share one FP8 scale."""

    rows: int
    depth: int


def config_of(*values: int) -> dict[str, int]:
    """BLOCK_SIZE_M, _N and _K, GROUP_SIZE_M, num_warps and num_stages under their names."""
    return dict(zip(CHOICES, values, strict=True))


def up_config(params: Params) -> dict[str, Any]:
    """The first GEMM's row of a table."""
    return {name: value for name, value in params.items() if not name.startswith(DOWN)}


def down_config(params: Params) -> dict[str, Any]:
    """The second GEMM's row. Both GEMMs read one sorted list of rows, so they share BLOCK_SIZE_M."""
    own = {name.removeprefix(DOWN): value for name, value in params.items() if name.startswith(DOWN)}
    return {**{name: params[name] for name in CHOICES}, **own}


class EngineTritonSpace(Space):
    """A stock engine's Triton path, which is tuned to be exported as a table."""

    serves = False
    compiles = True
    builds_per_trial = 7  # one row of a table builds both GEMMs, and again for some batch sizes
    configures_down: ClassVar[bool] = False  # whether the second GEMM can have parameters of its own

    @abstractmethod
    def heuristic(self, tokens: int) -> Config:
        """What the engine uses when it has no table for this shape."""

    @abstractmethod
    def table_name(self) -> str:
        """The name of the file that the engine looks for."""

    @abstractmethod
    def blocks(self) -> tuple[Block, Block]:
        """Of each GEMM. Where TP cuts the checkpoint's blocks, the engine repeats their scales onto smaller ones."""

    def _unsupported(self) -> str | None:
        problem = self.problem
        if problem.precision not in (Precision.BF16, Precision.FP16, Precision.FP8, Precision.FP8_BLOCK):
            return f"tunes bf16, fp16, fp8 and fp8_block, not {problem.precision}"
        if reason := self.device.lacks(problem.precision):
            return reason
        if self._block_scales and problem.hidden_size % FP8_BLOCK:
            return f"tunes fp8_block only where the hidden size is a multiple of {FP8_BLOCK}"
        if self._block_scales and problem.intermediate_size % LEAST_FP8_BLOCK:
            return f"tunes fp8_block only where the local intermediate size is a multiple of {LEAST_FP8_BLOCK}"
        return None

    def default(self, tokens: int) -> Tactic:
        return self.tactic_from(self.heuristic(tokens))

    def tactic_from(self, up: Config, down: Config | None = None) -> Tactic:
        """The tactic for rows of the engine's tables, with what they leave unsaid filled in."""
        params = self._complete(up)
        if down is not None:
            own = {**self._complete(down), "BLOCK_SIZE_M": params["BLOCK_SIZE_M"]}
            if own != down_config(params):
                params |= {DOWN + name: value for name, value in own.items() if name != "BLOCK_SIZE_M"}
        return Tactic(self.name, params)

    def _complete(self, config: Config) -> dict[str, Any]:
        known = {**_TRITON_DEFAULTS, **config}
        params = {name: known[name] for name in (*CHOICES, "USE_TMA") if name in known}
        if self._block_scales:  # vLLM clamps it likewise; SGLang would apply one block's scale to the next
            params["BLOCK_SIZE_K"] = min(params["BLOCK_SIZE_K"], self._deepest_tile)
        return params

    def candidates(self, tokens: int) -> Candidates:
        """First the likeliest form of each leading tile, then the rest by their chance of winning."""
        problem, device = self.problem, self.device
        tiles = dict.fromkeys(tile for tile in tile_scores(problem, device, tokens) if self._suits(tile, tokens))
        configs = [values for values in config_scores(problem, device, tokens) if values[:TILE_PARAMETERS] in tiles]
        configs = [values for values in configs if self._fits(config_of(*values))]
        likeliest = {values[:TILE_PARAMETERS]: values for values in reversed(configs)}
        leading = [likeliest[tile] for tile in tiles if tile in likeliest][:_LEADING_TILES]
        first = tuple(config_of(*values) for values in dict.fromkeys(leading + configs))
        return Candidates(self.default(tokens), (first, *self._later_stages(first)))

    @abstractmethod
    def _later_stages(self, configs: SearchStage) -> list[SearchStage]:
        """What only this engine lets a table say, given the configurations of the first stage."""

    def _suits(self, tile: tuple[int, ...], tokens: int) -> bool:
        """Whether the tile is neither mostly padding nor wider than a block of scales."""
        problem, (rows, columns, depth) = self.problem, tile
        return (
            (rows <= 64 or rows < 2 * tokens)  # 64 rows buy Hopper's faster instruction, however few are used
            and _divides_either(columns, "BLOCK_SIZE_N", problem.up_size, problem.hidden_size)
            and _divides_either(depth, "BLOCK_SIZE_K", problem.hidden_size, problem.intermediate_size)
            and not (self._block_scales and depth > self._deepest_tile)
        )

    def _fits(self, config: Config) -> bool:
        """In shared memory and in registers. A main loop that spills is also the slowest to compile."""
        sums = config["BLOCK_SIZE_M"] * config["BLOCK_SIZE_N"] // (_WARP_THREADS * config["num_warps"])
        # Block scales need the product of one K tile beside the running sum.
        registers = sums * (self._block_scales + (not self.device.has_tensor_memory))
        return registers <= _MAX_REGISTERS and self.shared_bytes(config) <= self.device.shared_bytes

    def shared_bytes(self, config: Config) -> int:
        """The shared memory that holds the main loop's operands: a lower bound on what the kernel uses."""
        rows, columns, depth = (config[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
        is_fp8 = self.problem.format.is_fp8
        swapped = is_fp8 and self.device.family is Family.HOPPER and columns >= 64
        # wgmma and tcgen05 read operands from shared memory; mma.sync holds one stage in registers.
        in_place = self.device.has_wide_mma and (rows >= 64 or swapped)
        buffers = max(config["num_stages"] - (not in_place), 1)
        return buffers * (rows + columns) * depth * (1 if is_fp8 else 2)

    def rejects(self, tactic: Tactic, tokens: int) -> str | None:
        params = tactic.params
        limits = dict(_LIMITS)
        if self.configures_down and any(name.startswith(DOWN) for name in params):
            limits |= {DOWN + name: values for name, values in _LIMITS.items() if name != "BLOCK_SIZE_M"}
            limits |= {DOWN + "USE_TMA": (False, True)} if DOWN + "USE_TMA" in params else {}
        limits |= {"USE_TMA": (False, True)} if "USE_TMA" in params else {}
        if reason := outside_choices(params, limits):
            return reason
        for config in (up_config(params), down_config(params)):
            if self._block_scales and config["BLOCK_SIZE_K"] > self._deepest_tile:
                return f"BLOCK_SIZE_K is {config['BLOCK_SIZE_K']}, more than one block of {self._deepest_tile} scales"
            # One stage fewer, because a row of the engine's own tables must never be refused on an estimate.
            least_bytes = self.shared_bytes({**config, "num_stages": config["num_stages"] - 1})
            if least_bytes > self.device.shared_bytes:
                return f"it needs more than the {format_bytes(self.device.shared_bytes)} of shared memory"
        return None

    def builds(self, tactic: Tactic, tokens: int) -> list[Hashable]:
        up = up_config(tactic.params)
        down = down_config(tactic.params) if self.configures_down else up
        sizes = self._size_class(tokens, up["BLOCK_SIZE_M"])
        writes_sorted = self.configures_down and down.get("USE_TMA", False)
        return [("up", _row_key(up), sizes, writes_sorted), ("down", _row_key(down), sizes)]

    @abstractmethod
    def _size_class(self, tokens: int, tile_rows: int) -> Hashable:
        """Equal for the batch sizes that share a build."""

    @property
    @abstractmethod
    def _sorted_experts(self) -> int:
        """Among how many the engine sorts the rows."""

    def padded_rows(self, tokens: int, tile_rows: int = _LARGEST_BLOCK_M) -> int:
        """The most rows once sorted, with each expert's padded to whole tiles."""
        rows = tokens * self.problem.top_k
        return rows + min(rows, self._sorted_experts) * (tile_rows - 1)

    def _index_bytes(self, tokens: int) -> int:
        """The sorted rows, and each tile's expert."""
        padded = self.padded_rows(tokens)
        return 4 * (padded + ceil_div(padded, 8) + 8)

    def _quantized_bytes(self, rows: int, depth: int) -> int:
        """An FP8 copy of a GEMM's input, with its scales."""
        if not self.problem.format.is_fp8:
            return 0
        block = split_block(self.problem.intermediate_size)
        scales = ceil_div(depth, block) if self._block_scales else int(self.problem.per_channel)
        return rows * (depth + 4 * scales)

    @property
    def _deepest_tile(self) -> int:
        """With block scales. A kernel applies one scale to a whole K tile."""
        return self.blocks()[0].depth

    @property
    def _block_scales(self) -> bool:
        return self.problem.format.block_scaled

    def _name_stem(self, device_name: str, separator: str) -> str:
        problem, block = self.problem, self.blocks()[0]
        return (
            f"E={problem.num_local_experts},N={problem.intermediate_size},device_name={device_name}"
            + (",dtype=fp8_w8a8" if problem.format.is_fp8 else "")
            + (f",block_shape=[{block.rows}{separator}{block.depth}]" if self._block_scales else "")
        )


def int_class(value: int) -> tuple[bool, bool]:
    """What Triton compiles into a kernel about an integer argument."""
    return value == 1, value % 16 == 0


def _row_key(config: Config) -> Hashable:
    return frozenset(config.items())


def _divides_either(width: int, parameter: str, *sizes: int) -> bool:
    return width == CHOICES[parameter][0] or any(round_up(size, width) <= _MOST_PADDING * size for size in sizes)
