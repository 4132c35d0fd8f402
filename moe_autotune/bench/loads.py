"""The loads that the servers are put under."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from moe_autotune.core.errors import InputError
from moe_autotune.core.units import format_tokens
from moe_autotune.engines.bench import Load
from moe_autotune.server.deployment import Limits

MAX_LOADS = 16
_SPARE_TOKENS = 16  # the engines keep a few tokens of the context for themselves
_BATCHES = 4  # in one load
_LEAST_REQUESTS = 8
_USUAL = Load(concurrency=64, input_tokens=1024, output_tokens=256, requests=0)  # for what a user leaves out
_DEFAULTS = (
    Load(concurrency=1, input_tokens=128, output_tokens=256, requests=8),  # decode, for one user
    Load(concurrency=64, input_tokens=128, output_tokens=512, requests=256),  # decode, when busy
    Load(concurrency=8, input_tokens=4096, output_tokens=8, requests=128),  # prefill
)


class Sizes(NamedTuple):
    """What a user asks for."""

    concurrencies: Sequence[int] = ()
    input_tokens: int | None = None
    output_tokens: int | None = None
    requests: int | None = None


def choose_loads(limits: Limits, sizes: Sizes) -> tuple[Load, ...]:
    """One for each concurrency, if any size is given. Else the defaults, cut to what the server can hold."""
    if len(sizes.concurrencies) > MAX_LOADS:
        raise InputError(f"--concurrency has {len(sizes.concurrencies)} values, and the limit is {MAX_LOADS}.")
    loads = [_within(load, limits) for load in _DEFAULTS]
    if sizes.concurrencies or sizes.input_tokens or sizes.output_tokens:
        usual = _within(_USUAL, limits)
        loads = [
            Load(
                concurrency=concurrency,
                input_tokens=sizes.input_tokens or usual.input_tokens,
                output_tokens=sizes.output_tokens or usual.output_tokens,
                requests=max(_BATCHES * concurrency, _LEAST_REQUESTS),
            )
            for concurrency in sizes.concurrencies or [usual.concurrency]
        ]
    loads = [replace(load, requests=sizes.requests or load.requests) for load in loads]
    for load in loads:
        _check(load, limits)
    return tuple(dict.fromkeys(loads))


def describe_load(load: Load) -> str:
    return f"{load.concurrency:,} at once, {load.input_tokens:,} in, {load.output_tokens:,} out"


def rough_load_s(load: Load) -> float:
    """For a dry run: 20 ms for a step of decode, and 10,000 tokens of prefill a second."""
    batches = (load.requests + load.warm_up_requests) / load.concurrency
    return batches * load.output_tokens * 0.02 + load.requests * load.input_tokens / 10_000


def _within(load: Load, limits: Limits) -> Load:
    concurrency = min(load.concurrency, limits.seqs)
    tokens = load.input_tokens + load.output_tokens
    share = min(1.0, (limits.length - _SPARE_TOKENS) / tokens) if limits.length else 1.0
    return Load(
        concurrency=concurrency,
        input_tokens=max(int(load.input_tokens * share), 1),
        output_tokens=max(int(load.output_tokens * share), 1),
        requests=max(load.requests * concurrency // load.concurrency, _LEAST_REQUESTS),
    )


def _check(load: Load, limits: Limits) -> None:
    tokens = load.input_tokens + load.output_tokens
    if limits.length and tokens > limits.length:
        raise InputError(
            f"A request would have {format_tokens(tokens)}, and the server's context holds {limits.length:,}. "
            "Lower --input-len or --output-len."
        )
    if load.requests < load.concurrency:
        raise InputError(
            f"{load.requests:,} requests cannot keep {load.concurrency:,} running at once. "
            "Raise --requests, or lower --concurrency."
        )
