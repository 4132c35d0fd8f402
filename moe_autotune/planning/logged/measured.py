"""An estimate of memory, corrected by how far the same arithmetic was off for the logged start."""

from dataclasses import replace

from moe_autotune.core.units import GIB
from moe_autotune.planning.fit.memory import Memory
from moe_autotune.server.start_log import StartLog

_DRIFT_BYTES = GIB // 4  # what other settings may move that we do not count, such as tables of blocks
_WARM_UP_BYTES = GIB  # the least that is set aside for what a warm-up takes


def with_measured_weights(memory: Memory, logged: Memory, weights_bytes: int) -> Memory:
    """`logged` is the estimate for the logged start, whose GPUs held the same weights."""
    more_bytes = weights_bytes - logged.stage.weights_bytes
    stage = replace(memory.stage, other_bytes=memory.stage.other_bytes + more_bytes, is_sized=True)
    return _with_rooms(replace(memory, stage=stage), [room - more_bytes for room in _rooms(memory)])


def with_measured_cache(memory: Memory, logged: Memory, log: StartLog, *, is_changed: bool) -> Memory:
    """Each guess at the overhead moves the measured cache by what the changed flags would take under that guess."""
    assert log.kv_cache_bytes is not None
    moved = [log.kv_cache_bytes + new - old for new, old in zip(_rooms(memory), _rooms(logged), strict=True)]
    least, expected, most = min(moved), moved[1], max(moved)
    if log.is_cache_estimate and (is_changed or not log.failure):  # it is then only an upper bound
        expected = min(expected, memory.room_bytes)
        least = min(least - _WARM_UP_BYTES, expected)
    if is_changed:
        least, most = least - _DRIFT_BYTES, most + _DRIFT_BYTES
    overhead_bytes = max(memory.overhead_bytes + memory.room_bytes - expected, 0)
    return _with_rooms(replace(memory, overhead_bytes=overhead_bytes), [least, expected, most])


def with_doubt(memory: Memory, logged: Memory, cache_bytes: int) -> Memory:
    """Where the measurement does not hold, whatever we missed in the logged start may still be there."""
    missed_bytes = max(logged.least_room_bytes - cache_bytes, 0)
    return replace(memory, least_room_bytes=memory.least_room_bytes - missed_bytes)


def with_measured_tokens(memory: Memory, logged: Memory, log: StartLog) -> Memory:
    """For a cache in which every token takes the same bytes as in the logged one."""
    if not (memory.request and logged.request and logged.limits.length and log.kv_cache_tokens and log.kv_cache_bytes):
        return memory
    factor = (log.kv_cache_bytes / log.kv_cache_tokens) / (logged.request.size_bytes / logged.limits.length)
    sizes = {key: round(factor * getattr(memory.request, key)) for key in ("size_bytes", "least_cache_bytes")}
    return replace(memory, request=replace(memory.request, **sizes)) if factor > 0 else memory


def _rooms(memory: Memory) -> list[int]:
    return [memory.least_room_bytes, memory.room_bytes, memory.most_room_bytes]


def _with_rooms(memory: Memory, rooms: list[int]) -> Memory:
    return replace(memory, least_room_bytes=rooms[0], room_bytes=rooms[1], most_room_bytes=rooms[2])
