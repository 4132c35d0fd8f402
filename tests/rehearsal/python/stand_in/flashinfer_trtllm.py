"""FlashInfer's TRT-LLM wrapper for bf16 and its tuner run as they are, over a module whose kernels only take time."""

from types import SimpleNamespace

import torch

from stand_in.work import enqueue, launch, luck

TACTICS = [[tile, config] for tile in (8, 16) for config in range(3)]
_LEAST_US = 2
_ROUTING_LOGITS, _HIDDEN, _OUTPUT, _TACTIC = 1, 5, 12, 26  # among the arguments of `trtllm_bf16_moe`


def describe_build(**_):
    return SimpleNamespace(build_and_load=Module, get_library_paths=list)


def attach(tllm_utils):
    """The tuner's kernel for delaying a stream is built with nvcc too."""
    utilities = SimpleNamespace(delay_kernel=lambda delay_us: torch.cuda._sleep(delay_us))
    tllm_utils.get_trtllm_utils_module = lambda: utilities


class Module:
    """Its name is in the tuner's keys, so `tune` and a server must both get this class."""

    def __init__(self, others=None):
        self._others = others

    def trtllm_get_valid_moe_configs(self, *_):
        return TACTICS

    def trtllm_bf16_moe(self, *arguments):
        from flashinfer.autotuner.autotuner import is_in_profile_measurement

        tactic = list(arguments[_TACTIC])
        if tactic not in (*TACTICS, [-1, -1]):
            raise RuntimeError(f"Invalid tactic {tactic}")
        # The tuner routes in its own way, under which another tactic is the fastest.
        duration_us = _LEAST_US * (1 + luck(tactic, is_in_profile_measurement()))
        tensors = [arguments[index] for index in (_HIDDEN, _ROUTING_LOGITS, _OUTPUT) if arguments[index] is not None]
        launch("trtllm_bf16_moe", duration_us, tokens=len(arguments[_HIDDEN]), tactic=tactic)
        enqueue(None, tensors, duration_us=0)
        return [arguments[_OUTPUT]]

    def __getattr__(self, name):
        """FlashInfer looks its other operators up as it loads the module."""
        if self._others is not None:
            return getattr(self._others, name)

        def refuse(*_):
            raise NotImplementedError(f"the stand-in has no {name}")

        return refuse
