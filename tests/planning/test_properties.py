"""What must hold of every plan."""

from dataclasses import replace
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from moe_autotune.planning.fit.buckets import tuning_bytes
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.notes import find_notes
from moe_autotune.planning.plan import make_plan
from moe_autotune.planning.what_if.remedies import find_remedies
from moe_autotune.readers.job import read_job
from moe_autotune.report.plan_screen import plan_screen

LAYOUTS = (
    *("", "-tp 2", "-dp 8 -ep", "-dp 3 -ep", "-pcp 4 -ep", "-tp 2 -dp 2 -ep --max-num-seqs 4096"),
    *("--no-enable-chunked-prefill --max-model-len 64K", "-dp 4 -ep --all2all-backend deepep_low_latency"),
    *("--max-num-seqs 2 --max-model-len 999", "--moe-backend triton", "-dp 4 --moe-backend flashinfer_cutlass"),
    *("--engine sglang --tp 4 --ep 2", "--engine sglang --tp 2 --max-running-requests 4096 --mem-fraction-static 0.9"),
    *("-pcp 2 -ep --kv-offloading-size 8", "MOE_AUTOTUNE_CACHE=DIR -dp 2 -ep --moe-backend flashinfer_cutlass"),
)
ALLOCATORS = (
    *("", "expandable_segments:True", "max_split_size_mb:4096"),
    *("garbage_collection_threshold:0.8", "backend:cudaMallocAsync"),
)


def spread(low_power, high_power):
    return st.floats(low_power, high_power).map(lambda power: int(2**power))


JOBS = st.fixed_dictionaries(
    {
        "num_experts": st.sampled_from([8, 60, 256]),
        "top_k": st.integers(1, 8),
        "hidden_size": st.sampled_from([256, 2880, 7168]),
        "intermediate_size": st.sampled_from([512, 1856, 14336]),
        "num_moe_layers": st.sampled_from([1, 60]),
        "precision": st.sampled_from(["bf16", "fp8", "fp8_block", "nvfp4", "mxfp4"]),
        "activation": st.sampled_from(["swiglu", "relu2"]),
        "gpu": st.sampled_from(["H100", "B200", "A100"]),
        "server_args": st.sampled_from(LAYOUTS),
        "env": st.sampled_from(ALLOCATORS).map(lambda options: [f"PYTORCH_CUDA_ALLOC_CONF={options}"]),
        "tune_max_num_tokens": spread(0, 18) | st.sampled_from(["auto", 8192]),
        "max_num_batched_tokens": spread(10, 20) | spread(0, 10),
        "memory_budget": spread(29, 36) | spread(20, 29) | st.none(),
    }
)


def planned(job_settings):
    job = read_job(job_settings, Path())
    return make_plan(job, job.gpu)


def bucket_plans(plan):
    return {
        (name, key): one for name, backend in plan.tuning.backends.items() for key, one in backend.bucket_plans.items()
    }


@given(JOBS)
def test_no_bucket_exceeds_the_cap_the_reach_or_the_budget(job_settings):
    plan = planned(job_settings)
    for (name, problem), one in bucket_plans(plan).items():
        space = replace(plan.tuning.backends[name].space, problem=problem)
        assert one.runtime_workspace_bytes <= plan.budget.bytes
        for tokens in one.buckets:
            assert tokens <= min(plan.job.tune_max_num_tokens or tokens, plan.tokens.serving)
            assert tuning_bytes(space, tokens) <= plan.budget.bytes


@given(JOBS, spread(0, 35))
def test_more_budget_never_removes_a_bucket_or_worsens_the_verdict(job_settings, more_bytes):
    plan = planned(job_settings)
    richer = plan.replanned(replace(plan.job, memory_budget_bytes=plan.budget.bytes + more_bytes))
    for key, one in bucket_plans(plan).items():
        assert set(one.buckets) <= set(bucket_plans(richer)[key].buckets)
    assert list(Verdict).index(richer.verdict) <= list(Verdict).index(plan.verdict)


@settings(max_examples=150)
@given(JOBS)
def test_typing_any_remedy_gives_fits(job_settings):
    plan = planned(job_settings)
    remedies = find_remedies(plan)
    assert all(remedy.change in plan_screen(plan, remedies, find_notes(plan, {})) for remedy in remedies)
    own = {key: value for key, value in job_settings.items() if value and key not in ("server_args", "env")}
    flags = " ".join([*job_settings["env"], *(f"--{key}={value}" for key, value in own.items())])
    for remedy in remedies:
        after = planned({"server_args": f"{flags} {job_settings['server_args']} {remedy.change}"})
        assert after.verdict is Verdict.FITS, remedy


@given(JOBS)
def test_safe_values_are_safe_and_nearly_the_largest(job_settings):
    plan = planned(job_settings)
    engines = list(filter(None, map(plan.call_with, plan.tuning.relevant)))
    assume(engines)
    for engine in engines:
        job, limit, cap = engine.job, engine.safe_max_num_batched_tokens, engine.safe_tune_max_num_tokens
        at, above = (replace(engine, job=job.changed(job.deployment.limited_to(n))) for n in (limit, limit + 256))
        if limit:
            assert at.verdict is Verdict.FITS
            assert above.verdict is not Verdict.FITS or above.tokens.profile_run == at.tokens.profile_run
        if cap:
            assert replace(engine, job=replace(job, tune_max_num_tokens=cap)).verdict is not Verdict.DOES_NOT_FIT
