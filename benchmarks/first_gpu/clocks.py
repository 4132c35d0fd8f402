"""The GPU's clock, power and reasons for throttling while something is timed."""

import statistics
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pynvml
import torch

from moe_autotune.selftest.step import Finding

_INTERVAL_S = 0.05
# NVML's bits. The others say that the GPU is idle, or that someone set its clocks.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat (hardware)", 0x80: "power brake"}


def with_clocks(check: Callable[[], Finding], device: str) -> Finding:
    finished = threading.Event()
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    with ThreadPoolExecutor(1) as thread:
        clocks = thread.submit(_watch, uuid, finished)
        try:
            finding = check()
        finally:
            finished.set()
    return Finding(finding.detail, {**finding.figures, "clocks": clocks.result()})


def clocks_text(clocks: dict[str, Any]) -> str:
    if "unread" in clocks:
        return f"The clocks could not be read ({clocks['unread']})."
    throttles = ", ".join(f"{name} in {share:.0%} of samples" for name, share in clocks["throttled"].items())
    return (
        f"SM clock: median {clocks['median_mhz']:,.0f} MHz, least {clocks['least_mhz']:,}. "
        f"Most power: {clocks['most_w']:.0f} W. Throttled: {throttles or 'never'}."
    )


def _watch(uuid: str, finished: threading.Event) -> dict[str, Any]:
    clocks_mhz, powers_mw, reasons = [], [], []
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        while not reasons or not finished.wait(_INTERVAL_S):
            clocks_mhz.append(pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM))
            powers_mw.append(pynvml.nvmlDeviceGetPowerUsage(gpu))
            reasons.append(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu))
    except pynvml.NVMLError as error:  # a virtual GPU or a MIG slice keeps these to itself
        return {"unread": str(error)}
    shares = {name: statistics.fmean(bool(each & bit) for each in reasons) for bit, name in _THROTTLES.items()}
    return {
        "median_mhz": statistics.median(clocks_mhz),
        "least_mhz": min(clocks_mhz),
        "most_w": max(powers_mw) / 1000,
        "throttled": {name: share for name, share in shares.items() if share},
    }
