"""Logs for tests. `vllm_started.log` is made up, with far less cache than we plan. The rest are the stand-in's, cut."""

from pathlib import Path

_ERROR_PREFIX = "(Worker_TP{rank} pid={rank}0) ERROR 12-01 10:00:25 [multiproc_executor.py:888] "


def sample(name):
    return Path(__file__).with_name(f"{name}.log").read_text(encoding="utf-8")


def until(words, name="vllm_started"):
    """Up to the end of the line that has them."""
    text = sample(name)
    return text[: text.index("\n", text.index(words)) + 1]


def crash(error, *functions, rank=0, path="vllm/v1/worker/gpu_worker.py"):
    """The lines of a vLLM worker that fails in those functions."""
    frames = [f'  File "/opt/{path}", line 1, in {name}' for name in ("worker_busy_loop", *functions)]
    lines = ["WorkerProc hit an exception.", "Traceback (most recent call last):", *frames, error]
    return "".join(f"{_ERROR_PREFIX.format(rank=rank)}{line}\n" for line in lines)


def out_of_memory(asked="2.00 GiB", free="1.50 GiB"):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked}. "
        f"GPU 0 has a total capacity of 79.18 GiB of which {free} is free."
    )
