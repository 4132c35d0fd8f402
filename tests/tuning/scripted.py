"""A meter that follows a script, in this process, so that the tuner's decisions can be tested exactly."""

import contextlib
import functools
import math
import random
from collections import Counter
from dataclasses import dataclass, field

import torch

from moe_autotune.backends import make_runner, make_space
from moe_autotune.core.environment import Environment
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import GIB
from moe_autotune.core.versions import installed_versions
from moe_autotune.measure.roofline import Roofline
from moe_autotune.measure.trial import WorkerError
from moe_autotune.planning.fit.buckets import plan_buckets
from moe_autotune.tuning.progress import Progress
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tasks import Task
from moe_autotune.tuning.tuner import Tuner
from moe_autotune.workers.cluster import Cluster, Slot
from tests.support import CPU

PROBLEM = Problem(num_experts=8, top_k=2, hidden_size=64, intermediate_size=32)
SPEEDS_US = {"loop": 100.0, "native": 50.0, "grouped_mm": 70.0, "upcast": 200.0}


@functools.lru_cache(maxsize=64)  # each sample of a trial asks again
def made_up_latency_us(tactic, tokens, seed=0):
    """Each value of each parameter has a seeded effect, which drifts with the size. It only steers a search."""
    log_latency = 0.0
    for name, value in tactic.params.items():
        effect, drift = _effects(f"{seed} {name} {value}")
        log_latency += effect + drift * math.log2(tokens) / 6
    return 100 * math.exp(log_latency + random.Random(f"{seed} {tactic}").gauss(0, 0.02))


@functools.cache
def _effects(seed):
    draw = random.Random(seed)
    return draw.gauss(0, 0.08), draw.gauss(0, 0.04)


@dataclass
class Script:
    """`fault(step, tactic, tokens)` gives a failure or None; the step "start" has the arena's size for its tokens."""

    latency_us: object = lambda tactic, tokens: SPEEDS_US[tactic.params["gemm"]]
    fault: object = lambda step, tactic, tokens: None
    varies: object = lambda tactic, tokens: False  # whether its output differs from run to run
    by_routing: object = lambda tactic, turn: 1.0  # a factor on the latency
    compiled: object = None  # what a build's key compiles to
    make_compiler: object = None  # or else a real compile worker, from the function that makes its runner
    compile_workers: int = 2
    noise: float = 0.0
    broken_slots: dict = field(default_factory=dict)  # and how each fails
    calls: list = field(default_factory=list)  # of (slot, step, tactic, tokens)
    builds: list = field(default_factory=list)  # of (tactic, tokens, index)
    limits_s: set = field(default_factory=set)
    notes: list = field(default_factory=list)

    def count(self, step):
        return Counter((tactic, tokens) for _, done, tactic, tokens in self.calls if done == step)

    def launched(self):
        """Each tactic that ran, with each size that it ran at."""
        verified = [(tactic, tokens) for tactic, sizes in self.count("verify") for tokens in sizes]
        return [*self.count("screen"), *verified]

    def build_what_ran(self, space):
        """A real meter compiles for itself whatever the pool has not."""
        worker = self.make_compiler(functools.partial(make_runner, space, torch.device("meta")))
        with contextlib.closing(worker):
            for tactic, tokens in self.launched():
                for index in range(len(space.builds(tactic, tokens))):
                    worker.call("build", tactic, tokens, index)

    def tune(self, folder, cap=8, slots=1, spaces=None, fresh=False, device=CPU, **settings):
        def slot(index):
            def make_worker(build, unset=()):
                return (
                    self.make_compiler(build) if unset and self.make_compiler else _Worker(self, index, build.args[0])
                )

            return Slot("cpu", make_worker, self.compile_workers if self.compiled or self.make_compiler else 0)

        cluster = Cluster(environment=Environment(device, installed_versions()), slots=tuple(map(slot, range(slots))))
        self.progress = Progress()
        self.progress.note = self.notes.append
        spaces = spaces or [make_space("cpu", PROBLEM, CPU)]
        tasks = [Task(space, plan_buckets(space, cap, 2**20, 64 * GIB)) for space in spaces]
        self.outcome = Tuner(cluster, folder, self.progress, fresh=fresh).run(tasks, Settings(**settings))
        return next(iter(self.outcome.caches.values()), None)


class _Worker:
    def __init__(self, script, slot, workload):
        self.script, self.slot, self.workload, self.alive = script, slot, workload, False
        self.random = random.Random(0)

    def start(self):
        if not self.alive:
            self._step("start", self.workload.space.name, self.workload.max_tokens)
            self.alive = True

    def close(self):
        self.alive = False

    def call(self, method, *args, limit_s=None):
        self.script.limits_s.add(limit_s)
        if method in ("notes", "roofline"):
            return [] if method == "notes" else Roofline(1e12, 1e14)
        if method == "candidates":
            return self.workload.space.candidates(*args)
        tactic, tokens = args[:2]
        self._step(method, tactic, tokens)
        if method == "build":
            self.script.builds.append(args)  # a compile worker is made from the space itself
            return self.script.compiled(self.workload.builds(tactic, tokens)[args[2]])
        if method == "repeats":
            return not self.script.varies(tactic, tokens)
        if method == "verify":
            return 1000
        if method == "screen":
            return tuple(self._sample_us(tactic, tokens, turn) for turn in range(4))
        return self._sample_us(*args)

    def _sample_us(self, tactic, tokens, turn):
        noise = self.random.lognormvariate(0, self.script.noise)
        return self.script.latency_us(tactic, tokens) * self.script.by_routing(tactic, turn) * noise

    def _step(self, step, tactic, tokens):
        self.script.calls.append((self.slot, step, tactic, tokens))
        if failure := self.script.broken_slots.get(self.slot) or self.script.fault(step, tactic, tokens):
            self.alive = False
            raise WorkerError(failure, f"scripted in {step}")
