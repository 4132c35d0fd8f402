"""The scratch bytes of the kernels that none of our backends describes, for a padded shard and a call's tokens.

Declared workspaces follow each class's `workspace_shapes` in vLLM 0.35. TRT-LLM, CuTe-DSL and OpenAI's kernels
allocate inside the call, so theirs count the outputs of both GEMMs. Expert parallelism shrinks none of them.
"""

from moe_autotune.core.problem import Problem

_DEEP_GEMM_ROWS = 128  # each expert's rows are padded to this


def two_buffers(problem: Problem, tokens: int) -> int:
    """Triton, Marlin, Humming and CUTLASS alternate between two buffers of a row for each route."""
    narrow = max(problem.intermediate_size, problem.hidden_size)
    wide = max(problem.up_size, problem.hidden_size)
    return tokens * problem.top_k * (narrow + wide) * problem.hidden_item_bytes


def indexed_humming(problem: Problem, tokens: int) -> int:
    """It reads the input in place, so the first buffer holds only the activation's rows or the output."""
    rows = tokens * problem.top_k
    first = max(rows * problem.intermediate_size, tokens * problem.hidden_size)
    second = rows * max(problem.up_size, problem.hidden_size)
    return (first + second) * problem.hidden_item_bytes


def fp4_cutlass(problem: Problem, tokens: int) -> int:
    width = max(2 * problem.intermediate_size, problem.hidden_size) + problem.intermediate_size
    return tokens * problem.top_k * width * problem.hidden_item_bytes


def deep_gemm(problem: Problem, tokens: int) -> int:
    rows = tokens * problem.top_k + problem.num_local_experts * (_DEEP_GEMM_ROWS - 1)
    fp8_width = max(problem.intermediate_size, problem.hidden_size)
    wide_width = max(problem.up_size, problem.hidden_size)
    return rows * (fp8_width + wide_width * problem.hidden_item_bytes)


def fused_activation(problem: Problem, tokens: int) -> int:
    """The first GEMM applies the activation itself, and writes the second one's input."""
    # Under FP8 block scales the activation is a kernel of its own, between two FP8 buffers.
    columns = problem.intermediate_size + (problem.up_size if problem.format.block_scaled else 0)
    input_bits = problem.format.input_bits if problem.format.is_fp8 else 16
    row_bytes = columns * input_bits // 8 + problem.hidden_size * problem.hidden_item_bytes
    return tokens * problem.top_k * row_bytes
