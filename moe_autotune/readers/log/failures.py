"""Finds the error that ended a server, among harmless tracebacks and the errors that only followed from it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from moe_autotune.core.units import GIB, KIB, MIB, format_bytes
from moe_autotune.engines.engine import Engine
from moe_autotune.engines.log_format import NUMBER, Facts, KnownError
from moe_autotune.readers.log.messages import Message
from moe_autotune.readers.log.quoting import quotable
from moe_autotune.readers.log.starts import FRAME_KEYWORD
from moe_autotune.server.change import Change
from moe_autotune.server.start_log import Cause, Failure, Phase

_TRACEBACK = "Traceback (most recent call last)"
_CHAINED = ("During handling of the above", "was the direct cause of")
_DETAILS = ("Value error, ", "Assertion failed, ")  # pydantic's, a line below its error
_DEATHS = ("Killed", "Segmentation fault", "Fatal Python error", "died unexpectedly", "Received sigquit")
_DEATH = re.compile(rf"\b(?:{'|'.join(_DEATHS)})\b")
_ERROR_ENDINGS = ("Error", "Exception", "KeyboardInterrupt", "OutOfResources", "Unsupported", "CompilerFailed")
_EXPERTS = "fused_moe"  # in the path of a frame
_BUILDING = "initialize_model"  # both engines check a model's shapes under this function
_PYTHON_M = "_run_module_as_main"
_QUOTE = re.compile("['\"]")
_FRAME = re.compile(r'File "(?P<path>[^"]*)", line \d+, in (?P<function>\S+)')
_ERROR = re.compile(
    r"(?:^|(?<!raise)(?<!except)\s)"
    rf"(?P<error>(?:\w{{1,40}}\.){{0,8}}(?:[A-Z]\w{{0,60}})?(?!(?<!\S)Error)(?:{'|'.join(_ERROR_ENDINGS)})(?:: .*|$))"
)
_PARSER_ERROR = re.compile(r"[\w.]+(?: serve)?: error: (?:unrecognized arg|argument |ambiguous |the following arg).*")
_PEER_IS_GONE = r"Connection (?:closed|reset) by peer|Broken pipe|remote process exited|Failed to recv"
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|out of memory|OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED")
_SIZE = rf"({NUMBER}) (bytes|[KMG]iB)"
_UNIT_BYTES = {"bytes": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}
_SHORT_OF = {Phase.WEIGHTS: Cause.WEIGHTS, Phase.KV_CACHE: Cause.KV_CACHE, Phase.UNKNOWN: Cause.OTHER}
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
        r"trust_remote_code=True|--trust-remote-code",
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
    KnownError(r"failed to be inspected", Cause.OTHER, "it could not import the model's code"),
    KnownError(r"^KeyboardInterrupt", Cause.OTHER, "it was stopped from outside, as by a probe that would not wait"),
)


def failure_keywords(engine: Engine) -> list[str]:
    log_format = engine.log
    functions = (_PYTHON_M, *log_format.fatal_frames, *log_format.frames)
    errors = (*_ERROR_ENDINGS, ": error: ", *_DETAILS, *_DEATHS)
    frames = (_EXPERTS + "/", _BUILDING, f"/bin/{engine.name}", *(FRAME_KEYWORD + name for name in functions))
    return [_TRACEBACK, *_CHAINED, *errors, *log_format.fatal_words, *frames]


@dataclass(eq=False)
class _Chain:
    """A traceback, with those that were raised while it was handled."""

    phase: Phase  # of the start, when it came
    is_after_cache: bool = False
    is_fatal: bool = False
    is_warning: bool = False
    is_open: bool = False  # whether an error is still to come
    is_in_experts: bool = False
    announcement: str = ""  # the line that said that its process was ending
    functions: set[str] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)

    @property
    def memory_error(self) -> str | None:
        return next(filter(_OUT_OF_MEMORY.search, self.errors), None)


class Failures:
    """Takes a log's messages in order. The processes' lines may be interleaved."""

    def __init__(self, engine: Engine, facts: Facts, secrets: Collection[str], *, is_cut: bool) -> None:
        self._engine, self._facts, self._secrets, self._is_cut = engine, facts, secrets, is_cut
        self._chains: list[_Chain] = []
        self._latest: dict[str, _Chain] = {}
        self._announced: set[str] = set()  # the processes that have said that they are failing

    def forget(self, *, keeps_fatal: bool) -> None:
        """The start went on, so these did not end it. One rank may go on for a while after another has failed."""
        self._chains = [chain for chain in self._chains if keeps_fatal and (chain.is_fatal or chain.is_open)]

    def take(self, message: Message, process: str, phase: Phase) -> None:
        text, chain = message.text, self._latest.get(process)
        own = _QUOTE.split(text, 1)[0]  # the rest may be a logged prompt
        if any(words in own for words in self._engine.log.fatal_words):
            self._announced.add(process)
            self._begin(message, process, phase).announcement = text.removesuffix(_TRACEBACK + ":")
        elif chain and any(words in own for words in _CHAINED):
            chain.is_open = True
        elif _TRACEBACK in own:
            if not (chain and chain.is_open and (chain.errors or chain.announcement)):
                self._begin(message, process, phase)
        elif frame := _FRAME.search(text):
            chain = chain if chain and chain.is_open else self._begin(message, process, phase)
            self._add_frame(chain, frame["path"], frame["function"])
        elif chain and chain.errors and text.lstrip().startswith(_DETAILS):
            chain.errors[-1] = f"ValueError: {text.partition(', ')[2]}"
        elif (parser_error := _PARSER_ERROR.search(text)) and parser_error.start() < len(own):
            self._chains.append(_Chain(Phase.SETTINGS, is_fatal=True, errors=[parser_error[0]]))
        elif (error := _ERROR.search(text)) and error.start() < len(own):
            chain = chain if chain and chain.is_open else self._begin(message, process, phase)
            chain.errors.append(error["error"])
            chain.is_open = False
        elif _DEATH.search(own) and message.level != "INFO" and "resource_tracker" not in text:
            self._chains.append(_Chain(phase, is_fatal=True, announcement=text))

    def first(self) -> Failure | None:
        """The first that is no echo of another. In a log that was cut, an error may lack its traceback."""
        chains = [chain for chain in self._chains if chain.errors and not chain.is_warning]
        echoes = [chain for chain in chains if self._is_echo(chain)]
        causes = [chain for chain in chains if chain.is_fatal and chain not in echoes]
        causes = causes or [chain for chain in chains if self._known(chain) or chain.memory_error]
        if causes:
            return self._explained(causes[0])
        signs = [chain for chain in self._chains if chain.announcement] + echoes
        if not signs:
            return None
        line = signs[0].errors[-1] if signs[0].errors else signs[0].announcement
        what = "one of its processes ended, and this log does not show why"
        if re.search(r"Killed|-9\b|died unexpectedly", quotable(line, self._secrets)):
            what += "; often the host has run out of memory"
        return self._failure(signs[0], Cause.OTHER, what, line)

    def _begin(self, message: Message, process: str, phase: Phase) -> _Chain:
        chain = _Chain(
            phase,
            is_after_cache=bool(self._facts.first("has_cache")),
            # Where the lines that would have announced it are cut, an error's level must do.
            is_fatal=process in self._announced or (self._is_cut and message.level == "ERROR"),
            is_warning=message.level in ("DEBUG", "INFO", "WARNING"),
            is_open=True,
        )
        self._chains.append(chain)
        self._latest[process] = chain
        return chain

    def _add_frame(self, chain: _Chain, path: str, function: str) -> None:
        chain.functions.add(function)
        chain.is_in_experts |= _EXPERTS in path
        is_outermost = path.endswith(f"/bin/{self._engine.name}") or function == _PYTHON_M
        chain.is_fatal |= is_outermost or function in self._engine.log.fatal_frames

    def _is_echo(self, chain: _Chain) -> bool:
        if chain.memory_error or self._known(chain):
            return False
        return bool(re.search(f"{self._engine.log.echoes}|{_PEER_IS_GONE}", chain.errors[-1]))

    def _known(self, chain: _Chain) -> tuple[KnownError, re.Match[str]] | None:
        foreign = _FOREIGN if chain.is_fatal else ()
        for known in (*self._engine.log.errors, *foreign):
            for error in chain.errors:
                if match := re.search(known.pattern, error):
                    return known, match
        return None

    def _phase(self, chain: _Chain) -> Phase:
        frames = self._engine.log.frames
        return next((phase for name, phase in frames.items() if name in chain.functions), chain.phase)

    def _explained(self, chain: _Chain) -> Failure:
        if error := chain.memory_error:
            return self._out_of_memory(chain, error)
        if found := self._known(chain):
            known, match = found
            groups = match.groupdict()
            self._facts.add(groups)
            chain.phase = Phase.KV_CACHE if known.cause is Cause.KV_CACHE else known.phase or chain.phase
            failure = self._failure(chain, known.cause, known.what.format(**groups), match.string)
            short_bytes = round((float(groups.get("needed", 0)) - float(groups.get("left", 0))) * GIB)
            return replace(failure, limit=known.limit(groups), change=known.change, short_bytes=short_bytes)
        error = chain.errors[-1]
        is_checking = self._phase(chain) is Phase.SETTINGS or any(_BUILDING in name for name in chain.functions)
        if _REFUSING.search(error) or (is_checking and _CHECK.match(error)):
            return self._failure(chain, Cause.REFUSED, "it refuses these settings for this model and GPU", error)
        return self._failure(chain, Cause.OTHER, "it met an error that we cannot explain", error)

    def _out_of_memory(self, chain: _Chain, error: str) -> Failure:
        phase = self._phase(chain)
        if phase in (Phase.SETTINGS, Phase.DEVICES) and chain.functions:
            what = "a GPU was full before the model, so another process holds it"
            return self._failure(chain, Cause.OTHER, what, error)
        asked_bytes, free_bytes = _size(f"Tried to allocate {_SIZE}", error), _size(f"of which {_SIZE} is free", error)
        if total_bytes := _size(f"total capacity of {_SIZE}", error):
            self._facts.add({"gpu_gib": str(total_bytes / GIB)})
        what = "a GPU ran out of memory" + (" in the MoE layer" if chain.is_in_experts else "")
        if asked_bytes and " is free" in error:
            what += f", with {format_bytes(free_bytes)} free when {format_bytes(asked_bytes)} was asked for"
        failure = self._failure(chain, _SHORT_OF.get(phase, Cause.WORKSPACE), what, error)
        return replace(failure, asked_bytes=asked_bytes, short_bytes=max(asked_bytes - free_bytes, 0))

    def _failure(self, chain: _Chain, cause: Cause, what: str, line: str) -> Failure:
        phase = self._phase(chain)
        return Failure(
            cause=cause,
            phase=phase,
            explanation=f"{self._engine.title} stopped {phase.words}: {what}.",
            line=quotable(line, self._secrets),
            is_after_cache=chain.is_after_cache,
            is_in_experts=chain.is_in_experts,
        )


def _size(pattern: str, error: str) -> int:
    found = re.search(pattern, error)
    return round(float(found[1]) * _UNIT_BYTES[found[2]]) if found else 0
