"""What the CUTLASS kernels compute from packed tensors, by cutlass_fused_moe_kernels.cuh and quantization_utils.cuh.

It shares no code with the package's packing, quantization or reference, and rounds wherever the kernels do.
"""

import functools

import torch
import torch.nn.functional as F

from tests.flashinfer_stand_in import mixed_input

SWIGLU, GEGLU, RELU2, GEGLU_TANH = 3, 4, 6, 8
GATED = (SWIGLU, GEGLU, GEGLU_TANH)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Even codes first: of two equally near values, argmin takes the earlier.
_EVEN_FIRST = torch.tensor([*range(0, 16, 2), *range(1, 16, 2)])


def run_layer(call):
    out = torch.zeros(call.tokens, call.hidden)
    for expert in range(call.experts):
        token, slot = torch.where(call.ids == call.ep_rank * call.experts + expert)
        if not len(token):
            continue
        first = _gemm(call, 0, expert, _first_input(call, expert, token))
        if call.fc1_bias is not None:
            first += call.fc1_bias[expert]
        second = _gemm(call, 1, expert, _quantized(call, 1, expert, _activate(call, expert, first)))
        if call.fc2_bias is not None and call.tp_rank == 0:
            second += call.fc2_bias[expert]
        out.index_add_(0, token, second * call.router_weights[token, slot, None])
    return out.to(call.output.dtype)


def swizzled_offsets(rows, columns):
    """`get_sf_out_offset_128x4` for each of `rows` (a tensor) and every column."""
    row, column = rows[:, None], torch.arange(columns)
    tile = row // 128 * ((columns + 3) // 4) + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def quantize_nvfp4(values, global_scale):
    """E2M1 codes [T, K] and e4m3 scales [T, K/16]."""
    groups = values.float().unflatten(1, (-1, 16))
    scales = _e4m3(global_scale * (groups.abs().amax(2, keepdim=True) / 6))
    scaled = torch.where(scales.float() > 0, groups * (global_scale / scales.float()), 0).flatten(1)
    return _EVEN_FIRST[(scaled[..., None] - E2M1[_EVEN_FIRST]).abs().argmin(2)], scales[..., 0]


def quantize_mxfp8(values):
    """e4m3 values [T, K] and biased exponents [T, K/32]."""
    groups = values.double().unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, keepdim=True) / 448).log2().ceil().clamp(min=-127)
    return _e4m3((groups / exponents.exp2()).float()).flatten(1), (exponents[..., 0] + 127).to(torch.uint8)


def _first_input(call, expert, token):
    rows = call.input[token]
    if call.is_mixed:
        return rows.float()
    if rows.dtype == torch.uint8 or call.precision == "mxfp4":
        values, group = (_fp4(rows), 16) if rows.dtype == torch.uint8 else (rows.float(), 32)
        columns = call.hidden // group
        offsets = swizzled_offsets(token, columns)
        if not call.swizzled_input_sf:
            offsets = token[:, None] * ((columns + 3) // 4 * 4) + torch.arange(columns)
        return _scaled(values, call.input_sf.view(torch.uint8).flatten()[offsets], group)
    return rows.float() if call.precision == "fp8" else _quantized(call, 0, expert, rows.float())


def _quantized(call, gemm, expert, values):
    """A GEMM's input as the kernel itself quantizes it, times its block scales."""
    if call.precision == "fp8":
        return _e4m3(values * _of_expert(call.quant_scales[1], expert)).float()
    values = values.to(call.output.dtype).float()
    if call.is_mixed:
        return values
    if call.precision == "nvfp4":
        codes, scales = quantize_nvfp4(values, _of_expert(call.quant_scales[3 * gemm], expert))
        return _scaled(E2M1[codes], scales.view(torch.uint8), 16)
    if call.precision == "mxfp4":
        stored, exponents = quantize_mxfp8(values)
        return _scaled(stored.float(), exponents, 32)
    if call.precision == "fp8_block":
        groups = values.unflatten(1, (-1, 128))
        amax = groups.abs().amax(2, keepdim=True).clamp(min=1e-10)
        factors = torch.full_like(amax, 448) / amax  # the reference divides instead, which breaks ties otherwise
        return (_e4m3(groups * factors).float() / factors).flatten(1)
    return values


def _gemm(call, gemm, expert, values):
    weight, scales, alpha = (call.fc1, call.fc2)[gemm][expert], call.quant_scales, 1.0
    if call.is_mixed:
        weight = _widened(weight.numpy().tobytes(), scales[gemm][expert].numpy().tobytes(), len(weight))
    elif call.precision == "fp8":
        alpha = scales[2 * gemm][expert]
    elif call.precision == "fp8_block":
        weight = weight.float() * torch.kron(scales[gemm][expert], torch.ones(128, 128))
    elif call.precision in ("nvfp4", "mxfp4"):
        group, first = (16, 3 * gemm + 1) if call.precision == "nvfp4" else (32, 2 * gemm)
        weight, alpha = _fp4(weight.view(torch.uint8)), scales[first + 1][expert]
        # The kernel steps from expert to expert by whole tiles, whatever the tensor's shape says.
        rows, columns = len(weight), weight.shape[1] // group
        start = expert * ((rows + 127) // 128 * 128) * ((columns + 3) // 4 * 4)
        offsets = start + swizzled_offsets(torch.arange(rows), columns)
        weight = _scaled(weight, scales[first].view(torch.uint8).flatten()[offsets], group)
    return (alpha * (values @ weight.float().T)).to(call.output.dtype).float()


@functools.lru_cache(8)  # by content, since hundreds of tactics run on the same weights
def _widened(weight_bytes, scale_bytes, rows):
    weight, scales = (torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in (weight_bytes, scale_bytes))
    values = _fp4(mixed_input.plain_weights(weight.view(rows, -1)))
    return _scaled(values, mixed_input.plain_scales(scales.view(rows // 64, -1, 16, 16)), 32)


def _activate(call, expert, values):
    if call.activation == RELU2:
        return values.clamp(min=0).square()
    linear, gate = values.chunk(2, 1)
    if call.activation != SWIGLU:
        return F.gelu(gate, approximate="none" if call.activation == GEGLU else "tanh") * linear
    given = ((call.alpha, 1.0), (call.beta, 0.0), (call.limit, torch.inf))
    alpha, beta, limit = (default if tensor is None else float(tensor[expert]) for tensor, default in given)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(gate * alpha) * (linear.clamp(-limit, limit) + beta)


def _scaled(values, scale_bytes, group):
    scales = scale_bytes.view(torch.float8_e4m3fn).float() if group == 16 else (scale_bytes.float() - 127).exp2()
    return values * scales.repeat_interleave(group, 1)


def _fp4(packed):
    return E2M1[torch.stack((packed % 16, packed // 16), 2).flatten(1).long()]


def _e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def _of_expert(scale, expert):
    return scale[expert] if scale.dim() else scale
