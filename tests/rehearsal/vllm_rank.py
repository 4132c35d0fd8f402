"""`vllm_rank.py RECORD MODEL FLAGS...` runs vLLM's engine in this process, as rank 0. `one_rank.py` starts it.

The record is JSON. It has whatever sizes vLLM had reached, and the error that stopped it.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import torch.distributed as dist
import vllm
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request
from vllm.v1.worker.gpu import dp_utils

from tests.rehearsal import allocations

_IS_TRACED = os.environ.get("REHEARSE_TRACE") == "1"
_PROMPT_TOKENS, _NEW_TOKENS, _MOST_STEPS = 16, 3, 20


class _Executor(UniProcExecutor):
    """Keeps the worker within reach when the engine fails to start."""

    latest = None

    def _init_executor(self):
        _Executor.latest = self
        if _IS_TRACED:
            allocations.start_tracing()
        super()._init_executor()

    def shutdown(self):
        pass


def do_without_other_ranks():
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * dist.get_world_size(group)
    MessageQueue.create_from_process_group = lambda *_, **__: None
    dp_utils.should_skip_dp_coordination = lambda: True
    registry._run_in_subprocess = lambda inspect: inspect()  # only to save time


def engine_config(words):
    """Through the parser of `vllm serve`, so that it has that command's flags and defaults."""
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    arguments = parser.parse_args(["serve", *words])
    arguments.model = arguments.model_tag or arguments.model
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def answer_a_request(core):
    sampling = vllm.SamplingParams(max_tokens=_NEW_TOKENS, ignore_eos=True, detokenize=False)
    core.add_request(Request("0", [5] * _PROMPT_TOKENS, sampling, None, block_hasher=core.request_block_hasher))
    tokens = []
    for _ in range(_MOST_STEPS):
        outputs, has_run = core.step_fn()
        core.post_step(has_run)
        tokens += [token for each in (outputs or {}).values() for out in each.outputs for token in out.new_token_ids]
    if len(tokens) != _NEW_TOKENS:
        raise RuntimeError(f"The engine answered with {len(tokens)} tokens, not {_NEW_TOKENS}.")


def figures(has_started):
    wrapper = _attribute(_Executor.latest, "driver_worker")
    worker = vars(wrapper).get("worker") if wrapper else None  # until it has one, its `getattr` never ends
    # Where the cache grows after warm-up, the profile's figure is only a first guess.
    cache = _attribute(worker, "model_runner.extensible_kv_cache")
    grown_bytes = _attribute(cache, "physical_bytes") if has_started else None
    return {
        "kernels": _kernels(_attribute(worker, "model_runner.model")),
        "weights_bytes": _attribute(worker, "model_runner.model_memory_usage"),
        "peak_bytes": _attribute(worker, "peak_activation_memory"),
        "warm_peak_bytes": _attribute(cache, "reserved_headroom_bytes"),  # with real steps, after the profile run
        "growth_bytes": _attribute(cache, "torch_reserve_growth_bytes"),
        "request_bytes": _request_bytes(worker),
        "kv_cache_bytes": grown_bytes
        or (_attribute(worker, "available_kv_cache_memory_bytes") if has_started else None),
    }


def _request_bytes(worker):
    """What vLLM's own cache planner holds against the cache, for one request of the full length."""
    config = _attribute(worker, "model_runner.kv_cache_config")
    if not hasattr(config, "pipeline_stages"):  # an older release
        return None
    blocks = sum(group.max_allocated_blocks_per_request(worker.vllm_config) for group in config.kv_cache_groups)
    return blocks * config.pipeline_stages[0].bytes_per_block


def _kernels(model):
    modules = model.modules() if model is not None else ()
    experts = [_attribute(module, "quant_method.moe_kernel.fused_experts") for module in modules]
    return sorted({type(each).__name__ for each in experts if each is not None})


def _attribute(value, path):
    for name in path.split("."):
        value = getattr(value, name, None)
    return value


def main(record, words):
    load_general_plugins()
    do_without_other_ranks()
    core = error = None
    try:
        core = EngineCore(engine_config(words), _Executor, False)
        answer_a_request(core)
    except Exception as raised:
        traceback.print_exc()
        error = f"{type(raised).__name__}: {raised}"
    record.write_text(json.dumps({"release": vllm.__version__, **figures(core is not None), "error": error}))
    if _IS_TRACED:
        print(allocations.describe_allocations(), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
