"""The tuner's decisions, on a scripted meter."""

import dataclasses
import itertools
import time
import zlib

import pytest

from moe_autotune import Problem, Tactic
from moe_autotune.backends import make_space
from moe_autotune.backends.space import Compiled
from moe_autotune.core.errors import InputError
from moe_autotune.measure.routing import Routing
from moe_autotune.measure.trial import Failure
from moe_autotune.tuning.settings import DenyRule
from tests.support import CPU, H100
from tests.tuning.scripted import Script

LOOP, NATIVE, GROUPED = (Tactic("cpu", {"gemm": gemm}) for gemm in ("loop", "native", "grouped_mm"))
QWEN = Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768)
OOM = Failure.OUT_OF_MEMORY


def winners(cache):
    return [tactic.params["gemm"] for tactic in cache.tactics("cpu")]


def failing(failure, step=None, tactic=None, when=lambda tokens: True):
    def fault(doing, which, tokens):
        size = tokens[-1] if isinstance(tokens, tuple) else tokens
        chosen = doing == step if step else doing != "start"
        return failure if chosen and tactic in (None, which) and when(size) else None

    return Script(fault=fault)


def test_each_bucket_gets_its_own_fastest_tactic(tmp_path):
    script = Script(lambda t, n: {"loop": 100, "native": 20 * n}.get(t.params["gemm"], 60))
    cache = script.tune(tmp_path)
    assert winners(cache) == ["native", "native", "grouped_mm", "grouped_mm"]
    first = cache.backends["cpu"].winners[0]
    assert (first.latency_us, first.default_latency_us, first.peak_bytes) == (20, 100, 1000)
    assert script.progress.fraction == pytest.approx(1)


def test_the_default_stays_when_the_gain_is_within_the_noise(tmp_path):
    cache = Script(lambda tactic, n: 100 if tactic == LOOP else 99.5, noise=0.03).tune(tmp_path, cap=16)
    assert winners(cache) == ["loop"] * 5
    assert all(winner.gain == 1 and winner.spread_us > 1 for winner in cache.backends["cpu"].winners)


def test_a_tactic_that_was_only_lucky_in_screening_loses_the_finals(tmp_path):
    script = Script()
    script.latency_us = lambda tactic, n: 100 if tactic == LOOP else 10 if script.calls[-1][1] == "screen" else 120
    assert winners(script.tune(tmp_path)) == ["loop"] * 4


def test_winners_are_verified_at_both_ends_of_their_bucket(tmp_path):
    script = Script()
    script.tune(tmp_path, cap=12)
    ends = [(1,), (2,), (3, 4), (5, 8), (9, 12)]
    assert set(script.count("verify")) == set(itertools.product([LOOP, NATIVE], ends))


@pytest.mark.parametrize("failure", [Failure.CRASH, Failure.HANG, Failure.WRONG_RESULT, Failure.ERROR])
@pytest.mark.parametrize("step", ["screen", "sample", "verify"])
def test_a_tactic_that_fails_once_wins_nowhere_and_no_other_is_blamed(tmp_path, failure, step):
    cache = failing(failure, step, NATIVE, lambda tokens: tokens == 4).tune(tmp_path)
    assert winners(cache) == ["grouped_mm"] * 4
    (rejection,) = cache.backends["cpu"].rejections
    assert (rejection.tokens, rejection.params) == (4, NATIVE.params)
    assert rejection.reason == f"{failure}: scripted in {step}"


@pytest.mark.parametrize("step", ["screen", "sample", "verify"])
def test_a_failing_default_is_replaced(tmp_path, step):
    cache = failing(Failure.CRASH, step, LOOP, lambda tokens: tokens == 2).tune(tmp_path)
    assert winners(cache) == ["native"] * 4


def test_buckets_end_where_nothing_works_and_no_piece_goes_there(tmp_path):
    script = failing(Failure.WRONG_RESULT, when=lambda tokens: tokens > 4)
    result = script.tune(tmp_path, cap=32).backends["cpu"]
    assert (result.buckets, result.piece_tokens, result.limited_by) == ((1, 2, 4), 4, "failures")
    assert [winner.params for winner in result.winners] == [NATIVE.params] * 3
    assert "the cap is lowered from 32 to 4 tokens, after wrong result" in script.notes[0]


def test_running_out_of_memory_once_is_retried_in_a_fresh_worker(tmp_path):
    faults = iter([OOM])
    script = Script(fault=lambda step, tactic, n: next(faults, None) if tactic == NATIVE else None)
    cache = script.tune(tmp_path)
    assert winners(cache) == ["native"] * 4
    assert not cache.backends["cpu"].rejections
    assert sum(script.count("start").values()) == 2


