"""The checks of FlashInfer 0.7.6.post1's flashinfer_cutlass_fused_moe_binding.cu, for the paths that we use.

Where the C++ reads past a tensor without checking, this raises.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from moe_autotune.backends.flashinfer_cutlass.workspace import call_bytes
from moe_autotune.core.device import Device
from moe_autotune.core.units import round_up
from tests.flashinfer_stand_in import mixed_input
from tests.flashinfer_stand_in.numerics import GATED, RELU2, run_layer
from tests.flashinfer_stand_in.recorded import Case, recorded_sizes

E4M3 = torch.float8_e4m3fn
# GEMM1's count, and GEMM2's with fused finalize, as the real module gives them.
TACTIC_COUNTS = {
    (90, "bf16"): (45, 81),
    (90, "fp16"): (45, 81),
    (90, "fp8"): (36, 72),
    (90, "fp8_block"): (16, 16),
    (90, "mxfp4"): (116, 116),  # counted in the source: 29 tiles, each in four clusters
    (100, "bf16"): (209, 309),
    (100, "fp16"): (209, 309),
    (100, "fp8"): (216, 324),
    (100, "nvfp4"): (42, 84),
    (100, "mxfp4"): (42, 84),
}
_RUN_MOE_PARAMETERS = (
    *("output", "input", "ids", "router_weights", "fc1", "fc1_bias", "fc2", "fc2_bias", "quant_scales", "input_sf"),
    *("alpha", "beta", "limit", "clamped_relu2_limit", "situ_beta", "situ_linear_beta", "swizzled_input_sf"),
    *("tp_size", "tp_rank", "ep_size", "ep_rank", "cluster_size", "cluster_rank", "alltoall", "min_latency"),
    *("profile_ids", "enable_pdl", "activation", "workspace", "nvfp4_4over6_code"),
)
_SINCE_0_7 = ("clamped_relu2_limit", "situ_beta", "situ_linear_beta", "nvfp4_4over6_code")  # vLLM 0.30 pins 0.6


@dataclass
class Module:
    """The compiled module, and a record of what reached it."""

    device: Device
    tactic_counts: tuple[int, int] | None = None
    fast_ids: tuple[int, ...] = ()  # every other id adds a millisecond to the clock
    wrong_ids: tuple[int, ...] = ()  # these leave the last row unwritten
    unlaunchable_ids: tuple[int, ...] = ()
    extra_workspace_bytes: int = 0
    # Answer workspace queries with what FlashInfer's own code did. Otherwise our formula stands in for any layer,
    # which lets a call run but shows nothing about the formula.
    only_recorded: bool = False
    build_error: Exception | None = None
    computes: bool = True
    capturing: bool = False
    clock_ns: int = 0
    calls: list = field(default_factory=list)
    profiled: list = field(default_factory=list)  # (GEMM, tokens) for each entry into FlashInfer's profiler

    def interleave_moe_weights_for_sm90_mixed_gemm(self, weight, out, quant_type):
        _require(weight.dim() == 3 and quant_type == 1, "the stand-in interleaves only FP4 for bf16 inputs")
        _check("weight", weight, torch.uint8, weight.shape, alignment=1)
        _check("weight_interleaved", out, torch.uint8, weight.shape, alignment=1)
        _require(weight.shape[1] % 16 == weight.shape[2] * 2 % 64 == 0, "n must be divisible by 16, and K by 64")
        out.copy_(mixed_input.interleave_weights(weight))

    def load(self):
        if self.build_error:
            raise self.build_error
        return self

    def read_clock_ns(self):
        self.clock_ns += 1000
        return self.clock_ns

    def set_deepgemm_jit_include_dirs(self, folders):
        pass

    def init(self, input_dtype, weight_dtype, output_dtype, block_scale, w4, mxfp8, packed, fused_finalize, humming):
        precision = {
            (torch.bfloat16, torch.bfloat16, False, False): "bf16",
            (torch.float16, torch.float16, False, False): "fp16",
            (E4M3, E4M3, False, False): "fp8",
            (torch.bfloat16, E4M3, True, False): "fp8_block",
            (torch.bfloat16, torch.int64, False, False): "nvfp4",
            (torch.uint8, torch.int64, False, False): "nvfp4",
            (E4M3, torch.int64, False, True): "mxfp4",
            (torch.bfloat16, torch.uint8, False, False): "mxfp4",
        }.get((input_dtype, weight_dtype, block_scale, mxfp8))
        _require((self.device.arch, precision) in TACTIC_COUNTS, "Could not construct fused moe op")
        _require(not (packed or humming), "the stand-in has no mixed-input kernels for FP8 inputs")
        is_mixed = self.device.arch == 90 and precision == "mxfp4"
        _require(w4 == is_mixed == (weight_dtype == torch.uint8), "Could not construct fused moe op")
        _require(output_dtype == (torch.float16 if precision == "fp16" else torch.bfloat16), "Invalid output type")
        return _Runner(self, precision, input_dtype, weight_dtype, output_dtype, fused_finalize)


class _Runner:
    def __init__(self, module, precision, input_dtype, weight_dtype, output_dtype, fused_finalize):
        self.module, self.precision, self.fused_finalize = module, precision, fused_finalize
        self.input_dtype, self.weight_dtype, self.output_dtype = input_dtype, weight_dtype, output_dtype
        first, second = module.tactic_counts or TACTIC_COUNTS[module.device.arch, precision]
        self.first_count, self.second_count = first, second if fused_finalize else first
        self.most_rows = 0
        self.is_mixed = weight_dtype == torch.uint8

    def get_gemm1_tactic_count(self):
        return self.first_count

    def get_gemm2_tactic_count(self):
        return self.second_count

    def get_tactic_occupancy(self, tactic_id):
        return int(tactic_id not in self.module.unlaunchable_ids)

    def get_valid_tactics_for_shape(self, stage, gemm_n, gemm_k):
        first, count = (0, self.first_count) if stage == 1 else (self.first_count, self.second_count)
        return [first + each for each in range(count) if not self.is_mixed or mixed_input.fits(each, gemm_n, gemm_k)]

    def run_gemm_profile(self, hidden, *arguments):
        self.module.profiled.append((arguments[13], len(hidden)))

    def get_workspace_size(
        self, tokens, hidden, inter, experts, top_k, _tp, _tp_rank, ep_size, _rank, _fast, activation
    ):
        device = self.module.device
        layer = (hidden, inter, experts, top_k, ep_size, int(activation != RELU2), int(self.fused_finalize))
        case = Case(self.precision, device.arch, *layer, tokens, device.sm_count)
        size = recorded_sizes()[case][0] if self.module.only_recorded else call_bytes(case.problem(), device, tokens)
        size += self.module.extra_workspace_bytes
        if self.precision == "fp8_block":  # its quantized input is sized for the most rows ever seen
            rows = round_up(tokens * top_k, 4)
            self.most_rows = max(self.most_rows, rows)
            size += (self.most_rows - rows) * max(hidden, inter)
        return size

    def run_moe(self, *arguments):
        names = _RUN_MOE_PARAMETERS
        if len(arguments) == len(names) - len(_SINCE_0_7):
            names = [name for name in names if name not in _SINCE_0_7]
        call = SimpleNamespace(**dict(zip(names, arguments, strict=True)))
        call.precision, call.fused_finalize, call.tokens = self.precision, self.fused_finalize, len(call.input)
        call.experts, call.hidden = call.fc2.shape[:2]
        call.inter = call.fc2.shape[2] * {torch.int64: 16, torch.uint8: 2}.get(self.weight_dtype, 1)
        call.is_mixed = self.is_mixed
        call.quant_scales = call.quant_scales or []  # optional, and SGLang gives none for bf16
        self._check_operands(call)
        self._check_scales(call)
        self._check_ids(call)
        self._use_workspace(call)
        self.module.calls.append(call)
        self.module.clock_ns += 10**6 * (1 + sum(each not in self.module.fast_ids for each in call.profile_ids))
        if self.module.computes:
            written = slice(-1 if set(call.profile_ids) & set(self.module.wrong_ids) else None)
            call.output[written] = run_layer(call)[written]

    def _check_operands(self, call):
        tokens, experts, hidden, inter = call.tokens, call.experts, call.hidden, call.inter
        _require((call.cluster_size, call.cluster_rank, call.min_latency) == (1, 0, False), "smart_router")
        _require(0 <= call.ep_rank < call.ep_size and 0 <= call.tp_rank < call.tp_size, "rank out of range")
        _require(call.activation in (*GATED, RELU2), "the stand-in lacks this activation")
        rows, per_item = inter * (2 if call.activation in GATED else 1), inter // call.fc2.shape[2]
        _check("input", call.input, self.input_dtype, (tokens, hidden // (2 if self.input_dtype == torch.uint8 else 1)))
        _check("output", call.output, self.output_dtype, (tokens, hidden))
        _check("token_selected_experts", call.ids, torch.int32, (tokens, call.ids.shape[-1]), alignment=4)
        _check("token_final_scales", call.router_weights, torch.float32, call.ids.shape, alignment=4)
        _check("fc1_expert_weights", call.fc1, self.weight_dtype, (experts, rows, hidden // per_item))
        _check("fc2_expert_weights", call.fc2, self.weight_dtype, call.fc2.shape)
        if call.fc1_bias is not None or call.fc2_bias is not None:
            _check("fc1_expert_biases", call.fc1_bias, self.output_dtype, (experts, rows))
            _check("fc2_expert_biases", call.fc2_bias, self.output_dtype, (experts, hidden))
        for name in ("alpha", "beta", "limit"):
            if (constant := getattr(call, name)) is not None:
                _check(f"swiglu_{name}", constant, torch.float32, (experts,), alignment=4)
        multiple = {"bf16": 8, "fp16": 8, "fp8": 16, "nvfp4": 32}.get(self.precision, 128)
        _require(hidden % multiple == inter % multiple == 0, f"sizes must be divisible by {multiple}")

    def _check_scales(self, call):
        experts, hidden, inter, rows = call.experts, call.hidden, call.inter, call.fc1.shape[1]
        each, either = (torch.float32, (experts,)), (torch.float32, (), (experts,))
        nvfp4_rows = round_up(inter, 64) * rows // inter
        expected = {
            "fp8": [each, either, each, (torch.float32, ())],
            "fp8_block": [
                (torch.float32, (experts, rows // 128, hidden // 128)),
                (torch.float32, (experts, hidden // 128, inter // 128)),
            ],
            "nvfp4": [
                *(either, (torch.int32, (experts, nvfp4_rows, round_up(hidden, 64) // 64)), each),
                *(either, (torch.int32, (experts, round_up(hidden, 128), round_up(inter, 64) // 64)), each),
            ],
            "mxfp4": [
                *((torch.int32, (experts, rows, hidden // 128)), each),
                *((torch.int32, (experts, hidden, inter // 128)), each),
            ],
        }.get(self.precision, [])
        if self.is_mixed:
            shapes = ((rows, hidden), (hidden, inter))
            expected = [(torch.uint8, (experts, n // 64, k // 128, 16, 16)) for n, k in shapes]
        _require(len(call.quant_scales) == len(expected), f"Expecting {len(expected)} quant scales")
        for index, (scale, (dtype, *shapes)) in enumerate(zip(call.quant_scales, expected, strict=True)):
            _check(f"quant_scales[{index}]", scale, dtype, *shapes, alignment=4 if dtype == torch.float32 else 16)
        if (self.precision == "mxfp4" and not self.is_mixed) or self.input_dtype == torch.uint8:
            _require(call.input_sf is not None and call.input_sf.is_contiguous(), "quantized input needs input_sf")

    def _check_ids(self, call):
        first, second = call.profile_ids
        if self.precision != "fp8_block":
            _require(-1 <= first < self.first_count, f"Invalid gemm1 profile id: {first}")
            _require(second == -1 or 0 <= second - self.first_count < self.second_count, "Invalid gemm2 profile id")
            _require(not {first, second} & set(self.module.unlaunchable_ids), "GPU lacks the shared memory resources")
        if self.is_mixed:  # the C++ does not check this, and would read past the scales
            fitting = {-1, *self.get_valid_tactics_for_shape(1, call.fc1.shape[1], call.hidden)}
            fitting.update(self.get_valid_tactics_for_shape(2, call.hidden, call.inter))
            _require({first, second} <= fitting, "the tile does not divide the GEMM")

    def needed_bytes(self, call):
        sizes = (call.tokens, call.hidden, call.inter, call.experts * call.ep_size, call.ids.shape[1])
        return self.get_workspace_size(*sizes, call.tp_size, 0, call.ep_size, 0, False, call.activation)

    def _use_workspace(self, call):
        need = self.needed_bytes(call)
        if (workspace := call.workspace) is not None:
            _require(workspace.dtype in (torch.int8, torch.uint8), "workspace_buffer dtype must be int8 or uint8")
            _require(workspace.stride() == (1,), "workspace_buffer must be 1-D and contiguous")
            _require(len(workspace) >= need, f"workspace_buffer too small: need {need} bytes, got {len(workspace)}")
            # By its offset, since only a GPU's allocator aligns the storage itself to 128 bytes.
            _require(workspace.storage_offset() % 128 == 0, "workspace_buffer data pointer must be 128-byte aligned")
            if self.module.computes:
                workspace[:need] = 0x7F  # so that an operand which lies in it is lost


def _check(name, tensor, dtype, *shapes, alignment=16):
    _require(tensor is not None and tensor.dtype == dtype, f"{name} must be {dtype}")
    _require(tensor.shape in shapes, f"{name} has shape {tuple(tensor.shape)}, not {shapes}")
    _require(tensor.is_contiguous() and tensor.data_ptr() % alignment == 0, f"{name} must be contiguous and aligned")


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)
