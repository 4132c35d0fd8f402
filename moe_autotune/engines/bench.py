"""What `bench` needs of an engine: its own benchmark client, and how to keep one of its servers apart from all else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from moe_autotune.server.release import Release


class Obstacle(StrEnum):
    """Why a server cannot be measured."""

    SEVERAL_NODES = "it spans several nodes, and bench can start and stop a server only on this one"
    RAY = "Ray's workers may belong to a cluster, where bench could not stop them"
    SHARED_CACHE = "it shares its KV cache with other servers, which the benchmark would disturb, or gain from"
    SHARED_WEIGHTS = "it shares its weights with other processes"
    NO_TOKENIZER = "the engine's benchmark client needs the tokenizer"
    NO_HTTP = "the engine's benchmark client needs the HTTP server"


@dataclass(frozen=True, kw_only=True)
class Load:
    """Requests of one size. As each ends, the next is sent."""

    concurrency: int
    input_tokens: int
    output_tokens: int
    requests: int

    @property
    def warm_up_requests(self) -> int:
        """One full batch."""
        return max(self.concurrency, 2)


@dataclass(frozen=True, kw_only=True)
class Drive:
    """One run of the client."""

    load: Load
    seed: int
    url: str
    api_key: str
    result_path: Path  # for one JSON object


@dataclass(frozen=True, kw_only=True)
class BenchUse:
    """The patterns are matched at the start of `--flag VALUE...`, with dashes for the flag's underscores."""

    client: Callable[[Drive, Release], list[str]]  # its module and arguments, to follow `python -m`
    client_flags: str  # a pattern for the server's flags that the client needs too
    dropped_flags: str  # for those that say where and how it listens, or that would silence its log
    refused_flags: Mapping[str, str]  # for those that rule a benchmark out, and why
    keyless_flags: str = "$^"  # for those under which it takes no API key
    client_trusts_model: bool = False  # whether the client runs a tokenizer's own code, unasked
    tuner_subfolders: tuple[str, ...] = ()  # of its own folder, where it saves what FlashInfer's tuner picks
    server_flags: tuple[str, ...] = ()  # that each server gets, beside its address
    variables: Callable[[Path, Mapping[str, str]], dict[str, str]]  # from its own folder, and those that it had
