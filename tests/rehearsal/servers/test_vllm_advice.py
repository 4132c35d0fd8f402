"""`tune vllm serve MODEL` to its advice, `verify`, and then `bench`: two servers, with CUDA graphs."""

import ipaddress
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy_files import manifest
from tests.rehearsal.advice import advice_for, timed_classes, tuned_advice
from tests.rehearsal.bench import bench, write_tokenizer
from tests.rehearsal.log import clean_log
from tests.rehearsal.scenario import output_of, run

pytestmark = pytest.mark.rehearsal

LAYERS, NEW_TOKENS = 2, 4
SERVE = ("vllm", "serve", "--max-num-seqs=2")
GRAPHS_ONLY = ("-cc.mode=0", "-cc.cudagraph_mode=FULL_DECODE_ONLY")
TILE = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")
# As on a CI machine, where none of these is installed.
WITHOUT_AN_ENGINE = """
import importlib.metadata, runpy, sys
sys.modules.update(dict.fromkeys(["torch", "triton", "vllm", "flashinfer"]))
importlib.metadata.distributions = lambda **_: iter(())
runpy.run_module("moe_autotune", run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tune")


@pytest.fixture(scope="module")
def advice(folder):
    """Its only bucket is that of one token."""
    with clean_log(folder):
        return advice_for(folder, "H100", serve=SERVE, effort="quick", num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def benched(folder, advice):
    """The servers share no cache, so torch.compile and Triton's compiler would cost each of them minutes."""
    write_tokenizer(folder / "model")
    command = [*SERVE[:2], folder / "model", *SERVE[2:], "--host=0.0.0.0", *GRAPHS_ONLY]
    with clean_log(folder):
        return bench(
            folder, command, prompt_tokens=1000, new_tokens=NEW_TOKENS, REHEARSE_COMPILE=0, TORCHDYNAMO_DISABLE=1
        )


def launches_by_server(benched):
    """The baseline's and the advised one's."""
    workers = dict.fromkeys(launch.pid for launch in benched.launches)
    return [[launch for launch in benched.launches if launch.pid == pid] for pid in workers]


def tiles_of(launches):
    gemms = [launch for launch in launches if launch.name == "triton.fused_moe_kernel"]
    return [[gemm.settings[name] for name in TILE] for gemm in gemms]


def test_the_baseline_is_vllms_own_choice_and_the_others_are_timed_against_it(advice):
    baseline = advice["kernels"][0]
    assert (baseline["kernel"], baseline["status"]) == ("flashinfer_cutedsl", "baseline")
    assert {"FlashInferCuteDSLSm90Experts", "TritonExperts", "FlashInferExperts"} <= timed_classes(advice)


def test_bench_drives_both_servers_to_a_verdict_that_is_marked_as_made_up(benched):
    record = benched.record
    assert (record["verdict"], record["is_made_up"]) == ("same", True), record  # as one round always is
    ((before, after),) = record["rounds"]
    assert (before["kernel"], before["loaded"]) == ("flashinfer_cutedsl", [])
    assert (after["kernel"], after["loaded"]) == ("triton", ["VLLM_TUNED_CONFIG_FOLDER"])
    assert all(turn["kv_cache_tokens"] > 4096 and turn["has_dummy_weights"] for turn in (before, after))
    assert len(record["comparisons"][0]["figures"]) == 3, "throughput, and both latencies"
    assert "made up" in Path(record["markdown"]).read_text()
    assert not [process for process in benched.usage.processes if process.is_running()]


def test_the_advised_servers_graph_replays_our_tile(advice, benched):
    (table,) = Path(advice["advised"]["environment"]["VLLM_TUNED_CONFIG_FOLDER"]).glob("E=*.json")
    tuned_tile = [json.loads(table.read_text())["1"][name] for name in TILE]
    # In the last request, the prompt gives the first token, and each of the others is a step of one token.
    tiles = tiles_of(launches_by_server(benched)[1])[-2 * LAYERS * NEW_TOKENS :]
    assert tiles[2 * LAYERS :] == [tuned_tile] * 2 * LAYERS * (NEW_TOKENS - 1)
    assert tuned_tile not in tiles[: 2 * LAYERS], "above the top bucket, vLLM keeps its own tile"


def test_each_server_runs_its_own_kernel(benched):
    before, after = ({launch.name for launch in each} for each in launches_by_server(benched))
    assert "triton.fused_moe_kernel" in after - before
    assert any("GroupedGemm" in name for name in before) and not any("GroupedGemm" in name for name in after)


def test_the_servers_listen_on_loopback_only(benched):
    addresses = list(map(ipaddress.ip_address, benched.listeners))
    assert addresses and all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)


def test_a_manifest_goes_through_tune_its_patch_and_verify(advice):
    """The journal of the first tuning answers for this one."""
    folder = Path(advice["export"]).parents[1]
    file = folder / "manifest.yaml"
    file.write_text(manifest([str(folder / "model"), "--max-num-seqs=2"]))
    with clean_log(folder):
        shipment = tuned_advice(folder, "H100", "quick", file)["shipment"]
    verify = sys.executable, "-c", WITHOUT_AN_ENGINE, *shlex.split(shipment["verify_command"])[1:]
    assert "gets no VLLM_TUNED_CONFIG_FOLDER" in run(*verify).stdout
    assert shipment["config_map"]
    subprocess.run(["git", "apply", "--unidiff-zero", shipment["patch"]], cwd=folder, check=True)
    assert "Verification passed" in output_of(*verify)
