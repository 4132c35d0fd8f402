"""The arithmetic of real kernels, written apart from the reference and its codecs.

It decodes the stored bytes by itself, rounds by searching a table of values, multiplies by reciprocals as kernels
do, and sums in another order.
"""

from dataclasses import dataclass

import torch

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP8 = torch.tensor([(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)])


@dataclass(frozen=True)
class Imitation:
    """`first` and `second` name the quantizer of each GEMM's input. `keeps` says what is stored between the GEMMs."""

    first: str = "none"
    second: str | None = None
    keeps: tuple[str, ...] = ("gemm1", "activation")
    fast_sigmoid: bool = False

    def run(self, problem, weights, batch):
        out = torch.zeros(batch.hidden.shape)
        for expert in range(problem.num_local_experts):
            token, slot = (batch.topk_ids == expert).nonzero().T
            inputs = quantized(self.first, batch.hidden[token].float(), weights.gate_up.input_scale)
            activated = self._activate(self._multiply(problem, inputs, weights.gate_up, expert))
            inputs = quantized(self.second or self.first, activated, weights.down.input_scale)
            result = _in_16_bits(self._multiply(problem, inputs, weights.down, expert))
            out[token] += result * batch.topk_weights[token, slot, None]
        return out.bfloat16()

    def _multiply(self, problem, inputs, projection, expert):
        values, scales = _decoded(problem, projection, expert)
        # A kernel for 16-bit inputs scales the weights in 16 bits.
        matrix = _in_16_bits(values * _in_16_bits(scales)) if self.first == "none" else values * scales
        return sum(left @ right.T for left, right in zip(inputs.split(64, 1), matrix.split(64, 1), strict=True))

    def _activate(self, sums):
        if "gemm1" in self.keeps:
            sums = _in_16_bits(sums)
        if "gemm1 in fp8" in self.keeps:
            sums = quantized("fp8 blocks", sums, None)
        gate, up = sums.chunk(2, 1)
        tanh = (gate / 2).tanh()
        if self.fast_sigmoid:  # `tanh.approx` is good to 11 bits
            tanh = tanh.half().float()
        gate = gate * (tanh + 1) / 2
        if "gate" in self.keeps:
            gate = _in_16_bits(gate)
        return _in_16_bits(gate * up) if "activation" in self.keeps else gate * up


def quantized(name, values, input_scale):
    if name == "none":
        return values
    if name == "fp8 calibrated":
        return _nearest(_FP8, values * (1 / input_scale)) * input_scale
    size = {"fp8 tokens": values.shape[1], "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}.get(name, 128)
    groups = values.unflatten(1, (-1, size))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-10)
    scale = largest / 448
    if name in ("e8m0 blocks", "mxfp8"):
        scale = scale.double().log2().ceil().exp2().float()
    if name == "mxfp4":  # the exponent of the largest value, rounded up from a mantissa of 1.75
        scale = ((largest.view(torch.int32) + 2**21) >> 23 << 23).view(torch.float32) / 4
    if name == "nvfp4":
        scale = _nearest(_FP8, largest * (1 / 6) * (1 / input_scale)) * input_scale
    scaled = torch.where(scale > 0, groups * (1 / scale), 0)
    return (_nearest(_FP4 if name.endswith("fp4") else _FP8, scaled) * scale).flatten(1)


def _nearest(table, values):
    """Ties go to the even code."""
    middles = (table[1:] + table[:-1]) / 2
    lower, upper = (torch.bucketize(values.abs(), middles, right=right) for right in (False, True))
    return table[torch.where(lower % 2 == 0, lower, upper)] * values.sign()


def _decoded(problem, projection, expert):
    """One expert's values, and scales that broadcast over them."""
    stored, scales = projection.weight[expert], projection.scale[expert]
    if problem.precision == "fp8":
        return stored.float(), scales[..., None]
    if problem.precision == "fp8_block":
        return stored.float(), torch.kron(scales, torch.ones(128, 128))
    codes = (stored.long()[..., None] >> torch.arange(0, 8 * stored.element_size(), 4) & 15).flatten(1)
    values = codes - 8.0 if problem.precision == "int4" else _FP4[codes % 8] * (1 - codes // 8 * 2)
    if problem.precision == "mxfp4":
        scales = 2.0 ** (scales.int() - 127)
    if problem.precision == "nvfp4":
        scales = scales.float() * projection.global_scale[expert]
    return values, scales.float().repeat_interleave(values.shape[1] // scales.shape[1], 1)


def _in_16_bits(values):
    return values.bfloat16().float()
