"""SGLang's Triton path without torch. Defaults, names and sizes follow its moe_runner/triton_utils."""

from collections.abc import Hashable

from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK, split_block
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.core.units import KIB, round_up
from moe_autotune.engines.triton.space import DOWN, Block, Config, EngineTritonSpace, SearchStage, config_of, int_class

ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "relu2": "relu2"}  # SGLang's names
_SMALL_SHARED_BYTES = 128 * KIB
_TMA_MULTIPLE = 16
_MOST_EARLY_LAUNCH_ROWS = 512  # of a GEMM's input, up to which its kernel lets the next one start early


def fails_on_split_blocks(problem: Problem) -> bool:
    """At these widths SGLang's fused SwiGLU writes two scales for a row, where the refined second GEMM wants more."""
    is_plain_swiglu = problem.activation == Activation()
    return problem.format.block_scaled and is_plain_swiglu and FP8_BLOCK < problem.intermediate_size < 2 * FP8_BLOCK


class SglangTritonSpace(EngineTritonSpace):
    name = "sglang_triton"
    runner = f"{__package__}.runner:SglangTritonRunner"
    depends_on = ("triton", "sglang")
    engines = ("sglang",)
    configures_down = True
    workspace_tensors = 6  # both GEMMs' outputs, up to three of the activation's, and the sorted rows

    def _unsupported(self) -> str | None:
        activation = self.problem.activation
        like_gpt_oss = activation.beta == 1 and activation.limit is not None
        like_deepseek_v4 = (activation.alpha, activation.beta, activation.limit) == (1, 0, 10)
        if activation.has_constants and not (like_gpt_oss or like_deepseek_v4):
            return f"has no {activation} activation"
        if fails_on_split_blocks(self.problem):
            return "fails in SGLang on FP8 blocks split into shards between 128 and 256"
        return super()._unsupported()

    def blocks(self) -> tuple[Block, Block]:
        """It refines them only along the cut."""
        width = split_block(self.problem.intermediate_size)
        return Block(width, FP8_BLOCK), Block(FP8_BLOCK, width)

    def as_second_gemm_runs(self, config: Config) -> Config:
        """SGLang itself keeps the second GEMM's tile within its finer blocks."""
        if not self._block_scales:
            return config
        return {**config, "BLOCK_SIZE_K": min(config["BLOCK_SIZE_K"], self.blocks()[1].depth)}

    def heuristic(self, tokens: int) -> Config:
        few = tokens <= self.problem.num_local_experts
        if self._block_scales:
            return config_of(64, *self.blocks()[0], 32, 4, 3)
        if not self.problem.format.is_fp8:
            return config_of(16, 32, 64, 1, 4, 3) if few else config_of(64, 64, 32, 8, 4, 3)
        if self.device.shared_bytes < _SMALL_SHARED_BYTES:
            return config_of(32, 64, 256, 1, 4, 4) if few else config_of(64, 128, 256, 64, 4, 2)
        return config_of(64, 128, 128, 1, 4, 4) if few else config_of(128, 256, 128, 32, 8, 4)

    def _later_stages(self, configs: SearchStage) -> list[SearchStage]:
        """The second GEMM's own tile, with and without TMA, and then TMA for the first."""
        problem = self.problem
        names = [name for name in configs[0] if name != "BLOCK_SIZE_M"]
        rows = map(self.as_second_gemm_runs, configs)
        distinct = dict.fromkeys(tuple((DOWN + name, row[name]) for name in names) for row in rows)
        tiles = tuple(dict(pairs) for pairs in distinct)
        is_ragged = problem.hidden_size % _TMA_MULTIPLE or problem.intermediate_size % _TMA_MULTIPLE
        if is_ragged or not self.device.has_tma:
            return [tiles]
        # TMA pads the second GEMM's input with garbage, which would spoil a scale found over the whole tensor.
        # Checkpoints with such dynamic scales read the same table as those with calibrated ones.
        if problem.precision is not Precision.FP8:
            tiles = tuple({**tile, DOWN + "USE_TMA": tma} for tile in tiles for tma in (True, False))
        return [tiles, ({"USE_TMA": True}, {"USE_TMA": False})]

    @property
    def _sorted_experts(self) -> int:
        return self.problem.num_local_experts + 1  # one stands for those of other ranks

    def _size_class(self, tokens: int, tile_rows: int) -> Hashable:
        rows, padded = tokens * self.problem.top_k, self.padded_rows(tokens, tile_rows)
        launches_early = [count <= _MOST_EARLY_LAUNCH_ROWS for count in (tokens, rows, padded)]
        return int_class(rows), int_class(round_up(padded, 4)), *launches_early

    def table_name(self) -> str:
        stem = self._name_stem(self.device.name.replace(" ", "_"), ", ")
        return stem + (",per_channel_quant=True" if self.problem.per_channel else "") + ".json"

    def workspace_bytes(self, tokens: int) -> int:
        """Both GEMMs' outputs and the activation's, which are all alive at once. The result replaces the input."""
        problem = self.problem
        rows, hidden, intermediate = tokens * problem.top_k, problem.hidden_size, problem.intermediate_size
        item_bytes = problem.hidden_item_bytes
        padded = self.padded_rows(tokens)  # as with TMA in the second GEMM
        # Activations written in plain PyTorch return a new tensor while the buffer meant for them still exists.
        copies = 3 if not problem.gated else 2 if problem.activation.has_constants else 1
        stages = (
            self._quantized_bytes(tokens, hidden),
            copies * padded * intermediate * item_bytes,
            (padded * intermediate + rows * hidden) * item_bytes + self._quantized_bytes(padded, intermediate),
        )
        return padded * problem.up_size * item_bytes + max(stages) + self._index_bytes(tokens)
