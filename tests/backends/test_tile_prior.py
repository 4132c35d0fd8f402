import csv
import itertools

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import derive_tile_prior
from moe_autotune.backends import tile_prior
from moe_autotune.backends.tile_prior import CHOICES, config_scores, tile_scores
from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem
from tests.support import H100

QWEN3 = Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768)


@given(
    st.builds(
        Problem,
        num_experts=st.integers(8, 2**16),
        top_k=st.integers(1, 8),
        hidden_size=st.just(128),
        intermediate_size=st.integers(1, 2**20),
        precision=st.sampled_from(["bf16", "fp8", "fp8_block"]),
    ),
    st.builds(Device, name=st.just("GPU"), arch=st.integers(80, 130)),
    st.integers(1, 2**30),
)
def test_every_tile_has_a_chance_and_the_likeliest_comes_first(problem, device, tokens):
    scores = tile_scores(problem, device, tokens)
    assert set(scores) == set(itertools.product(*list(CHOICES.values())[:3]))
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    assert min(scores.values()) > 0
    assert sum(scores.values()) == pytest.approx(1)


def test_a_tiles_chance_is_shared_among_its_configurations():
    configs = config_scores(QWEN3, H100, 512)
    assert len(configs) == 1920
    for tile, chance in tile_scores(QWEN3, H100, 512).items():
        assert sum(share for config, share in configs.items() if config[:3] == tile) == pytest.approx(chance)


@pytest.mark.parametrize(("tokens", "tile"), [(1, (16, 64, 64)), (512, (64, 128, 64)), (4096, (128, 256, 64))])
def test_vllms_published_winners_for_qwen3_on_h200_are_among_the_first_eight(tokens, tile):
    assert tile in list(tile_scores(QWEN3, H100, tokens))[:8]


def write_winners(path, encoding="utf-8"):
    """Shapes whose winner is a wide, shallow tile with many rows per expert, and a narrow, deep one with few."""
    with path.open("w", newline="", encoding=encoding) as file:
        table = csv.writer(file)
        table.writerow(["device", "E", "N", "dtype", "block_shape", "down", "copy_of", "M", *derive_tile_prior.COLUMNS])
        for width, tokens in itertools.product((256, 512, 1024, 2048), (1, 2, 4096, 8192)):
            winner = (256, 256, 64, 64, 8, 2) if tokens > 2 else (32, 32, 256, 16, 4, 5)
            table.writerow(["NVIDIA_H200", 8, width, "16bit", "", 0, "", tokens, *winner])
            table.writerow(["NVIDIA_H20", 8, width, "16bit", "", 0, "NVIDIA_H200", tokens, *winner])


def test_the_script_learns_a_rule_and_writes_weights_that_the_prior_reads(tmp_path, monkeypatch):
    write_winners(tmp_path / "winners.csv", "utf-8-sig")
    monkeypatch.setattr(tile_prior, "WEIGHTS_PATH", tmp_path / "weights.json")
    result = CliRunner().invoke(derive_tile_prior.main, [str(tmp_path / "winners.csv"), "--folds", "2", "--write"])
    assert result.stdout.splitlines()[1].split() == ["all", "16", "100.0%", "100.0%"]  # copies are not counted
    prior = tile_prior.Prior.load(tile_prior.WEIGHTS_PATH)
    mixtral = Problem(num_experts=8, top_k=2, hidden_size=4096, intermediate_size=1792)
    leaders = [next(iter(prior.config_chances(tile_prior.case_of(mixtral, H100, n)))) for n in (1, 6000)]
    assert leaders == [(32, 32, 256, 16, 4, 5), (256, 256, 64, 64, 8, 2)]


def test_a_held_out_shape_is_never_fitted(tmp_path, monkeypatch):
    write_winners(tmp_path / "winners.csv")
    fitted, prior = [], tile_prior.Prior.load(tile_prior.WEIGHTS_PATH)
    monkeypatch.setattr(derive_tile_prior, "fit", lambda rows: fitted.append(rows) or prior)
    hits = derive_tile_prior.held_out_hits(derive_tile_prior.read_winners(tmp_path / "winners.csv"), folds=4)
    seen = [frozenset(case.intermediate_size for case, _ in rows) for rows in fitted]
    assert (len(set(seen)), set(map(len, seen)), len(hits["all"])) == (4, {3}, 16)


@pytest.mark.parametrize("text", ["", "a,b\n1,2\n", "device,E,N,dtype,block_shape,down,copy_of,M\nH100\n"])
def test_the_script_refuses_another_csv(tmp_path, text):
    (tmp_path / "other.csv").write_text(text)
    result = CliRunner().invoke(derive_tile_prior.main, [str(tmp_path / "other.csv")], catch_exceptions=False)
    assert result.exit_code == 2
