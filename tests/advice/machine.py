"""A machine whose workers answer from a script, so that a whole comparison runs in a moment."""

import contextlib
import functools
import itertools
import json
from dataclasses import dataclass, field
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

from moe_autotune import api
from moe_autotune.backends.space import Candidates
from moe_autotune.core.environment import Environment
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.versions import installed_versions
from moe_autotune.engines.layer.questions import Answer
from moe_autotune.engines.layer.space import CLASS, LayerSpace, write_choice
from moe_autotune.measure.roofline import Roofline, Work
from moe_autotune.measure.trial import Failure, WorkerError
from moe_autotune.readers.job import read_job
from moe_autotune.tuning.asking import Asker
from moe_autotune.tuning.progress import Progress
from moe_autotune.workers.cluster import Cluster, Slot
from tests.support import H100

SERVERS_TACTIC, OTHER_TACTIC = write_choice(0, [8, 0]), write_choice(0, [16, 1])


def _unlocked(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return contextlib.nullcontext()


@functools.cache
def _distributions(name):
    return [SimpleNamespace(version=each.version) for each in metadata.distributions(name=name)]


_INSTALLED = SimpleNamespace(distributions=_distributions, entry_points=metadata.entry_points)


@functools.cache
def _our_candidates(space, tokens):
    """The default, and one other tactic that is a little faster."""
    default, *others = itertools.islice(space.listing(tokens), 2)
    return Candidates(default, tuple((other.params,) for other in others))


@functools.cache
def _default(space, tokens):
    return space.default(tokens)


@contextlib.contextmanager
def without_slow_parts():
    """What no scripted run looks at, and other tests do.

    That is routing real sizes for the roofline, importing FlashInfer for its store, locking the journal for each line,
    waiting for the disk, and reading the installed packages' versions anew.
    """
    with (
        mock.patch("moe_autotune.tuning.device_tuner.layer_work", lambda *_: Work(1, 1)),
        mock.patch("moe_autotune.export.flashinfer_export._own_store", lambda *_: None),
        mock.patch("moe_autotune.tuning.journal.locked", _unlocked),
        mock.patch("os.fsync", lambda _: None),
        mock.patch("moe_autotune.core.versions.metadata", _INSTALLED),
    ):
        yield


@dataclass
class Machine:
    """`speeds` gives a kernel's time as a multiple of the usual, or a function of the tokens that does.

    A kernel's name stands for it as shipped, with a `+` for each variable of an export that is set.
    """

    speeds: dict = field(default_factory=dict)
    device: object = H100
    broken: dict = field(default_factory=dict)  # by kernel, why it cannot be built
    answers: dict = field(default_factory=dict)  # the engine's, by the value of its flag; else our rules stand
    versions: dict = field(default_factory=dict)  # of the libraries, where they are not this machine's
    wrong: tuple = ()  # the kernels whose results are
    doubted: tuple = ()  # the sizes at which FlashInfer's tuner runs out of memory
    drift: object = None  # from the number of samples taken so far, to a factor
    hosts: dict = field(default_factory=dict)  # by kernel, the microseconds that a call costs the host
    varying: tuple = ()  # the kernels whose output differs from run to run
    by_routing: object = None  # from a kernel's name and a turn, to a factor
    finds_nothing: bool = False  # whether our searches find no tactic that beats the engine's own
    most_workers: int = 8
    samples: int = 0
    started: list = field(default_factory=list)
    alive: set = field(default_factory=set)
    notes: list = field(default_factory=list)

    @property
    def cluster(self):
        def make_worker(build, **_):
            return _Engine(self) if build.func is Asker else _Worker(self, build.args[0].space)

        slot = Slot("cuda:0", make_worker)
        environment = Environment(self.device, installed_versions() | self.versions)
        return Cluster(environment=environment, slots=(slot,), free_bytes=self.device.memory_bytes)

    def tune(self, folder, line, sizes=None, options=None, **settings):
        """The result of `tune` for a serve command."""
        job = read_job({"server_args": line, **settings}, folder)
        progress = Progress()
        progress.note = self.notes.append
        options = {"effort": "quick", "time_budget": None, "sizes": sizes, **(options or {})}
        return api.tune_job(job, options, self.cluster, folder, progress, fresh=False)[1]


class _Engine:
    def __init__(self, machine):
        self._answers = machine.answers

    def call(self, _, question, limit_s):
        space = question.space
        return self._answers.get("auto" if space.setup.engine_picks else space.kernel, Answer())

    def close(self):
        pass


class _Worker:
    def __init__(self, machine, space):
        self._machine, self._space = machine, space
        self._is_layer = isinstance(space, LayerSpace)
        self._name = "ours" if space.name == "triton" else space.name
        if self._is_layer:
            ours = [name for name, _ in space.setup.variables if "MOE_AUTOTUNE" in name or "CONFIG" in name]
            self._name = space.kernel + "+" * len(ours)

    def start(self):
        machine = self._machine
        if self in machine.alive:
            return
        if reason := machine.broken.get(self._name):
            raise WorkerError(Failure.UNAVAILABLE, reason)
        if len(machine.alive) >= machine.most_workers:
            raise WorkerError(Failure.ERROR, "CUDA-capable device(s) is/are busy or unavailable")
        machine.alive.add(self)
        machine.started.append(self._name)

    def close(self):
        self._machine.alive.discard(self)

    def call(self, method, *args, limit_s=None):
        return getattr(self, method)(*args)

    def notes(self):
        return []

    def roofline(self):
        return Roofline(bytes_per_s=1e12, flops_per_s=1e15)

    def candidates(self, tokens):
        if not self._is_layer:
            return _our_candidates(self._space, tokens)
        params = {CLASS: f"{self._space.kernel} class"}
        if not self._space.searches:
            return Candidates(Tactic(self._space.name, params))
        default = Tactic(self._space.name, {**params, "moe": SERVERS_TACTIC})
        if tokens in self._machine.doubted:
            return Candidates(default, doubt="its tuner gave up")
        entries = json.dumps({"moe": [f"('moe', {tokens})", ["Runner", [8, 0], ["policy"]]]})
        return Candidates(default, (({"moe": OTHER_TACTIC},),), opaque=True, tuner_entries=entries)

    def repeats(self, tactic, tokens):
        return self._name.rstrip("+") not in self._machine.varying

    def host_times(self, tactic, tokens, count):
        return (self._machine.hosts.get(self._name.rstrip("+"), 1.0),) * count

    def verify(self, tactic, sizes):
        if self._name in self._machine.wrong:
            raise WorkerError(Failure.WRONG_RESULT, "relative error 1")
        return 1

    def screen(self, tactic, tokens, best_us):
        return tuple(self.sample(tactic, tokens, turn) for turn in range(4))

    def sample(self, tactic, tokens, turn):
        machine = self._machine
        machine.samples += 1
        name = self._name.rstrip("+") + "+" if tactic.params.get("moe") == OTHER_TACTIC else self._name
        speed = machine.speeds.get(name, machine.speeds.get(name.rstrip("+"), 1.0))
        factor = speed(tokens) if callable(speed) else speed
        if not (self._is_layer or machine.finds_nothing or tactic == _default(self._space, tokens)):
            factor *= 0.9
        if machine.by_routing:
            factor *= machine.by_routing(self._name, turn)
        return (100 + tokens) * factor * (machine.drift(machine.samples) if machine.drift else 1)
