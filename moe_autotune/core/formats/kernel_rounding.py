"""Where a kernel rounds. Correct kernels for one problem differ in this by more than the limit on their error."""

from dataclasses import dataclass, replace
from enum import Enum

from moe_autotune.core.formats import Precision, nvfp4
from moe_autotune.core.formats.format import Format

# Such kernels also turn the weights' scales into bf16, which moves a whole matrix by up to 0.4%.
_WEIGHT_ONLY_TOLERANCE = 2e-2


class Inputs(Enum):
    """What a kernel makes of each GEMM's input."""

    OF_FORMAT = "inputs quantized as the format says"
    UNQUANTIZED = "16-bit inputs"
    POWER_OF_TWO = "FP8 inputs in blocks with power-of-two scales"  # on block FP8 weights
    PER_TOKEN = "FP8 inputs with a scale for each token"
    MXFP4 = "MXFP4 inputs"  # on MXFP4 weights


class Gemm1Output(Enum):
    """The form in which GEMM1's output reaches the activation."""

    OF_FORMAT = "the format's usual"  # stored for FP4 weights, and else fused
    FUSED = "float32"
    STORED = "16 bits"
    FP8 = "FP8 blocks"


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """One way to round a layer. The default is that of our own kernels, and for FP4 that of FlashInfer's CUTLASS."""

    inputs: Inputs = Inputs.OF_FORMAT
    gemm2_inputs: Inputs | None = None  # where they differ from GEMM1's
    input_blocks: tuple[int, int] | None = None  # each GEMM's inputs to one scale, where TP cuts FP8 blocks
    requantizes_weights: bool = False  # block FP8, to power-of-two scales
    gemm1_output: Gemm1Output = Gemm1Output.OF_FORMAT
    rounds_gate: bool = False  # the activated gate goes to 16 bits before it multiplies the other half
    stores_activation: bool = True  # in 16 bits before it is quantized, and not straight from float32

    def quantizes_inputs(self, facts: Format) -> bool:
        if self.inputs is Inputs.OF_FORMAT:
            return facts.quantizes_inputs
        return self.inputs is not Inputs.UNQUANTIZED

    def tolerance(self, facts: Format) -> float:
        """A kernel's allowed error against a reference that rounds in this way, relative and in the 2-norm."""
        if self.inputs is Inputs.UNQUANTIZED:
            return min(facts.tolerance, _WEIGHT_ONLY_TOLERANCE)
        return nvfp4.FORMAT.tolerance if self.inputs is Inputs.MXFP4 else facts.tolerance


DEFAULT_ROUNDING = Rounding()
WEIGHT_ONLY = Rounding(inputs=Inputs.UNQUANTIZED)

_FUSED = Rounding(gemm1_output=Gemm1Output.FUSED, stores_activation=False)
_STORED = Rounding(gemm1_output=Gemm1Output.STORED)
_SILU_AND_MUL = replace(_STORED, rounds_gate=True)  # vLLM's activation kernel
# Every way from GEMM1's sums to GEMM2's quantizer that a kernel is known to take.
_PATHS = (
    _STORED,
    _SILU_AND_MUL,
    replace(_STORED, stores_activation=False),
    _FUSED,
    replace(_FUSED, stores_activation=True),
)

# Parts of the names of vLLM's experts classes and SGLang's runners, as `_plain` gives them. The first match counts.
_KINDS = {
    "marlin": "weight_only",
    "humming": "weight_only",
    "oai": "weight_only",
    "tritonkernel": "weight_only",
    "deepgemm": "deep_gemm",
    "trtllm": "trtllm",
    "flashinfermxfp4": "trtllm",
    "cutedslbatched": "flashinfer_cutlass",  # which also stores GEMM1's output
    "cutedsl": "cutedsl",
    "flashinferexperts": "flashinfer_cutlass",
    "flashinfercutlass": "flashinfer_cutlass",
    "cutlass": "cutlass",
    "triton": "triton",
}


def roundings_of(kernel: str, precision: Precision, *, e8m0: bool) -> tuple[Rounding, ...]:
    """Each way in which a vLLM experts class or an SGLang runner may round, the likeliest first.

    `e8m0` says whether the engine uses DeepGEMM's power-of-two scales. Where the source leaves a doubt, and for a
    kernel that we do not know, there are several.
    """
    facts = precision.facts
    if not facts.quantizes_inputs:
        return (DEFAULT_ROUNDING,)
    kind = _kind_of(kernel)
    if kind == "weight_only":
        return (WEIGHT_ONLY,)
    if facts.block_scaled:
        found = _for_fp8_block(kind, e8m0)
    elif facts.is_fp8:
        found = _for_fp8(kind)
    elif precision is Precision.NVFP4:
        found = _for_nvfp4(kind)
    else:
        found = _for_mxfp4(kind, _plain(kernel))
    if kind is None:
        found.append(WEIGHT_ONLY)
    return tuple(dict.fromkeys(found))


def _plain(kernel: str) -> str:
    return kernel.lower().replace("_", "")


def _kind_of(kernel: str) -> str | None:
    name = _plain(kernel)
    return next((kind for part, kind in _KINDS.items() if part in name), None)


def _for_fp8_block(kind: str | None, e8m0: bool) -> list[Rounding]:
    """In FP8, one path of `_PATHS` is within the limit of all the others. The inputs' scales are what matters."""
    through_fp8 = Rounding(gemm1_output=Gemm1Output.FP8, stores_activation=False)
    # The engine quantizes GEMM1's input, and TRT-LLM's kernel GEMM2's.
    trtllm = [through_fp8, replace(through_fp8, inputs=Inputs.POWER_OF_TWO, gemm2_inputs=Inputs.OF_FORMAT)]
    power_of_two = replace(_SILU_AND_MUL, inputs=Inputs.POWER_OF_TWO, requantizes_weights=kind == "deep_gemm")
    usual = [_SILU_AND_MUL, power_of_two]
    if e8m0:
        trtllm.reverse()
        usual.reverse()
    if kind == "flashinfer_cutlass":  # it quantizes both for itself
        return [_STORED]
    if kind is None:
        return usual + trtllm
    return trtllm if kind == "trtllm" else usual


def _for_fp8(kind: str | None) -> list[Rounding]:
    if kind == "trtllm":
        return [_FUSED]
    if kind == "flashinfer_cutlass":
        return [replace(_STORED, stores_activation=False)]
    return [_SILU_AND_MUL, replace(_SILU_AND_MUL, inputs=Inputs.PER_TOKEN)]


def _for_nvfp4(kind: str | None) -> list[Rounding]:
    """FP4's steps are so wide that each path counts, and most of these kernels ship only as binaries."""
    likeliest = _FUSED if kind in ("trtllm", "cutedsl") else _STORED
    return [likeliest, *_PATHS]


def _for_mxfp4(kind: str | None, name: str) -> list[Rounding]:
    in_fp4 = [replace(path, inputs=Inputs.MXFP4) for path in _PATHS]
    if kind == "triton":  # SGLang's runner of that name leaves MXFP4 to OpenAI's kernels
        return [WEIGHT_ONLY]
    if kind == "deep_gemm":  # its blocks are of 128, but under power-of-two scales their size changes no rounding
        return [_STORED]
    if kind == "cutlass":
        return in_fp4
    if kind is None:
        return [_STORED, *in_fp4]
    # One class serves both types of input, by the GPU and the engine's settings.
    in_mxfp8 = _STORED if kind == "flashinfer_cutlass" else _FUSED
    return [in_mxfp8, WEIGHT_ONLY] if "mxfp8" in name else [WEIGHT_ONLY, in_mxfp8]
