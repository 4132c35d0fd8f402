"""The variables that the advised server does not set, each in a whole SGLang."""

import collections
import json
import re

import pytest

from tests.rehearsal.advice import tiny_model
from tests.rehearsal.scenario import ONE_GPU, command_record
from tests.rehearsal.server import serving
from tests.rehearsal.sglang_server import QUICK_FLAGS, launches_for, only_models

pytestmark = [pytest.mark.rehearsal, pytest.mark.usefixtures("stand_in_log")]

LAYERS = 2
QUICK = {"REHEARSE_COMPILE": 0, **only_models("qwen3_moe")}
TILE = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")


def serve_command(folder, *flags):
    model = tiny_model(folder, num_hidden_layers=LAYERS, max_position_embeddings=8192)
    return ["sglang", "serve", model, *flags, *QUICK_FLAGS]


def export_for(serve, backend, folder, gpu):
    """Its only bucket is that of one token."""
    tuned, exported, variables = folder / "tuned", folder / "exported", {**ONE_GPU, "REHEARSE_GPU": gpu}
    search = f"--backend={backend}", "--tune-max-num-tokens=1", "--effort=quick"
    command_record("tune", *search, f"--output={tuned}", *serve, **variables)
    command_record("export", tuned, "--engine=sglang", f"--output={exported}", **variables)
    return exported


def logged_piece_tokens(server):
    return [int(count.replace(",", "")) for count in re.findall(r"in pieces of up to ([\d,]+) tokens", server.log)]


def tiles_by_rank(launches):
    tiles = collections.defaultdict(list)
    for launch in launches:
        if launch.name == "triton.fused_moe_kernel":
            tiles[launch.pid].append([launch.settings[name] for name in TILE])
    return list(tiles.values())


def trtllm_calls(launches):
    return [launch.settings for launch in launches if launch.name == "trtllm_bf16_moe"]


def test_two_ranks_each_load_our_table_and_run_a_long_prompt_in_pieces(tmp_path):
    serve = serve_command(tmp_path, "--tp-size=2")
    exported = export_for(serve, "sglang_triton", tmp_path, "H100")
    up_table, down_table = sorted(exported.glob("configs/*/*Stand-in*.json"))
    tuned_tiles = [[json.loads(table.read_text())["1"][name] for name in TILE] for table in (up_table, down_table)]

    variables = f"SGLANG_MOE_CONFIG_DIR={exported}", "MOE_AUTOTUNE_WORKSPACE=2MiB"
    with serving([*variables, *serve], tmp_path, **QUICK) as server:
        piece_tokens, other_ranks = logged_piece_tokens(server)
        one_piece = tiles_by_rank(launches_for(server, piece_tokens))
        three_pieces = tiles_by_rank(launches_for(server, 2 * piece_tokens + 1))
        two_tokens, _ = tiles_by_rank(launches_for(server, prompt_tokens=2, new_tokens=2))

    assert piece_tokens == other_ranks
    assert list(map(len, one_piece)) == [2 * LAYERS] * 2
    assert list(map(len, three_pieces)) == [3 * 2 * LAYERS] * 2
    assert f"Using MoE kernel config from {up_table}" in server.log
    prompt_tiles, step_tiles = two_tokens[: 2 * LAYERS], two_tokens[2 * LAYERS :]
    assert step_tiles == tuned_tiles * LAYERS
    assert prompt_tiles != step_tiles, "above the top bucket, SGLang keeps its own tiles"


@pytest.mark.slow
def test_trtllms_kernel_takes_our_tactic_in_our_bucket_and_keeps_to_the_bound(tmp_path):
    serve = serve_command(tmp_path, "--max-running-requests=2")
    exported = export_for(serve, "sglang_layer_flashinfer_trtllm", tmp_path, "B200")
    entries = json.loads((exported / "flashinfer_entries" / "flashinfer_trtllm.json").read_text())
    (our_tactic,) = [entry[1] for key, entry in entries.items() if key != "_metadata"]

    variables = f"MOE_AUTOTUNE_FLASHINFER={exported}", "MOE_AUTOTUNE_WORKSPACE=2MiB", "REHEARSE_GPU=B200"
    with serving([*variables, *serve], tmp_path, **QUICK) as server:
        short_prompt = trtllm_calls(launches_for(server, prompt_tokens=16, new_tokens=2))
        long_prompt = trtllm_calls(launches_for(server, prompt_tokens=3000))

    # On the stand-in, FlashInfer's own tuner finds another tactic the fastest.
    tactics = {call["tokens"]: call["tactic"] for call in short_prompt}
    assert tactics[1] == our_tactic != tactics[16]
    (piece_tokens,) = logged_piece_tokens(server)
    sizes = [call["tokens"] for call in long_prompt]
    assert max(sizes) <= piece_tokens < 3000
    assert sum(sizes) == 3000 * LAYERS
