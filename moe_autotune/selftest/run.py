"""Runs steps, each in its own process, within one deadline."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_autotune.core.environment import Environment
from moe_autotune.core.files import write_atomically
from moe_autotune.core.records import to_record
from moe_autotune.measure.trial import Failure, WorkerError
from moe_autotune.selftest.step import Finding, Step, StepResult
from moe_autotune.workers.worker import ProcessWorker

FORMAT = "moe-autotune selftest"
FORMAT_VERSION = 1
_LEAST_USEFUL_S = 5.0


@dataclass
class Report:
    environment: Environment
    finished: bool = False
    steps: list[StepResult] = field(default_factory=list)

    def record(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": FORMAT_VERSION, **to_record(self)}

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps(self.record(), indent=1) + "\n")


class _Caller:
    """Lives in the worker."""

    def call(self, check: Callable[[], Finding], device: str) -> Finding:
        if device != "cpu":
            import torch

            torch.cuda.set_device(device)  # kernels, graphs and events go to the current device
        return check()


def run_steps(
    steps: Iterable[Step], deadline_s: float, processes: int = 1, device: str = "cpu"
) -> Generator[StepResult, None, None]:
    """Each step's result, as it comes. The deadline is on the monotonic clock."""
    with ThreadPoolExecutor(processes) as threads, contextlib.ExitStack() as closing:
        results = []
        for step in steps:
            worker = closing.enter_context(contextlib.closing(ProcessWorker(_Caller, unset=("TRITON_INTERPRET",))))
            results.append(threads.submit(_run_step, step, worker, deadline_s, device))
        yield from (result.result() for result in (as_completed(results) if processes > 1 else results))


def _run_step(step: Step, worker: ProcessWorker, deadline_s: float, device: str) -> StepResult:
    start_s = time.monotonic()
    left_s = deadline_s - start_s
    if step.skipped or left_s < _LEAST_USEFUL_S:
        return StepResult(step.name, "skipped", step.skipped or "the time limit was reached before it")
    try:
        with contextlib.closing(worker):
            finding = worker.call("call", step.check, device, limit_s=min(step.limit_s, left_s))
        result = StepResult(step.name, "passed", finding.detail, figures=finding.figures)
    except WorkerError as error:
        result = StepResult(step.name, "skipped" if error.failure is Failure.UNAVAILABLE else "failed", str(error))
        if error.failure is Failure.HANG and left_s < step.limit_s:
            hint = "; a first build takes long, and goes on from here next time" if step.builds_library else ""
            result = StepResult(step.name, "skipped", f"the time limit cut it short{hint}")
    return dataclasses.replace(result, duration_s=round(time.monotonic() - start_s, 1))
