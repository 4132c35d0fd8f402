"""What one release of SGLang does by default, and what it refuses.

`releases/rules.json` holds the answers of its own code, which `tests/releases/sglang_rules.py` asked for.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from moe_autotune.core.device import Device, Family
from moe_autotune.core.formats import Precision
from moe_autotune.core.units import GIB
from moe_autotune.engines.sglang.releases import RELEASES
from moe_autotune.server.model import Model
from moe_autotune.server.release import NEWEST, Release

ARCHS = (80, 89, 90, 100, 120)  # the order of each row of facts
USUAL_CLASS = "MixtralForCausalLM"  # it has no rules of its own

# What was read and not asked, as most of it shows only once a model loads. Each has its first release.
_SINCE = {
    "early_decode_role": (0, 5, 11),  # a decode server loses its radix cache before the model's rules look at that
    "arrivals_in_state_pool": (0, 5, 11),
    "no_buffer_on_flashinfer": (0, 5, 11),
    "wider_extra_buffer": (0, 5, 13),  # for classes other than Qwen's
    "paged_trees_on_triton": (0, 5, 13),
    "nvfp4_marlin": (0, 5, 13),
    "drafts_in_state_pool": (0, 5, 13),
    "fixed_window_pool": (0, 5, 14),
    "extra_buffer_by_default": (0, 5, 14),
    "overlap_checks_indexers": (0, 5, 13),
    "pages_for_fa4": (0, 5, 15),
    "lazy_buffer_with_drafts": (0, 5, 17),
    "lazy_buffer_with_dflash": (0, 5, 18),
    "shared_indexer_caches": (0, 5, 18),
    "triton_in_place_of_cutlass": (0, 5, 18),
    "strategy_needs_states": (0, 5, 21),
    "decode_radix_with_dspark": (0, 5, 21),
    "prefill_without_drafts": (0, 5, 22),
    "decode_radix_with_drafts": (0, 5, 23),
    "dflash_with_dp_attention": (0, 5, 23),
    "pages_for_dflash": (0, 5, 23),
    "lazy_buffer_in_prefill": (1, 0, 0),
    "dflash_across_stages": (1, 0, 0),
    "blocks_check_steps": (1, 0, 0),
    "arrivals_in_share": (1, 0, 0),
    "finer_fp8_blocks": (1, 0, 0),
    "compact_draft_states": (1, 0, 0),
}
# Classes that we did not ask about, by how their names begin, and one that the newest releases treat alike.
_ALIKE = {
    ("MistralLarge", "Pixtral", "Glm5Next", "Dots3Note", "HYV4ForCausalLM"): "DeepseekV3ForCausalLM",
    ("Qwen3_5Moe", "Qwen4Exp", "InternS2Preview"): "Qwen3NextForCausalLM",
    ("MiMoV2",): "Qwen3MoeForCausalLM",
    ("Cohere2Moe",): "Glm4MoeForCausalLM",
    ("MiniMaxM3",): "MiniMaxM2ForCausalLM",
}
_USUAL_METHODS = {Precision.NVFP4: "modelopt", Precision.MXFP4: "mxfp4", Precision.INT4: "compressed_tensors"}


class Tier(NamedTuple):
    """The defaults for GPUs of at least some memory."""

    least_gib: int
    chunk_tokens: int
    graph_seqs: int
    wide_graph_seqs: int  # from --tp-size 4


@dataclass(frozen=True)
class Rules:
    release: Release

    def __getitem__(self, fact: str) -> Any:
        return RELEASES.facts("rules", self.release)[fact]

    def get(self, fact: str) -> Any:
        return RELEASES.facts("rules", self.release).get(fact)

    @property
    def is_recent(self) -> bool:
        """Whether the rules that we read from the newest source, and did not ask for, hold for it too."""
        return RELEASES.is_tunable(self.release)

    def has(self, feature: str) -> bool:
        return self.release.rules >= _SINCE[feature]

    def has_flag(self, flag: str) -> bool:
        return RELEASES.has_flag(self.release, flag)

    def choices(self, flag: str) -> tuple[str, ...]:
        return RELEASES.choices(self.release, flag) or ()

    def tier(self, device: Device | None) -> Tier:
        """Without a GPU to go by, an H100's."""
        memory_gib = device.memory_bytes / GIB if device and device.is_gpu else 80
        tiers = map(Tier._make, reversed(self["tiers"]))
        return next(tier for tier in tiers if tier.least_gib <= memory_gib)

    def lacks_class(self, model: Model) -> bool:
        """Whether the model's class came with a later release."""
        fact = f"class {model.architecture}"
        return self.get(fact) is None and Rules(NEWEST).get(fact) is not None

    def asked_class(self, model: Model) -> str | None:
        """The class whose answers hold for the model. None where it has rules of its own that we did not ask for."""
        name = model.architecture
        if self.get(f"pages {name}"):
            return name
        if self.lacks_class(model):
            return None
        if not self.get(f"class {name}"):
            return USUAL_CLASS
        alike = next((like for starts, like in _ALIKE.items() if name.startswith(starts)), None)
        return alike if self.is_recent else None

    def of_class(self, fact: str, model: Model, device: Device | None) -> Any:
        """From a row of facts. None where we did not ask, and where the release refused."""
        row = self.get(f"{fact} {self.asked_class(model)}")
        return row[ARCHS.index(asked_arch(device))] if row else None

    def settled_runner(self, model: Model, device: Device | None) -> str | None:
        """The MoE runner as the arguments leave it, with no exchange. `auto` leaves the choice to the layer."""
        return self.of_class(f"runners {_kind(model)}", model, device)


def asked_arch(device: Device | None) -> int:
    """The one of `ARCHS` that stands for the device. Without a GPU, Hopper."""
    family = device.family if device and device.is_gpu else Family.HOPPER
    return max(family.value, ARCHS[0])


def _kind(model: Model) -> str:
    """The checkpoint's method and its experts' precision, as the facts name them."""
    precision, method = model.precision, model.checkpoint.method
    if not precision.quantized:
        return "bf16"
    if method in ("", "online"):
        method = _USUAL_METHODS.get(precision, "fp8")
    if precision.facts.is_fp8:  # SGLang goes by the method, whatever the scales' shape
        precision = Precision.FP8_BLOCK if method == "fp8" else Precision.FP8
    return f"{method}/{precision}"
