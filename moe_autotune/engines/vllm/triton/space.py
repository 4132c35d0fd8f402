"""vLLM's Triton path without torch. Defaults, names and sizes follow its fused_moe.py and TritonExperts."""

import re
from collections.abc import Hashable

from moe_autotune.core.formats.fp8_block import split_block
from moe_autotune.core.units import round_up
from moe_autotune.engines.triton.space import Block, Config, EngineTritonSpace, SearchStage, config_of, int_class

_MOST_EXPERTS = 992  # its sort takes fewer than 1,024, after padding to a multiple of 32
_WORKSPACE_ALIGNMENT = 256
_UNSORTED_SPARSITY = 4  # with at least this many experts for each row, it skips the sort
_TMA_MAJOR_VERSIONS = (9, 10)  # where it reads block FP8 with TMA, unless the row says not to


class VllmTritonSpace(EngineTritonSpace):
    name = "vllm_triton"
    runner = f"{__package__}.runner:VllmTritonRunner"
    depends_on = ("triton", "vllm")
    engines = ("vllm",)
    workspace_tensors = 5  # its buffer, both quantized inputs, the second one's scales and the sorted rows

    def _unsupported(self) -> str | None:
        activation = self.problem.activation
        if activation.has_constants and activation.limit is None:
            return "has no swiglu with alpha or beta but without a limit"
        if self.problem.num_experts > _MOST_EXPERTS:
            return f"sorts at most {_MOST_EXPERTS} experts"
        return super()._unsupported()

    def blocks(self) -> tuple[Block, Block]:
        width = split_block(self.problem.intermediate_size)
        return Block(width, width), Block(width, width)

    def heuristic(self, tokens: int) -> Config:
        if self._block_scales:
            block = self.blocks()[0]
            is_narrowed = tokens <= 8 and block.rows >= 64
            rows, columns = 16 if tokens <= 64 else 64, 64 if is_narrowed else block.rows
            stages = 4 if is_narrowed and tokens <= 4 else 3
            return config_of(rows, columns, block.depth, 1 if tokens <= 16 else 32, 4, stages)
        return config_of(
            next((rows for most, rows in ((32, 16), (96, 32), (512, 64)) if tokens <= most), 128),
            64 if tokens <= 64 else 128,
            128 if tokens <= 64 or self.problem.format.is_fp8 else 64,
            16 if tokens // self.problem.num_local_experts > 128 else 1,
            4 if tokens <= 128 else 8,
            4 if tokens <= 32 else 3,
        )

    def _later_stages(self, configs: SearchStage) -> list[SearchStage]:
        reads_with_tma = self._block_scales and self.device.arch // 10 in _TMA_MAJOR_VERSIONS
        return [({"USE_TMA": False},)] if reads_with_tma else []

    @property
    def _sorted_experts(self) -> int:
        return self.problem.num_experts

    def sorted_rows(self, tokens: int, tile_rows: int) -> int | None:
        """The length of its list of rows; None where it makes none."""
        problem = self.problem
        is_sparse = problem.ep_size == 1 and tokens * problem.top_k * _UNSORTED_SPARSITY <= problem.num_experts
        return None if is_sparse else self.padded_rows(tokens, tile_rows)

    def _size_class(self, tokens: int, tile_rows: int) -> Hashable:
        sorted_rows = self.sorted_rows(tokens, tile_rows)
        return int_class(tokens * self.problem.top_k), sorted_rows and int_class(sorted_rows)

    def table_name(self) -> str:
        device_name = re.sub(r"[\s/]+", "_", self.device.name)
        if "H200" in device_name.split("_"):
            device_name = "NVIDIA_H200"
        return self._name_stem(device_name, ",") + ".json"

    def buffer_bytes(self, tokens: int) -> list[int]:
        """Its two workspaces. Nothing is chunked, and rows for other ranks' experts take their room too."""
        problem = self.problem
        column_bytes = tokens * problem.top_k * problem.hidden_item_bytes
        widths = (max(width, problem.hidden_size) for width in (problem.intermediate_size, problem.up_size))
        return [round_up(column_bytes * width, _WORKSPACE_ALIGNMENT) for width in widths]

    def workspace_bytes(self, tokens: int) -> int:
        problem = self.problem
        rows, hidden, intermediate = tokens * problem.top_k, problem.hidden_size, problem.intermediate_size
        return (
            sum(self.buffer_bytes(tokens))
            + self._index_bytes(tokens)
            + self._quantized_bytes(tokens, hidden)
            + self._quantized_bytes(rows, intermediate)
        )