@pytest.mark.parametrize("step", ["start", "screen", "verify", "sample"])
def test_running_out_of_memory_twice_lowers_the_cap_and_says_so(tmp_path, step):
    script = failing(OOM, step, when=lambda tokens: tokens > 8)
    result = script.tune(tmp_path, cap=64).backends["cpu"]
    assert (result.buckets[-1], result.piece_tokens, result.limited_by) == (8, 8, "memory")
    assert "the cap is lowered from 64 to 8 tokens, after out of memory" in script.notes[0]
    assert Script().tune(tmp_path, cap=64).buckets[-1] == 64, "the journal must not keep the cap low"


def test_a_challenger_that_runs_out_of_memory_costs_only_itself(tmp_path):
    cache = failing(OOM, tactic=NATIVE, when=lambda tokens: tokens > 2).tune(tmp_path)
    assert winners(cache) == ["native", "native", "grouped_mm", "grouped_mm"]


def test_an_unavailable_backend_gets_one_line_and_the_others_go_on(tmp_path):
    script = Script(lambda tactic, n: 10, lambda step, name, n: Failure.UNAVAILABLE if name == "vllm_triton" else None)
    spaces = [make_space(name, QWEN, H100) for name in ("vllm_triton", "triton")]
    cache = script.tune(tmp_path, cap=1, spaces=spaces, device=H100, effort="quick")
    assert list(cache.backends) == ["triton"]
    assert script.notes == ["Skipping vllm_triton: scripted in start"]


def test_a_finished_run_repeats_nothing_and_writes_the_same_bytes(tmp_path):
    first = Script(noise=0.05)
    first.tune(tmp_path)
    (path,) = first.outcome.caches
    before, second = path.read_bytes(), Script(lambda tactic, n: 1)
    second.tune(tmp_path)
    assert (second.outcome.trials_run, second.outcome.trials_reused) == (0, first.outcome.trials_run)
    assert path.read_bytes() == before


