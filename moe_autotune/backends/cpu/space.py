"""The CPU backend's tactics and memory."""

from moe_autotune.backends.space import Candidates, Space, outside_choices
from moe_autotune.core.formats import Precision
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import MIB, round_up

_UPCAST_ROWS = 512
_UPCAST_FROM_ROWS_PER_EXPERT = 8  # where widening an expert's weights starts to pay, without 16-bit arithmetic
_INDEX_BYTES_PER_ROW = 96  # the sort and its inverse: a dozen int64 arrays at most


class CpuSpace(Space):
    name = "cpu"
    runner = f"{__package__}.runner:CpuRunner"
    device_kind = "cpu"
    depends_on = ("torch", "cpu_kernels")

    def _unsupported(self) -> str | None:
        if self.problem.precision.quantized:
            return f"runs bf16, fp16 and fp32, not {self.problem.precision} (try --precision bf16)"
        return None

    def gemms(self) -> tuple[str, ...]:
        """The methods that can run this problem, the most promising first."""
        problem = self.problem
        widths = (problem.hidden_size, problem.intermediate_size)
        usable = {
            "native": problem.precision is Precision.BF16 and all(width % 32 == 0 for width in widths),
            "grouped_mm": all(width * problem.hidden_item_bytes % 16 == 0 for width in widths),
            "upcast": problem.precision is not Precision.FP32,
            "loop": True,
        }
        return tuple(gemm for gemm, can in usable.items() if can)

    def default(self, tokens: int) -> Tactic:
        problem = self.problem
        in_hardware = problem.precision is Precision.FP32 or (
            problem.precision is Precision.BF16 and self.device.has_bf16_arithmetic
        )
        many_rows = tokens * problem.top_k >= _UPCAST_FROM_ROWS_PER_EXPERT * problem.num_experts
        return Tactic(self.name, {"gemm": "upcast" if many_rows and not in_hardware else "loop"})

    def candidates(self, tokens: int) -> Candidates:
        return Candidates(self.default(tokens), (tuple({"gemm": gemm} for gemm in self.gemms()),), opaque=True)

    def rejects(self, tactic: Tactic, tokens: int) -> str | None:
        return outside_choices(tactic.params, {"gemm": self.gemms()})

    def buffer_bytes(self, tokens: int) -> tuple[int, int, int]:
        """The sorted rows, the first GEMM's output and `upcast`'s float32 scratch."""
        problem = self.problem
        rows, hidden, up = tokens * problem.top_k, problem.hidden_size, problem.up_size
        scratch = up * hidden + min(rows, _UPCAST_ROWS) * (up + hidden) if "upcast" in self.gemms() else 0
        item_bytes = problem.hidden_item_bytes
        return round_up((rows + 1) * hidden * item_bytes, 64), round_up(rows * up * item_bytes, 64), 4 * scratch

    def workspace_bytes(self, tokens: int) -> int:
        problem = self.problem
        rows = tokens * problem.top_k
        # torch allocates grouped_mm's result and the indices itself, and its GEMM library a packing buffer.
        result = rows * max(problem.up_size, problem.hidden_size) * problem.hidden_item_bytes
        indices = _INDEX_BYTES_PER_ROW * (rows + problem.num_local_experts)
        return sum(self.buffer_bytes(tokens)) + result + indices + problem.expert_bytes + MIB
