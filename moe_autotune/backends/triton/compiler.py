"""What the installed release of Triton can build. This does not import it."""

import functools

from moe_autotune.core.device import Device
from moe_autotune.core.requirements import OLDEST
from moe_autotune.core.versions import installed_versions, release
from moe_autotune.kernels.triton.schedule import Schedule, Tiling

# Earlier releases leave a fence out before the tensor cores read shared memory (triton #9610). On a B200 a few values
# then differ from run to run (pytorch #181248), too few for a check against the reference to find.
_SAFE_ON_BLACKWELL = "3.7.1"
_SPECIALIZES_WARPS = (3, 8)  # 3.6 fails to compile our persistent loop that way, and 3.7 spills
_FLATTENS_TMA_STORES = (3, 9)  # earlier releases fail on the branch for an expert's short last tile


@functools.cache
def triton_release() -> tuple[int, ...]:
    """Zeros where Triton is not installed."""
    return release(installed_versions().get("triton", ""))


def unfit_release(device: Device, version: str) -> str | None:
    """Why that release of Triton must build none of our kernels for the device."""
    if device.has_tensor_memory and release(version) < release(_SAFE_ON_BLACKWELL):
        return f"needs Triton {_SAFE_ON_BLACKWELL} or later on sm_{device.arch}, where {version} builds a race into it"
    if release(version) < release(OLDEST["triton"]):
        return f"needs Triton {OLDEST['triton']} or later, not {version}"
    return None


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
