"""What a stock engine's MoE call holds beside its workspace. All of it follows from the shape."""

from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.core.units import ceil_div
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.server.allocator import Allocation
from moe_autotune.server.deployment import PLUGIN_BACKEND, Deployment

_FP8_BYTES_PER_128_VALUES = 132  # with their scale


def call_tensors(deployment: Deployment, memory: CallMemory, tokens: int, kernel_tokens: int) -> list[Allocation]:
    """For a call of `tokens`, of which the kernel takes `kernel_tokens` at a time."""
    output_bytes = memory.hidden_bytes(tokens)
    routing_bytes = 4 * tokens * memory.problem.top_k  # the ids, and as much for their weights
    input_bytes = _input_bytes(deployment, memory, tokens)
    keeps_output = ENGINES[deployment.engine].cutlass.keeps_second_output
    # Where the kernel writes into the engine's workspace, a call has only the rank's own rows, in and out.
    is_share = keeps_output and input_bytes == output_bytes
    own_bytes = memory.hidden_bytes(ceil_div(tokens, deployment.senders))
    outputs = [own_bytes] * min(deployment.senders, 2) if is_share else [output_bytes]
    sizes = [
        input_bytes,
        *memory.quantized_input_bytes(tokens),
        routing_bytes,
        routing_bytes,
        *outputs,
        memory.transient_bytes(kernel_tokens),
    ]
    tensors = [Allocation(size) for size in sizes if size]
    # vLLM's workspace manager keeps room for a second output. On its Triton path, the workspace is that room.
    if keeps_output and memory.name == PLUGIN_BACKEND:
        tensors.append(Allocation(output_bytes, is_kept=True))
    return tensors


def _input_bytes(deployment: Deployment, memory: CallMemory, tokens: int) -> int:
    """The input, apart from the quantized copy that the kernel reads."""
    is_cutlass = memory.name == PLUGIN_BACKEND
    # CUTLASS takes 16-bit inputs for block FP8, and on Hopper for MXFP4.
    travels_quantized = memory.quantized_input_bytes(1) if is_cutlass else memory.problem.format.quantizes_inputs
    if deployment.senders == 1 or not travels_quantized:
        return memory.hidden_bytes(tokens)
    # A rank's own 16-bit input and output cover half of the tokens at most, so the one whole output counts for both.
    # That leaves its own quantized rows. They are freed once sent, before a stock CUTLASS call takes its workspace.
    if is_cutlass and not deployment.plugin_backend:
        return 0
    return memory.hidden_bytes(ceil_div(tokens, deployment.senders))


def piece_tensors(memory: CallMemory, tokens: int, piece_tokens: int, keeps_workspace: bool) -> list[Allocation]:
    """What a call that is cut holds beside a piece's workspace, and one that is whole does not."""
    if not keeps_workspace:  # most such kernels allocate their output too, which is then copied
        return [Allocation(memory.hidden_bytes(piece_tokens))]
    # vLLM can no longer lay the output over the workspace.
    tensors = [Allocation(memory.hidden_bytes(tokens), is_kept=True)]
    if memory.problem.format.is_fp8 and not memory.quantized_input_bytes(tokens):
        # The workspace's figure then holds the quantized input, but only a piece's.
        values = (tokens - piece_tokens) * memory.problem.hidden_size
        tensors.append(Allocation(ceil_div(values, 128) * _FP8_BYTES_PER_128_VALUES))
    return tensors
