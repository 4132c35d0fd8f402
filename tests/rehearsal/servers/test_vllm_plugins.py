"""Each of the plugins' four variables in a whole vLLM. The servers capture graphs, and skip the compilers."""

import collections
import json

import pytest

from moe_autotune import Problem, TacticCache
from moe_autotune.backends.flashinfer_cutlass.library import profile_ids
from moe_autotune.core.environment import describe_device
from tests.engines.contests import kernels_variable
from tests.rehearsal.advice import tiny_model
from tests.rehearsal.scenario import ONE_GPU, SIZES, command_record
from tests.rehearsal.server import serving
from tests.rehearsal.vllm_server import launches_for

pytestmark = [pytest.mark.rehearsal, pytest.mark.usefixtures("stand_in_log")]

LAYERS = 2
QUICK_FLAGS = (
    *("--max-num-seqs", "2", "--max-num-batched-tokens", "512"),
    *("--compilation-config", json.dumps({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"})),
)
VLLMS_GEMM, OUR_GEMM = "triton.fused_moe_kernel", "down_gemm"


def serve_command(folder, *flags, **changes):
    return ["vllm", "serve", tiny_model(folder, num_hidden_layers=LAYERS, **changes), *flags, *QUICK_FLAGS]


def tune_and_export(folder, serve, backend, top_bucket, **variables):
    """The words that `export` says to put before and after the serve command. `verify` must accept them."""
    variables |= ONE_GPU
    tuned, exported = folder / "tuned", folder / "exported"
    search = f"--backend={backend}", f"--tune-max-num-tokens={top_bucket}", "--effort=quick"
    command_record("tune", *search, f"--output={tuned}", *serve, **variables)
    (export,) = command_record("export", tuned, "--engine=vllm", f"--output={exported}", **variables)["exports"]
    command = [*(f"{name}={value}" for name, value in export["environment"].items()), *serve, *export["flags"]]
    assert command_record("verify", exported, "--allow-untuned-sizes", *command, **variables)["ok"]
    return command


def settings_of(launches, name):
    return [launch.settings for launch in launches if launch.name == name]


def gemms_by_rank(launches):
    """For each rank, how often it ran our second GEMM, and vLLM's kernel."""
    counts = collections.Counter((launch.pid, launch.name) for launch in launches)
    return [(counts[pid, OUR_GEMM], counts[pid, VLLMS_GEMM]) for pid in {launch.pid for launch in launches}]


def test_both_ranks_run_our_kernels_where_they_won_and_a_long_prompt_in_pieces(tmp_path):
    won = kernels_variable(tmp_path, Problem(**SIZES, tp_size=2), describe_device("cuda"), "vllm", 64, lost=(16,))
    serve = serve_command(tmp_path, "-tp", "2", "--moe-backend", "triton", moe_intermediate_size=256)
    with serving(["MOE_AUTOTUNE_WORKSPACE=1KiB", *serve], tmp_path / "server", **won, REHEARSE_COMPILE=0) as server:
        assert server.log.count("moe-autotune runs its own kernels") == 2
        assert server.log.count("in pieces of up to 128 tokens") == 2
        # A prompt in a bucket that we won, and then two replays of the graph for one token.
        assert gemms_by_rank(launches_for(server, 40, new_tokens=3)) == [(3 * LAYERS, 0)] * 2
        assert gemms_by_rank(launches_for(server, 16)) == [(0, 2 * LAYERS)] * 2
        # Two pieces of 128 tokens, which is above our top bucket, and one of 44.
        assert gemms_by_rank(launches_for(server, 300)) == [(LAYERS, 2 * 2 * LAYERS)] * 2


def test_cutlass_runs_each_buckets_tuned_tactic_in_our_workspace(tmp_path):
    command = tune_and_export(tmp_path, serve_command(tmp_path), "flashinfer_cutlass", top_bucket=4)
    assert command[0].startswith("MOE_AUTOTUNE_CACHE=")
    (path,) = (tmp_path / "tuned").glob("*.cache.json")
    cache = TacticCache.load(path)
    buckets = cache.backends["flashinfer_cutlass"].buckets
    tuned = dict(zip(buckets, map(profile_ids, cache.tactics("flashinfer_cutlass")), strict=True))
    assert [-1, -1] not in tuned.values(), "the default would prove nothing"

    with serving(command, tmp_path / "server", REHEARSE_COMPILE=0) as server:
        assert "moe-autotune serves" in server.log
        calls = settings_of(launches_for(server, 4, new_tokens=2), "cutlass_fused_moe")
    prompt, step = ({"tokens": tokens, "tactic": tuned[tokens], "has_workspace": True} for tokens in (4, 1))
    assert calls == [prompt] * LAYERS + [step] * LAYERS


def test_flashinfers_tuner_takes_our_entry_and_tunes_only_the_other_sizes(tmp_path):
    serve = serve_command(tmp_path, "--moe-backend", "flashinfer_trtllm")
    command = tune_and_export(tmp_path, serve, "vllm_layer_flashinfer_trtllm", top_bucket=1, REHEARSE_GPU="B200")
    assert command[0].startswith("MOE_AUTOTUNE_FLASHINFER=")
    entries = json.loads((tmp_path / "exported" / "flashinfer_entries" / "flashinfer_trtllm.json").read_text())
    del entries["_metadata"]
    ((_, our_tactic, *_),) = entries.values()

    with serving(command, tmp_path / "server", REHEARSE_COMPILE=0, REHEARSE_GPU="B200") as server:
        tried = collections.defaultdict(set)
        for call in settings_of(server.launches(), "trtllm_bf16_moe"):
            tried[call["tokens"]].add(tuple(call["tactic"]))
        calls = settings_of(launches_for(server, 2, new_tokens=2), "trtllm_bf16_moe")
    assert tried[1] == {tuple(our_tactic)} and len(tried[2]) > 1
    prompt, step = calls[:LAYERS], calls[LAYERS:]
    assert step == [{"tokens": 1, "tactic": our_tactic}] * LAYERS
    assert all(call["tactic"] != our_tactic for call in prompt), "on the stand-in, its own tuner picks another"