def test_a_run_stopped_at_any_line_loses_nothing_before_it(tmp_path):
    whole = Script()
    expected = whole.tune(tmp_path / "whole")
    (journal,) = (tmp_path / "whole").glob("*.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    for kept in range(0, len(lines), 3):
        folder, script = tmp_path / str(kept), Script()
        folder.mkdir()
        (folder / journal.name).write_text("".join(lines[:kept]) + lines[kept][:40])
        assert script.tune(folder) == expected
        assert (script.outcome.trials_reused, script.outcome.trials_run) == (kept, len(lines) - kept)


@pytest.mark.parametrize(
    "change",
    [
        {"routing": Routing(exponent=None)},
        {"seed": 1},
        {"fresh": True},
        {"device": dataclasses.replace(CPU, name="another processor")},
    ],
)
def test_trials_from_other_conditions_are_not_reused(tmp_path, change):
    Script().tune(tmp_path)
    script = Script()
    script.tune(tmp_path, **change)
    assert script.outcome.trials_reused == 0


def test_after_a_broken_machine_is_repaired_the_same_command_works(tmp_path):
    assert failing(Failure.ERROR).tune(tmp_path) is None
    assert failing(Failure.ERROR).tune(tmp_path) is None
    cache = Script().tune(tmp_path)
    assert winners(cache) == ["native"] * 4
    assert not cache.backends["cpu"].rejections


def test_a_full_compiler_disk_is_blamed_on_no_tactic(tmp_path):
    assert failing(Failure.UNAVAILABLE, tactic=NATIVE).tune(tmp_path) is None
    assert winners(Script().tune(tmp_path)) == ["native"] * 4


@pytest.mark.parametrize("failure", [Failure.ERROR, OOM])
def test_the_other_devices_take_over_from_one_that_cannot_start(tmp_path, failure):
    script = Script(broken_slots={0: failure})
    assert winners(script.tune(tmp_path, cap=32, slots=3)) == ["native"] * 6
    assert len(script.notes) == 1 and "going on without" in script.notes[0]


@pytest.mark.parametrize(("precision", "limit_s"), [("bf16", 5), ("fp8_block", 605)])
def test_a_library_that_compiles_for_each_size_gets_time_for_that(tmp_path, precision, limit_s):
    script, space = (
        Script(lambda *_: 10),
        make_space("flashinfer_cutlass", dataclasses.replace(QWEN, precision=precision), H100),
    )
    script.tune(tmp_path, cap=1, spaces=[space], device=H100, effort="quick", trial_limit_s=5)
    assert script.limits_s == {limit_s}


def test_a_hang_is_tried_again_only_with_another_limit(tmp_path):
    failing(Failure.HANG, tactic=NATIVE).tune(tmp_path, trial_limit_s=1)
    assert winners(Script().tune(tmp_path, trial_limit_s=1))[0] == "grouped_mm"
    assert winners(Script().tune(tmp_path, trial_limit_s=60))[0] == "native"


def test_a_spent_time_budget_leaves_a_verified_cache_and_a_rerun_goes_on(tmp_path):
    script = Script()
    cache = script.tune(tmp_path, cap=16, time_budget_s=1e-9)
    assert winners(cache) == ["loop"]
    assert (cache.backends["cpu"].limited_by, cache.backends["cpu"].cut_short) == ("time", {1})
    assert len(script.count("verify")) == 1
    assert "the time budget ran out after 1 of 16 tokens" in script.notes[0]
    assert winners(Script().tune(tmp_path, cap=16)) == ["native"] * 5
    assert winners(Script().tune(tmp_path, cap=16, time_budget_s=1e-9)) == ["native"] * 5


def test_the_time_budget_is_shared_among_the_buckets(tmp_path, monkeypatch):
    script = Script(lambda tactic, n: 10)
    monkeypatch.setattr(time, "monotonic", lambda: sum(step == "screen" for _, step, *_ in script.calls))
    script.tune(tmp_path, spaces=[make_space("triton", QWEN, H100)], device=H100, time_budget_s=60)
    trials = [sum(tokens == bucket for _, tokens in script.count("screen")) for bucket in (1, 2, 4, 8)]
    assert sum(trials) <= 60
    assert min(trials) >= 10


@pytest.mark.parametrize(("rule", "expected"), [("gemm=native", "grouped_mm"), ("triton:gemm=native", "native")])
def test_denied_tactics_never_run(tmp_path, rule, expected):
    script = Script()
    assert winners(script.tune(tmp_path, deny=(DenyRule.parse(rule),))) == [expected] * 4
    assert any(tactic == NATIVE for _, _, tactic, _ in script.calls) == (expected == "native")


def test_a_denied_default_never_runs_and_a_misspelt_rule_is_refused(tmp_path):
    script = Script()
    script.tune(tmp_path, deny=(DenyRule.parse("gemm=loop"),))
    assert all(tactic != LOOP for _, _, tactic, _ in script.calls)
    with pytest.raises(InputError, match="Did you mean gemm"):
        script.tune(tmp_path, deny=(DenyRule.parse("gem=loop"),))


def test_a_deny_rule_that_matches_nothing_gets_a_warning(tmp_path):
    script = Script()
    script.tune(tmp_path, deny=(DenyRule.parse("gemm=lop"), DenyRule.parse("gemm=upcast")))
    assert [note.partition(" matches")[0] for note in script.notes] == ["Warning: the deny rule gemm=lop"]


def test_devices_share_the_buckets_and_each_bucket_stays_on_one(tmp_path):
    script = Script()
    cache = script.tune(tmp_path, cap=16, slots=3)
    assert winners(cache) == ["native"] * 5
    homes = {(tokens, slot) for slot, step, _, tokens in script.calls if step in ("screen", "sample")}
    assert sorted(homes) == [(1, 0), (2, 1), (3, 1), (4, 1), (5, 2), (8, 2), (9, 2), (16, 2)]


def test_a_fault_on_one_device_bars_the_tactic_on_all(tmp_path):
    script = failing(Failure.WRONG_RESULT, "verify", NATIVE, lambda tokens: tokens == 8)
    assert winners(script.tune(tmp_path, slots=2)) == ["grouped_mm"] * 4


def test_a_tactic_that_is_slow_and_far_behind_is_not_tried_on_larger_buckets(tmp_path):
    script = Script(lambda tactic, n: 1e6 if tactic == GROUPED else 1e5)
    script.tune(tmp_path)
    assert [tokens for tactic, tokens in script.count("screen") if tactic == GROUPED] == [1]


@pytest.mark.parametrize(("effort", "most"), [("quick", 16), ("standard", 64)])
def test_effort_bounds_the_trials_and_unfit_kernels_are_never_timed(tmp_path, effort, most):
    space, fit = make_space("triton", QWEN, H100), Compiled(1024, 0, 128)

    def compiled(step):
        if step.tiling is None or any(step in space.builds(space.default(tokens), tokens) for tokens in (1, 2)):
            return fit
        builds = [fit, fit, fit, fit, Compiled(300_000, 0, 128), Compiled(1024, 512, 255)]
        return builds[zlib.crc32(str(step).encode()) % 6]

    script = Script(lambda tactic, n: 100 + tactic.params["up_block_n"], compiled=compiled)
    cache = script.tune(tmp_path, cap=2, spaces=[space], device=H100, effort=effort)
    timed = [tactic for tactic, tokens in script.count("screen") if tokens == 2]
    assert most / 2 < len(timed) <= most
    assert {compiled(step) for tactic in timed for step in space.builds(tactic, 2)} == {fit}
    reasons = {rejection.reason[:14] for rejection in cache.backends["triton"].rejections}
    assert reasons and reasons <= {"pruned: spills", "pruned: needs "}


def test_tuning_goes_on_when_nothing_compiles_ahead(tmp_path):
    script = Script(lambda tactic, n: 100, lambda step, *_: Failure.ERROR if step == "build" else None, compiled=id)
    cache = script.tune(tmp_path, cap=1, spaces=[make_space("triton", QWEN, H100)], device=H100, effort="quick")
    assert len(script.count("screen")) > 8
    assert not cache.backends["triton"].rejections
