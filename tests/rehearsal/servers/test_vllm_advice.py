"""`tune vllm serve MODEL` to its advice, `verify`, and then the advised server, with torch.compile and graphs."""

import ipaddress
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.deploy_files import compose_file, manifest
from tests.rehearsal.advice import advice_for, timed_classes, tuned_advice
from tests.rehearsal.log import clean_log
from tests.rehearsal.scenario import output_of, run
from tests.rehearsal.server import serving
from tests.rehearsal.vllm_server import launches_for

pytestmark = pytest.mark.rehearsal

LAYERS = 2
TILE = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")
# As on a CI machine, where none of these is installed.
WITHOUT_AN_ENGINE = """
import importlib.metadata, runpy, sys
sys.modules.update(dict.fromkeys(["torch", "triton", "vllm", "flashinfer"]))
importlib.metadata.distributions = lambda **_: iter(())
runpy.run_module("moe_autotune", run_name="__main__")
"""


@pytest.fixture(scope="module")
def advice(tmp_path_factory):
    """Its only bucket is that of one token."""
    folder = tmp_path_factory.mktemp("tune")
    serve = ("vllm", "serve", "--max-num-seqs=2")
    with clean_log(folder):
        return advice_for(folder, "H100", serve=serve, effort="quick", num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def server(advice, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with clean_log(folder), serving(shlex.split(advice["command"]), folder) as server:
        yield server


def tiles_of(launches):
    gemms = [launch for launch in launches if launch.name == "triton.fused_moe_kernel"]
    return [[gemm.settings[name] for name in TILE] for gemm in gemms]


def test_the_baseline_is_vllms_own_choice_and_the_others_are_timed_against_it(advice):
    baseline = advice["kernels"][0]
    assert (baseline["kernel"], baseline["status"]) == ("flashinfer_cutedsl", "baseline")
    assert {"FlashInferCuteDSLSm90Experts", "TritonExperts", "FlashInferExperts"} <= timed_classes(advice)


def test_the_advised_server_loads_our_table_and_its_graph_replays_our_tile(advice, server):
    assert f"Using configuration from {advice['export']}" in server.log
    (table,) = Path(advice["export"]).glob("E=*.json")
    tuned_tile = [json.loads(table.read_text())["1"][name] for name in TILE]
    launches = launches_for(server, prompt_tokens=2, new_tokens=4)
    # The prompt gives the first token, and each of the others is a step of one token.
    prompt_tiles, step_tiles = tiles_of(launches)[: 2 * LAYERS], tiles_of(launches)[2 * LAYERS :]
    assert step_tiles == [tuned_tile] * 2 * LAYERS * 3
    assert tuned_tile not in prompt_tiles, "above the top bucket, vLLM keeps its own tile"


def test_a_long_prompt_runs_the_advised_kernel_between_inductors(server):
    names = [launch.name for launch in launches_for(server, prompt_tokens=1000)]
    assert names.count("fused_moe_kernel") == 2 * LAYERS
    assert any(re.match(r"triton_\w+_fused_.*rms_norm", name) for name in names)
    assert not [name for name in names if "GroupedGemm" in name], "the baseline's kernel ran"


def test_the_server_listens_on_loopback_only(server):
    processes = [process for process in server.usage.processes if process.is_running()]
    sockets = [each for process in processes for each in process.net_connections()]
    addresses = [ipaddress.ip_address(each.laddr.ip) for each in sockets if each.status == psutil.CONN_LISTEN]
    assert addresses and all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)


@pytest.mark.parametrize("written", [compose_file, manifest])
def test_a_file_goes_through_tune_its_patch_and_verify(advice, written):
    """The journal of the first tuning answers for these."""
    folder = Path(advice["export"]).parents[1]
    file = folder / f"{written.__name__}.yaml"
    file.write_text(written([str(folder / "model"), "--max-num-seqs=2"]))
    with clean_log(folder):
        shipment = tuned_advice(folder, "H100", "quick", file)["shipment"]
    verify = sys.executable, "-c", WITHOUT_AN_ENGINE, *shlex.split(shipment["verify_command"])[1:]
    assert "gets no VLLM_TUNED_CONFIG_FOLDER" in run(*verify).stdout and bool(shipment["config_map"]) is (
        written is manifest
    )
    subprocess.run(["git", "apply", "--unidiff-zero", shipment["patch"]], cwd=folder, check=True)
    assert "Verification passed" in output_of(*verify)
