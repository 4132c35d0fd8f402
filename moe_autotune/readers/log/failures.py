"""Finds the error that ended a server, among harmless tracebacks and the errors that only followed from it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from moe_autotune.core.units import GIB, KIB, MIB, format_bytes
from moe_autotune.engines.engine import Engine
from moe_autotune.engines.log_format import NUMBER, Facts, KnownError
from moe_autotune.readers.log.messages import Message
from moe_autotune.readers.log.quoting import quotable
from moe_autotune.server.change import Change
from moe_autotune.server.start_log import Cause, Failure, Phase

_TRACEBACK = "Traceback (most recent call last)"
_CHAINED = ("During handling of the above", "was the direct cause of")
_DETAILS = ("Value error, ", "Assertion failed, ")  # pydantic's, a line below its error
_DEATHS = ("Killed", "Segmentation fault", "Fatal Python error", "died unexpectedly", "Received sigquit")
_EXPERTS = "fused_moe"  # in the path of a frame
_BUILDING = "initialize_model"  # both engines check a model's shapes under this function
_PYTHON_M = "_run_module_as_main"
_FRAME = re.compile(r'File "(?P<path>[^"]*)", line \d+, in (?P<function>\S+)')
_ERROR = re.compile(
    r"(?:^|(?<!raise)(?<!except)\s)"
    r"(?P<error>(?:\w+\.){0,8}(?:[A-Z]\w{0,60}Error|\w{0,60}Exception|KeyboardInterrupt)(?:: .*|$))"
)
_PARSER_ERROR = re.compile(r"[\w.]+(?: serve)?: error: (?:unrecognized arg|argument |ambiguous |the following arg).*")
_PEER_IS_GONE = r"Connection (?:closed|reset) by peer|Broken pipe|remote process exited|Failed to recv"
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|out of memory|OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED")
_SIZE = rf"({NUMBER}) (bytes|[KMG]iB)"
_UNIT_BYTES = {"bytes": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}
_CHECK = re.compile(r"(?:[\w.]+\.)?(?:Value|NotImplemented|Assertion|Validation)Error\b")
_REFUSING = re.compile(
    r"(?i)not support|unsupported|supports the deployment|only support|divisible|incompatible|not compatible"
    r"|requires? (?:sm|compute|a GPU)|No valid \w+ backend|derived (?:max_model_len|context_length)|: error: "
)
_FOREIGN = (
    KnownError(
        r"Address already in use|EADDRINUSE",
        Cause.OTHER,
        "another process has its port",
        change=Change(flags={"port": ("--port", "PORT")}, effect="with a port that is free"),
    ),
    KnownError(
        r"trust[_-]remote[_-]code",
        Cause.REFUSED,
        "the checkpoint brings code of its own, which it may not run unasked",
        change=Change(flags={"trust_remote_code": ("--trust-remote-code",)}, effect="only if you trust that code"),
    ),
    KnownError(
        r"[Gg]ated ?[Rr]epo|401 Client Error",
        Cause.OTHER,
        "the hub would not give it the model",
        change=Change(variables={"HF_TOKEN": "TOKEN"}, effect="with the token of an account that may read the model"),
    ),
    KnownError(
        r"HFValidationError|Repo id must|Invalid repository ID|No such file|Can't load|Cannot find any model weights",
        Cause.OTHER,
        "it did not find a file that it needs",
    ),
    KnownError(
        r"does not recognize this architecture", Cause.OTHER, "its transformers package is older than the model"
    ),
    KnownError(r"^KeyboardInterrupt", Cause.OTHER, "it was stopped from outside, as by a probe that would not wait"),
)


def failure_keywords(engine: Engine) -> list[str]:
    log_format = engine.log
    functions = (_PYTHON_M, *log_format.fatal_frames, *log_format.frames)
    errors = ("Error", "Exception", "KeyboardInterrupt", ": error: ", *_DETAILS, *_DEATHS)
    frames = (_EXPERTS + "/", _BUILDING, f"/bin/{engine.name}", *(f" in {name}" for name in functions))
    return [_TRACEBACK, *_CHAINED, *errors, *log_format.fatal_words, *frames]


@dataclass
class _Chain:
    """A traceback, with those that were raised while it was handled."""

    phase: Phase  # of the start, when it came
    is_after_cache: bool
    is_fatal: bool = False
    is_warning: bool = False
    is_open: bool = True  # whether an error is still to come
    is_in_experts: bool = False
    functions: set[str] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)


class Failures:
    """Takes a log's messages in order. The processes' lines may be interleaved."""

    def __init__(self, engine: Engine, facts: Facts) -> None:
        self._engine, self._facts = engine, facts
        self._chains: list[_Chain] = []
        self._latest: dict[str, _Chain] = {}
        self._is_announced: dict[str, bool] = defaultdict(bool)

    def forget(self, *, keeps_fatal: bool) -> None:
        """The start went on, so these did not end it. One rank may go on for a while after another has failed."""
        self._chains = [chain for chain in self._chains if keeps_fatal and (chain.is_fatal or chain.is_open)]

    def take(self, message: Message, process: str, phase: Phase) -> None:
        text, log_format = message.text, self._engine.log
        chain = self._latest.get(process)

        def begin() -> _Chain:
            is_warning = message.level in ("DEBUG", "INFO", "WARNING")
            new = _Chain(phase, bool(self._facts.first("has_cache")), self._is_announced[process], is_warning)
            self._chains.append(new)
            self._latest[process] = new
            return new

        self._is_announced[process] |= any(words in text for words in log_format.fatal_words)
        if chain and any(words in text for words in _CHAINED):
            chain.is_open = True
        elif frame := _FRAME.search(text):
            chain = chain if chain and chain.is_open else begin()
            chain.functions.add(frame["function"])
            chain.is_in_experts |= _EXPERTS in frame["path"]
            is_outermost = frame["path"].endswith(f"/bin/{self._engine.name}") or frame["function"] == _PYTHON_M
            chain.is_fatal |= is_outermost or frame["function"] in log_format.fatal_frames
        elif _TRACEBACK in text:
            if not (chain and chain.is_open and chain.errors):
                begin()
        elif chain and chain.errors and text.lstrip().startswith(_DETAILS):
            chain.errors[-1] = f"ValueError: {text.partition(', ')[2]}"
        elif parser_error := _PARSER_ERROR.search(text):
            chain = begin()
            chain.errors, chain.is_fatal, chain.is_open = [parser_error[0]], True, False
        elif error := _ERROR.search(text):
            chain = chain if chain and chain.is_open else begin()
            chain.errors.append(error["error"])
            chain.is_open = False
        elif any(words in text for words in _DEATHS) and message.level != "INFO":
            self._chains.append(_Chain(phase, False, is_fatal=True, is_open=False, errors=[text]))

    def first(self, secrets: Iterable[str]) -> Failure | None:
        """The first that is no echo of another. In a log that was cut, an error may lack its traceback."""
        chains = [chain for chain in self._chains if chain.errors and not chain.is_warning]
        fatal = [chain for chain in chains if chain.is_fatal]
        echoes = [chain for chain in chains if self._is_echo(chain.errors[-1]) and self._known(chain) is None]
        causes = [chain for chain in fatal if chain not in echoes]
        causes = causes or [chain for chain in chains if self._known(chain) or self._memory_error(chain)]
        if causes:
            return self._explained(causes[0], secrets)
        if not echoes:
            return None
        what = "one of its processes ended, and this log does not show why; often the host ran out of memory"
        return self._failure(echoes[0], Cause.OTHER, what, quotable(echoes[0].errors[-1], secrets))

    def _is_echo(self, error: str) -> bool:
        is_death = not _ERROR.match(error) and any(words in error for words in _DEATHS)
        if _OUT_OF_MEMORY.search(error):
            return False
        return is_death or bool(re.search(f"{self._engine.log.echoes}|{_PEER_IS_GONE}", error))

    def _known(self, chain: _Chain) -> tuple[KnownError, re.Match[str]] | None:
        foreign = _FOREIGN if chain.is_fatal else ()
        for known in (*self._engine.log.errors, *foreign):
            for error in chain.errors:
                if match := re.search(known.pattern, error):
                    return known, match
        return None

    def _memory_error(self, chain: _Chain) -> str | None:
        return next(filter(_OUT_OF_MEMORY.search, chain.errors), None)

    def _phase(self, chain: _Chain) -> Phase:
        frames = self._engine.log.frames
        return next((phase for name, phase in frames.items() if name in chain.functions), chain.phase)

    def _explained(self, chain: _Chain, secrets: Iterable[str]) -> Failure:
        if error := self._memory_error(chain):
            return self._out_of_memory(chain, error, quotable(error, secrets))
        if found := self._known(chain):
            known, match = found
            groups = match.groupdict()
            self._facts.add(groups, "")
            what, line = known.what.format(**groups), quotable(match.string, secrets)
            return self._failure(chain, known.cause, what, line, limit=known.limit(groups), change=known.change)
        error = chain.errors[-1]
        is_checking = self._phase(chain) is Phase.SETTINGS or any(_BUILDING in name for name in chain.functions)
        if _REFUSING.search(error) or (is_checking and _CHECK.match(error)):
            what = "it refuses these settings for this model and GPU"
            return self._failure(chain, Cause.REFUSED, what, quotable(error, secrets))
        what = "it met an error that is about neither memory nor its settings"
        return self._failure(chain, Cause.OTHER, what, quotable(error, secrets))

    def _out_of_memory(self, chain: _Chain, error: str, line: str) -> Failure:
        phase = self._phase(chain)
        cause = {Phase.WEIGHTS: Cause.WEIGHTS, Phase.KV_CACHE: Cause.KV_CACHE}.get(phase, Cause.WORKSPACE)
        if phase in (Phase.SETTINGS, Phase.DEVICES) and chain.functions:
            return self._failure(
                chain, Cause.OTHER, "a GPU was full before the model, so another process holds it", line
            )
        asked_bytes, free_bytes = _size(f"Tried to allocate {_SIZE}", error), _size(f"of which {_SIZE} is free", error)
        if total_bytes := _size(f"total capacity of {_SIZE}", error):
            self._facts.add({"gpu_gib": str(total_bytes / GIB)}, "")
        what = "a GPU ran out of memory" + (" in the MoE layer" if chain.is_in_experts else "")
        if asked_bytes and " is free" in error:
            what += f", with {format_bytes(free_bytes)} free when {format_bytes(asked_bytes)} was asked for"
        short_bytes = max(asked_bytes - free_bytes, 0)
        return self._failure(chain, cause, what, line, asked_bytes=asked_bytes, short_bytes=short_bytes)

    def _failure(self, chain: _Chain, cause: Cause, what: str, line: str, **details: object) -> Failure:
        phase = self._phase(chain)
        return Failure(
            cause=cause,
            phase=phase,
            explanation=f"{self._engine.title} stopped {phase.words}: {what}.",
            line=line,
            is_after_cache=chain.is_after_cache,
            is_in_experts=chain.is_in_experts,
            **details,  # type: ignore[arg-type]
        )


def _size(pattern: str, error: str) -> int:
    found = re.search(pattern, error)
    return round(float(found[1]) * _UNIT_BYTES[found[2]]) if found else 0
