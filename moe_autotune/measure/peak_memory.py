"""Peak scratch memory, as a figure that is the same from one cold start to the next."""

import itertools
from collections.abc import Callable

import torch
from torch.autograd.profiler import profile  # torch.profiler would take seconds to import the compiler


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that `call` holds at once when warm, counting what its first run left allocated.

    The order matters. Warming up first keeps a compiler's one-off temporaries out of the figure, and freeing
    nothing before the second run keeps buffers that persist in it.
    """
    return _cuda_peak_bytes(call, device) if device.type == "cuda" else _cpu_peak_bytes(call)


def _cuda_peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    # Requested bytes, because allocated bytes depend on which cached block the allocator happened to split.
    before = torch.cuda.memory_stats(device).get("requested_bytes.all.current", 0)
    call()
    torch.cuda.reset_peak_memory_stats(device)
    call()
    torch.cuda.synchronize(device)
    return torch.cuda.memory_stats(device).get("requested_bytes.all.peak", 0) - before


def _cpu_peak_bytes(call: Callable[[], object]) -> int:
    kept_bytes = sum(_memory_events(call))
    return kept_bytes + max(itertools.accumulate(_memory_events(call), initial=0))


def _memory_events(call: Callable[[], object]) -> list[int]:
    """Each allocation and, negative, each release, in order."""
    with profile(profile_memory=True, use_kineto=True) as recording:
        call()
    assert recording.kineto_results is not None
    events = [event for event in recording.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
