"""The parameters of a model's vision and audio encoders, as a plain transformer of their sizes would have."""

from collections.abc import Mapping
from typing import Any

from moe_autotune.readers.models.body.keys import Keys

_TOWERS = ("vision_config", "audio_config")
_USUAL_PARAMETERS = 600_000_000  # for a tower whose keys are not known; most have 0.4 to 0.9 billion


def tower_parameters(document: Mapping[str, Any], text_hidden_size: int) -> int:
    top = Keys(document)
    sections = [parent.section(name) for parent in (top, top.section("thinker_config")) for name in _TOWERS]
    return sum(_parameters(tower, text_hidden_size) for tower in sections if tower.config)


def vision_shape(document: Mapping[str, Any]) -> tuple[int, int] | None:
    shape = _shape(Keys(document).section("vision_config"))
    return shape if all(shape) else None


def _shape(tower: Keys) -> tuple[int, int]:
    depth = tower.size("vt_num_hidden_layers", "depth", "num_hidden_layers", "encoder_layers", "layers")
    return depth, tower.size("vt_hidden_size", "embed_dim", "hidden_size", "d_model", "width")


def _parameters(tower: Keys, text_hidden_size: int) -> int:
    depth, hidden = _shape(tower)
    if not (hidden and depth):
        return _USUAL_PARAMETERS
    width = tower.size("vt_intermediate_size", "intermediate_size", "encoder_ffn_dim") or 4 * hidden
    is_gated = tower.config.get("hidden_act") == "silu" or tower.quirks.gates_tower
    block = 4 * hidden * hidden + (2 + is_gated) * hidden * width

    # A projector takes each square of neighbouring patches to one token of the language model.
    side = tower.size("spatial_merge_size") or (2 if tower.is_on("merge_kernel_size") else 1)
    merged = hidden * side * side
    projectors = 1 + len(tower.entries("deepstack_visual_indexes"))
    return depth * block + projectors * merged * (merged + text_hidden_size)
