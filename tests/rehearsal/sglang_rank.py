"""`sglang_rank.py RECORD FLAGS...` runs SGLang's scheduler in this process, as rank 0. `one_rank.py` starts it.

The record is JSON. It has whatever sizes SGLang had reached, and the error that stopped it. The peak is the most that
torch held beyond the weights and the KV cache, in the captures of graphs and in one full batch of prompts.
With REHEARSE_POOLS_ONLY=1 it stops once the cache is allocated.
"""

import itertools
import json
import os
import sys
import traceback
import uuid
from array import array
from pathlib import Path

import sglang
import torch
import torch.distributed as dist
from sglang.cli.serve import _normalize_positional_model_path
from sglang.srt import runtime_context
from sglang.srt.distributed import parallel_state
from sglang.srt.entrypoints.engine import _set_envs_and_config
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, prepare_server_args

_NEW_TOKENS, _MOST_STEPS = 3, 50
_MOST_PROMPT_TOKENS = 2048
_GIB = 2**30


class _PoolsAllocated(BaseException):
    """Ends a start early, past SGLang's own handlers."""


class Figures:
    """Notes each size as SGLang reaches it, so that a start that fails still gives the earlier ones."""

    def __init__(self):
        self._kernels, self._pools = [], {}
        self._weights_bytes = self._kv_cache_bytes = self._static_bytes = None
        _call_after(ModelRunner, "load_model", self._note_weights)
        _call_after(ModelRunner, "alloc_memory_pool", self._note_kv_cache)

    def _note_weights(self, runner):
        layers = [module for module in runner.model.modules() if isinstance(module, FusedMoE)]
        self._kernels = sorted(set(map(_kernel, layers)))
        self._weights_bytes = (self._weights_bytes or 0) + round(runner.weight_load_mem_usage * _GIB)  # and a draft's

    def _note_kv_cache(self, runner):
        self._kv_cache_bytes = round(runner.token_to_kv_pool.mem_usage * _GIB)
        self._static_bytes = torch.cuda.memory_allocated()
        states = getattr(runner.req_to_token_pool, "mamba_pool", None)
        self._pools = {
            "kv_cache_tokens": runner.max_total_num_tokens,
            "state_slots": states.size if states else 0,
            "states_bytes": round(states.mem_usage * _GIB) if states else 0,
            "free_bytes": round(runner.pre_model_load_memory * _GIB),  # before the weights
        }
        torch.cuda.reset_peak_memory_stats()
        if os.environ.get("REHEARSE_POOLS_ONLY") == "1":
            raise _PoolsAllocated

    def record(self):
        return {
            "kernels": self._kernels,
            "weights_bytes": self._weights_bytes,
            "peak_bytes": self._static_bytes and torch.cuda.max_memory_allocated() - self._static_bytes,
            "kv_cache_bytes": self._kv_cache_bytes,
            **self._pools,
        }


def _call_after(owner, name, note):
    method = getattr(owner, name)

    def call_and_note(instance, *args, **options):
        result = method(instance, *args, **options)
        note(instance)
        return result

    setattr(owner, name, call_and_note)


def _kernel(layer):
    """Some quantization methods call their kernel themselves, with no runner."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    runner = getattr(method, "runner", None)
    return runner.runner_backend.value if runner else type(method).__name__


def start_scheduler(words):
    """The steps of `sglang serve` and then of its first scheduler's process."""
    arguments = prepare_server_args(_normalize_positional_model_path(words)[0])
    arguments.resolve_once()
    _set_envs_and_config(arguments)
    arguments.check_server_args()
    ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    return Scheduler(arguments, _idle_channels())


def _idle_channels():
    """With DP attention, SGLang's own would call fixed ports, where another server may be listening."""
    names = "tokenizer_ipc_name", "scheduler_input_ipc_name", "detokenizer_ipc_name", "metrics_ipc_name"
    channels = dict.fromkeys(names, f"ipc://@{uuid.uuid4().hex}")
    return PortArgs(**channels, nccl_port=0, tokenizer_worker_ipc_name=None, decoupled_spec_ipc_config=None)


def answer_a_full_batch(scheduler):
    batch_tokens = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
    prompt_tokens = min(batch_tokens, _MOST_PROMPT_TOKENS, scheduler.max_req_input_len - _NEW_TOKENS)
    count = -(-batch_tokens // prompt_tokens)
    scheduler.process_input_requests([_request(number, prompt_tokens) for number in range(count)])
    requests = list(scheduler.waiting_queue)
    _run_for_a_while(scheduler)
    if (answers := [len(request.output_ids) for request in requests]) != [_NEW_TOKENS] * count:
        raise RuntimeError(f"The scheduler answered with {answers} tokens, not {_NEW_TOKENS} each.")


def _request(number, prompt_tokens):
    sampling = SamplingParams(max_new_tokens=_NEW_TOKENS, ignore_eos=True)
    sampling.normalize(tokenizer=None)
    unused = ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
    return TokenizedGenerateReqInput(
        rid=str(number),
        input_ids=array("q", [number] * prompt_tokens),  # unlike any other, or the prefix cache would skip its work
        sampling_params=sampling,
        return_logprob=False,
        logprob_start_len=-1,
        top_logprobs_num=0,
        stream=False,
        **dict.fromkeys(unused),
    )


def _run_for_a_while(scheduler):
    """Its own loop, which asks for requests at each turn and would never return."""
    turns = itertools.count()

    def count_turn(*_, **__):
        scheduler.gracefully_exit = next(turns) >= _MOST_STEPS
        return []

    scheduler.ingest_requests = count_turn
    scheduler.run_event_loop()


def do_without_other_ranks():
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * dist.get_world_size(group)
    parallel_state._use_message_queue_broadcaster = lambda: False
    dist.monitored_barrier = lambda *_, **__: None


def main(record, words):
    load_plugins()
    do_without_other_ranks()
    figures, error = Figures(), None
    try:
        answer_a_full_batch(start_scheduler(words))
    except _PoolsAllocated:
        pass
    except Exception as raised:
        traceback.print_exc()
        error = f"{type(raised).__name__}: {raised}"
    record.write_text(json.dumps({"release": sglang.__version__, **figures.record(), "error": error}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
