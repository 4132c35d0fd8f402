"""The start that a log shows, which flags beside the log may then have changed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.core.units import format_bytes
from moe_autotune.server.start_log import StartLog

if TYPE_CHECKING:
    from moe_autotune.planning.job import Job

_SAME_MEMORY = 0.03  # the driver keeps back about 1% of a preset's figure


@dataclass(frozen=True, kw_only=True, eq=False)
class LoggedStart:
    log: StartLog
    # As that server ran it; with no GPU, if neither the log nor the user says which.
    job: "Job | None"  # None if it was refused, and no server can have its settings
    is_overruled: bool  # whether any setting was given beside the log, other than what fills its gaps
    notes: tuple[str, ...] = ()  # what had to be assumed

    def was_on(self, device: Device) -> bool:
        """Engines give the variants of a GPU one name, so names are not compared."""
        if self.job is None:
            return False
        if gpu := self.job.gpu:
            return gpu.arch == device.arch and has_memory(device, gpu.memory_bytes)
        return has_memory(device, self.log.gpu_bytes or 0)

    def gpu_wanted(self) -> InputError:
        """The GPU in this machine may be another, or full of that very server."""
        log = self.log
        if log.gpu_name:
            fault = f"The log's GPU is {log.gpu_name}, for which there is no preset."
        elif log.gpu_bytes:
            fault = f"The log does not name its GPU, which has {format_bytes(log.gpu_bytes)}."
        else:
            fault = "The log does not name its GPU."
        return InputError(f"{fault} Add --gpu, as in --gpu H100.{log.summary}")


def has_memory(device: Device, size_bytes: int) -> bool:
    return abs(device.memory_bytes - size_bytes) <= _SAME_MEMORY * size_bytes
