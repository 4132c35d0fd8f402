"""Our rules beside SGLang's own answers, which `arguments.py` and `pools.py` recorded."""

import json
import shlex
from pathlib import Path

import pytest

from moe_autotune.engines.sglang import attention, graphs
from moe_autotune.planning.plan import make_plan
from moe_autotune.readers.job import read_job
from moe_autotune.server.kernel import AUTO, UNKNOWN
from tests.engines.sglang import arguments, pools

ANSWERS = json.loads(arguments.TABLE.read_text())
RANKS = pools.read_table()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


def job_of(command, version, folder):
    gpu, words = arguments.serve_words(command, folder)
    line = shlex.join(["sglang", "serve", *words])
    return read_job({"server_args": line, "gpu": gpu, "engine_version": version}, Path())


def test_the_tables_are_whole():
    assert list(ANSWERS) == arguments.COMMANDS
    assert list(RANKS) == pools.COMMANDS
    assert sum(len(answers["1.0.1"]) > 1 for answers in ANSWERS.values()) >= 70


@pytest.mark.parametrize(("command", "version"), [(each, version) for each in ANSWERS for version in ANSWERS[each]])
def test_we_settle_and_refuse_what_the_arguments_do(command, version, folder):
    answer, job = ANSWERS[command][version], job_of(command, version, folder)
    plan = make_plan(job, job.gpu)
    is_refused = len(answer) == 1
    assert bool(plan.refusals) == is_refused, (answer, plan.refusals)
    if is_refused:
        return

    share, chunk_tokens, page_tokens, runner, is_unfused, graph_seqs = answer
    deployment, model, gpu = job.deployment, job.model, job.gpu
    assert deployment.memory_share(model, gpu) == pytest.approx(share, abs=0.0015)
    assert deployment.chunk_tokens(gpu) // deployment.seqs_ranks == chunk_tokens
    assert attention.page_tokens(deployment, model, gpu) == page_tokens
    assert graphs.has_decode_graphs(deployment) * graphs.graph_seqs(deployment, gpu) == graph_seqs
    assert not (is_unfused and job.layout().fused_shared_experts)
    if plan.kernel and (deployment.rules.is_recent or plan.kernel.name != UNKNOWN):
        assert runner in (AUTO, plan.kernel.name)


@pytest.mark.parametrize("command", RANKS)
def test_a_rank_has_the_weights_and_pools_that_we_plan(command, folder):
    rank = RANKS[command]
    job = job_of(command, rank["release"], folder)
    plan = make_plan(job, job.gpu)
    assert bool(plan.refusals) == bool(rank["error"]), rank["error"]
    if rank["error"]:
        return
    assert [plan.kernel.name] == rank["kernels"]
    # Its figure has the allocator's slack in it.
    assert plan.memory.weights_bytes == pytest.approx(rank["weights_bytes"], rel=0.016)

    # A real GPU has a context and buffers that the stand-in lacks, so both start from the same free memory.
    free_bytes = rank["free_bytes"] + plan.memory.usage.overhead.context_bytes
    slack_bytes = rank["weights_bytes"] - plan.memory.weights_bytes
    free_bytes -= int(slack_bytes / job.deployment.memory_share(job.model, job.gpu))
    memory = make_plan(job, job.gpu, free_bytes).memory
    assert memory.kv_cache_tokens == pytest.approx(rank["kv_cache_tokens"], rel=0.02)
    if not job.deployment.has_draft:  # whose layers have a pool of their own
        assert memory.kv_cache_bytes == pytest.approx(rank["kv_cache_bytes"] + rank["states_bytes"], rel=0.02)
