"""What the installed release of Triton can build. This does not import it."""

import functools

from moe_autotune.kernels.triton.schedule import Schedule, Tiling
from moe_autotune.versions import installed_versions, release

_SPECIALIZES_WARPS = (3, 8)  # 3.6 fails to compile our persistent loop that way, and 3.7 spills
_FLATTENS_TMA_STORES = (3, 9)  # earlier releases fail on the branch for an expert's short last tile


@functools.cache
def triton_release() -> tuple[int, ...]:
    """Zeros where Triton is not installed."""
    return release(installed_versions().get("triton", ""))


def cannot_build_tiling(tiling: Tiling) -> str | None:
    is_flattened = tiling.persistent and tiling.flatten
    needs = (
        (tiling.warp_specialize, "warp_specialize", _SPECIALIZES_WARPS),
        (tiling.tma_store and is_flattened, "tma_store in a flattened persistent loop", _FLATTENS_TMA_STORES),
    )
    for is_used, feature, (major, minor) in needs:
        if is_used and triton_release() < (major, minor):
            return f"{feature} needs Triton {major}.{minor} or later"
    return None


def cannot_build(schedule: Schedule) -> str | None:
    """Why a schedule that the device could run cannot be built here."""
    return cannot_build_tiling(schedule.up) or cannot_build_tiling(schedule.down)
