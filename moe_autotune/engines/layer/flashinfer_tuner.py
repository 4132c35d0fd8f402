"""FlashInfer's own tuner, driven through an engine's layer: what it picks at start-up, and what else it could."""

import contextlib
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flashinfer
import torch
from flashinfer.autotuner import AutoTuner

from moe_autotune.core.tactic import Params
from moe_autotune.engines.layer.space import read_choice, write_choice
from moe_autotune.engines.triton.runner import replaced


@dataclass
class Survey:
    """What the tuner did in one call of the layer. Each mapping is by operator."""

    choices: dict[str, str] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # under which its files hold each choice
    others: dict[str, list[str]] = field(default_factory=dict)  # the tactics that it timed, the fastest first
    entries: dict[str, list[Any]] = field(default_factory=dict)  # a key, and what its file holds there
    is_complete: bool = True  # false if it gave up, as it does when an allocation fails


class FlashInferTuner:
    def __init__(self) -> None:
        self._tuner = AutoTuner.get()
        self._choose_one = self._tuner.choose_one
        self._profile = self._tuner._profile_single_kernel

    @contextlib.contextmanager
    def forced(self, params: Params) -> Iterator[None]:
        """Within this, each operator that has a parameter runs that tactic."""

        def choose_one(custom_op: str, runners: Any, tuning_config: Any, inputs: Any, **options: Any) -> Any:
            choice = read_choice(params.get(_parameter(custom_op)))
            if choice is None:
                return self._choose_one(custom_op, runners, tuning_config, inputs, **options)
            runner_index, tactic = choice
            return runners[runner_index], tactic

        with replaced(self._tuner, choose_one=choose_one):
            yield

    def look_up(self, forward: Callable[[], object]) -> Survey:
        """The choices of a server that has not tuned this size."""
        survey = Survey()
        with self._watched(survey):
            forward()
        return survey

    def tune(self, forward: Callable[[], object], tokens: int) -> Survey:
        """As a server's start-up does, but for one bucket: after a failed allocation it tunes no further ones."""
        survey = Survey()
        try:
            with self._watched(survey), _tuning(tokens), _own_graph_pools():
                forward()
        except (torch.OutOfMemoryError, MemoryError):
            survey.is_complete = False
        saved = self._saved_entries()
        for name, key in survey.keys.items():
            if key in saved:
                survey.entries[name] = [key, saved[key]]
            else:
                survey.is_complete = False
        return survey

    @contextlib.contextmanager
    def _watched(self, survey: Survey) -> Iterator[None]:
        times: dict[int, list[tuple[float, Any]]] = defaultdict(list)  # by the id of the runner

        def profile(runner: Any, inputs: Any, tactic: Any, *args: Any, **options: Any) -> float:
            time = self._profile(runner, inputs, tactic, *args, **options)
            times[id(runner)].append((time, tactic))
            return time

        def choose_one(custom_op: str, runners: Any, tuning_config: Any, inputs: Any, **options: Any) -> Any:
            runner, tactic = self._choose_one(custom_op, runners, tuning_config, inputs, **options)
            name, index = _parameter(custom_op), runners.index(runner)
            ranked = sorted(times.pop(id(runner), []), key=lambda pair: pair[0])
            survey.choices[name] = write_choice(index, tactic)
            survey.others[name] = list(dict.fromkeys(write_choice(index, other) for _, other in ranked))
            survey.keys[name] = self._file_key(custom_op, runner, tuning_config, inputs)
            return runner, tactic

        with replaced(self._tuner, choose_one=choose_one, _profile_single_kernel=profile):
            yield

    def _file_key(self, custom_op: str, runner: Any, tuning_config: Any, inputs: Any) -> str:
        shapes = tuple(self._tuner._get_input_sizes(inputs))
        extras = runner.get_cache_key_extras(inputs)
        return AutoTuner._get_cache_key(custom_op, runner, shapes, tuning_config, extras).file_key

    def _saved_entries(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "entries.json")
            self._tuner.save_configs(str(path))
            return json.loads(path.read_text(encoding="utf-8"))


def _parameter(custom_op: str) -> str:
    return custom_op.rpartition("::")[2]


def _own_graph_pools() -> contextlib.AbstractContextManager[object]:
    """The tuner reuses one pool after its graphs are gone. With expandable segments, which our workers use, torch then
    refuses every capture once that pool has grown twice."""
    module = sys.modules[AutoTuner.__module__]
    if not hasattr(module, "profile_graph_pool"):
        return contextlib.nullcontext()
    return replaced(module, profile_graph_pool=torch.cuda.graph_pool_handle)


def _tuning(tokens: int) -> contextlib.AbstractContextManager[object]:
    """Neither form reads or writes the server's own files."""
    if hasattr(flashinfer, "autotune_v2"):
        return flashinfer.autotune_v2(mode="tune", persistent_cache=False, tuning_buckets=(tokens,), round_up=True)
    return flashinfer.autotune(True, tuning_buckets=(tokens,), round_up=True)
