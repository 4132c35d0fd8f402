"""Which lines of vLLM hold torch's memory: what stays after the start, and what each part of it holds at its peak."""

from collections import Counter, defaultdict

import torch

from moe_autotune.core.units import MIB

# Functions of vLLM. An allocation belongs to the innermost one on its stack.
_PARTS = {
    "load_model": "loading",
    "_init_runtime_state": "the runner",
    "profile_run": "profile run",
    "_dummy_sampler_run": "sampler",
    "kernel_warmup": "tuning",
    "_warmup_kernels": "warm-up",
    "run_kv_cache_sizing_warmup": "sizing steps",
    "run_context_prefill_warmup": "long context",
    "compute_prompt_logprobs": "prompt logprobs",
    "capture_model": "graphs",
}
_LEAST_BYTES = 4 * MIB
_FRAMES_SHOWN = 2


def start_tracing():
    torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=2_000_000)


def describe_allocations():
    snapshot = torch.cuda.memory._snapshot()
    events = snapshot["device_traces"][0]
    kept = _live(events)
    tables = defaultdict(list)
    for event in kept.values():
        tables[f"Kept from {_part(event)}"].append(event)
    kept_ids = set(map(id, kept.values()))
    for part, index in _peaks(events, kept_ids).items():
        live = _live(events[: index + 1]).values()
        tables[f"Peak of {part}"] = [event for event in live if id(event) not in kept_ids]
    tables["Pinned, in segments that are mostly free"] = list(_pins(snapshot["segments"], kept))
    return "\n".join(_table(title, events) for title, events in tables.items())


def _live(events):
    live = {}
    for event in events:
        if event["action"] == "alloc":
            live[event["addr"]] = event
        elif event["action"] == "free_requested":
            live.pop(event["addr"], None)
    return live


def _peaks(events, kept_ids):
    """For each part, the event after which most is held that is freed later."""
    sizes, held_bytes, highest = {}, 0, {}
    for index, event in enumerate(events):
        if event["action"] == "free_requested":
            held_bytes -= sizes.pop(event["addr"], 0)
        elif event["action"] == "alloc" and id(event) not in kept_ids:
            sizes[event["addr"]] = event["size"]
            held_bytes += event["size"]
            part = _part(event)
            highest[part] = max(highest.get(part, (0, 0)), (held_bytes, index))
    return {part: index for part, (_, index) in highest.items()}


def _pins(segments, kept):
    """The free bytes of each segment, put down to an allocation that keeps the segment from being released."""
    for segment in segments:
        events = [kept[block["address"]] for block in segment["blocks"] if block["address"] in kept]
        if events:
            yield {**events[0], "size": segment["total_size"] - segment["allocated_size"]}


def _part(event):
    return next((_PARTS[frame["name"]] for frame in event["frames"] if frame["name"] in _PARTS), "the rest")


def _table(title, events):
    sizes, counts = Counter(), Counter()
    for event in events:
        frames = [frame for frame in event["frames"] if "/torch/" not in frame["filename"]]
        frames = [frame for frame in frames if "/stand_in/" not in frame["filename"]][:_FRAMES_SHOWN]
        place = " < ".join(f"{'/'.join(each['filename'].split('/')[-2:])}:{each['line']}" for each in frames)
        sizes[place] += event["size"]
        counts[place] += 1
    rows = [
        f"{size / MIB:9.0f} x{counts[place]:<3} {place}" for place, size in sizes.most_common() if size >= _LEAST_BYTES
    ]
    return "\n".join([f"{title}: {sizes.total() / MIB:.0f} MiB", *rows])
