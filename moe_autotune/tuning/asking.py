"""Asks the installed engine for its choice of kernel, which also follows libraries and releases that we do not know."""

import contextlib
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from moe_autotune.core.device import Device
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.layer.questions import Answer, Question
from moe_autotune.engines.layer.runner import import_layer
from moe_autotune.engines.layer.space import LayerSpace
from moe_autotune.engines.plugin.seams import why_unusable
from moe_autotune.measure.trial import WorkerError
from moe_autotune.planning.choice.built import BuiltJob
from moe_autotune.planning.job import Job
from moe_autotune.server.kernel import AUTO, Kernel
from moe_autotune.tuning.layer_setup import server_setup
from moe_autotune.workers.cluster import Cluster
from moe_autotune.workers.worker_main import classify

_LIMIT_S = 600.0  # for one layer's build, which compiles nothing, but may be the first to import a library
_REMOTE_CODE = ("--trust-remote-code",)  # without which an engine cannot read some configs


@dataclass(frozen=True)
class Asked:
    """What the engine makes of a job. Each mapping is by the value of its kernel flag."""

    job: Job  # a `BuiltJob`, where the engine and our rules differ
    built: Mapping[str, str] = field(default_factory=dict)  # the kernel, only where they differ
    refusals: Mapping[str, str] = field(default_factory=dict)
    doubt: str = ""  # why the job's own kernel is known only by our rules


class Asker:
    """Lives in a worker. Building a layer takes a moment, so one process answers for every kernel."""

    def __init__(self, first: Question, device: str) -> None:
        self._device = torch.device(device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        os.environ["HF_HUB_OFFLINE"] = "1"  # an engine may read the model's config, but must download nothing
        self._layer_class = import_layer(first.space)

    def ask(self, question: Question) -> Answer:
        try:
            return self._layer_class.answer(question, self._device)
        except (ImportError, AttributeError, TypeError) as error:
            return Answer(refusal=why_unusable(ENGINES[question.space.engine], error))
        except Exception as error:  # the server would stop on it too, and the worker has more to answer
            return Answer(refusal=classify(error)[1])


def ask_engine(job: Job, cluster: Cluster) -> Asked:
    device, own = cluster.environment.device, job.deployment.moe_backend
    # Where the layer cannot be built as the server has it, its kernel would not be the server's either.
    if own not in (AUTO, *job.engine.layer.kernels) or job.deployment.obstacle_to_timing:
        return Asked(job)
    questions = {value: _question(job, value, device) for value in (own, *job.engine.kernel_names)}
    questions[own] = replace(questions[own], arguments=_arguments(job))
    if questions[own].space.unsupported():
        return Asked(job)
    answers = _with_names(_answers(questions, cluster))
    built = {value: each.kernel for value, each in answers.items() if _overrules(job, value, each.kernel, device)}
    refusals = {value: each.refusal for value, each in answers.items() if each.refusal}
    return Asked(BuiltJob.of(job, built) if built else job, built, refusals, answers[own].doubt)


def _question(job: Job, value: str, device: Device) -> Question:
    job, timed = job.deployed(moe_backend=value), job.engine.layer.kernels
    expected = job.kernel(device)
    name = expected.name if isinstance(expected, Kernel) else ""
    kernel = next(each for each in (value, name, *timed) if each in timed)
    space = LayerSpace(job.problems(device)[0], device, job.engine.name, kernel, server_setup(job, device))
    return Question(space=space, is_expected=isinstance(expected, Kernel) and expected.checked and name == kernel)


def _arguments(job: Job) -> tuple[str, ...]:
    """Only those that we read, so that no secret can come back in an error. None if we were told of another model."""
    if job.launch is None or job.launch.own_flags:
        return ()
    read = [each for each in job.launch.arguments if each.key or each.words == _REMOTE_CODE]
    return tuple(str(word) for each in read for word in each.words)


def _answers(questions: Mapping[str, Question], cluster: Cluster) -> dict[str, Answer]:
    slot, first = cluster.slots[0], next(iter(questions.values()))
    answers = {}
    with contextlib.closing(slot.make_worker(functools.partial(Asker, first, slot.device))) as worker:
        for value, question in questions.items():
            try:
                answers[value] = worker.call("ask", question, limit_s=_LIMIT_S)
            except WorkerError as error:  # timing each kernel will show what is wrong
                return dict.fromkeys(questions, Answer(doubt=str(error))) | answers
    return answers


def _with_names(answers: Mapping[str, Answer]) -> dict[str, Answer]:
    """A class that we do not know goes by the first value of the flag that gives it, or else by its own name."""
    names: dict[str, str] = {}
    for value, answer in answers.items():
        if value != AUTO and answer.kernel_class:
            names.setdefault(answer.kernel_class, value)
    return {
        value: replace(answer, kernel=answer.kernel or names.get(answer.kernel_class, answer.kernel_class))
        for value, answer in answers.items()
    }


def _overrules(job: Job, value: str, built: str, device: Device) -> bool:
    """Building a layer shows the choice of kernel. It does not show what stops a known release at a later step."""
    if not built:
        return False
    expected = job.deployed(moe_backend=value).kernel(device)
    if isinstance(expected, Kernel):
        return expected.name != built
    return expected.blames_kernel_flag or not job.deployment.release.is_known
