"""The command, on a fake server and client."""

import contextlib
import json
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from moe_autotune.advice.record import Advice
from moe_autotune.bench import distrusting, process, run, server
from moe_autotune.bench.phrases import MADE_UP
from moe_autotune.bench.record import Subject
from moe_autotune.bench.sides import choose_contest
from moe_autotune.core.errors import UnavailableError
from moe_autotune.readers.job import read_job
from tests.advice.machine import Machine, without_slow_parts
from tests.bench.conftest import MODEL, ONE_LOAD, ONE_ROUND, SERVE
from tests.support import B200, H100, parse_page, run_cli

BOUNDED = ("MOE_AUTOTUNE_WORKSPACE=auto", *SERVE)
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


@pytest.fixture(autouse=True)
def _clients_without_guardians(monkeypatch):
    """Here they end at once. test_stopping.py has those that do not."""

    def running(line, folder):
        if " bench serve " not in line:
            return process.running(line, folder)
        done = subprocess.run(["bash"], input=line, capture_output=True, text=True)
        return contextlib.nullcontext(SimpleNamespace(status=done.returncode, log=done.stderr))

    monkeypatch.setattr(server, "running", running)


def tune(folder):
    """To advice for the tuned Triton kernel, with Marlin as the next best."""
    with without_slow_parts():
        return Machine({"triton+": 0.5, "marlin": 0.8}).tune(folder, shlex.join(SERVE), tune_max_num_tokens=1).advice


@pytest.fixture(scope="module")
def tuned_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("once") / "tuned"
    return tune(folder), folder, shutil.copytree(folder, folder.with_name("as tuned"))


@pytest.fixture
def advice(engine, tuned_once):
    """The advice names its folder, so that is restored in its place."""
    advice, engine.tuned, as_tuned = tuned_once
    shutil.rmtree(engine.tuned, ignore_errors=True)
    shutil.copytree(as_tuned, engine.tuned)
    return advice


def verify(advice):
    return run_cli(*shlex.split(advice.verify_command)[1:], "--gpu=H100", "--allow-untuned-sizes")


def record_of(done):
    return json.loads(done.stdout)


def test_advice_is_measured_in_turns_and_proved_from_the_logs(engine, advice):
    engine.behave(triton={"speed": 1.1, "kv": 80_000, "answer": "sample"})
    done = engine.bench(*SERVE, "--rounds=2", "--json")
    record = record_of(done)
    assert (done.exit_code, record["verdict"], record["is_made_up"]) == (0, "faster", False)
    assert record["comparisons"][0]["gain"] == pytest.approx(1.1)
    assert engine.started == ["baseline", "triton", "triton", "baseline"]

    before, after, again, _ = (event["variables"] for event in engine.events("server"))
    assert "VLLM_TUNED_CONFIG_FOLDER" not in before
    assert after["VLLM_TUNED_CONFIG_FOLDER"] == advice.advised.environment["VLLM_TUNED_CONFIG_FOLDER"]
    for name in (
        "VLLM_CACHE_ROOT",
        "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR",
        "TORCHINDUCTOR_CACHE_DIR",
        "TRITON_CACHE_DIR",
    ):
        assert before[name] != after[name] == again[name]
    seeds = [word for event in engine.events("client") for word in event["words"] if word.startswith("--seed")]
    assert seeds[:6] == seeds[6:12] and (len(set(seeds)), len(seeds)) == (9, 18), "each side warms up once"
    assert not any(event["store"] for event in engine.events("server")), "a start found the last one's tactics"

    tags, page = parse_page(Path(record["page"]))
    screens = [engine.bench(*SERVE, "--rounds=2").stdout, run_cli("show", engine.tuned).stdout]
    assert "svg" in tags and len(engine.started) == 4
    for text in (*screens, page, Path(record["markdown"]).read_text()):
        for words in ("FASTER", "1.100x", "Time to first token", "Time per output token", "80,000 ± 0"):
            assert words in text
        assert "20.0% less KV cache" in text and "0 of 16 greedy answers" in text and "QUALITY" in text
        assert "acted on VLLM_TUNED_CONFIG_FOLDER at every start" in text and "made up" not in text
    assert verify(advice).exit_code == 0


@pytest.mark.parametrize(
    ("part", "verdict"),
    [
        ({"speed": 0.9}, "slower"),
        ({"fails": OUT_OF_MEMORY}, "failed"),
        ({"crashes": "RuntimeError: CUDA error"}, "failed"),
    ],
)
def test_a_server_that_is_the_worse_for_it_withdraws_the_advice_everywhere(engine, advice, part, verdict):
    engine.behave(triton=part)
    done = engine.bench(*SERVE, *ONE_LOAD, "--json")
    assert (done.exit_code, record_of(done)["verdict"]) == (1, verdict)

    (path,) = engine.tuned.glob("*.advice.json")
    stored = Advice.load(path)
    assert (stored.decision, stored.advised, stored.command) == ("keep", None, shlex.join(SERVE))
    for text in (run_cli("show", engine.tuned).stdout, parse_page(path.with_suffix("").with_suffix(".html"))[1]):
        assert "The advice was triton, tuned" in text and "Serve with" not in text
    checked = verify(advice)
    assert checked.exit_code == 1 and "WITHDRAWN" in checked.stdout
    assert "are withdrawn" in run_cli("export", engine.tuned, "--engine=vllm", "-o", engine.tuned.parent / "out").stdout

    again = tune(engine.tuned)
    assert again.advised.kernel == "marlin" and "withdrawn" in [row.status for row in again.kernels]
    assert verify(again).exit_code == 0


def test_a_withdrawal_takes_the_patch_of_a_script_with_it(engine, tmp_path):
    (script := tmp_path / "serve.sh").write_text(f"#!/bin/bash\nexec {shlex.join(SERVE)}\n")
    with without_slow_parts():
        advice = Machine({"triton+": 0.5}).tune(engine.tuned, "", model=str(script), tune_max_num_tokens=1).advice
    assert Path(advice.shipment.patch).exists()
    engine.behave(triton={"fails": OUT_OF_MEMORY})
    assert "The advice is withdrawn" in engine.bench(script, *ONE_LOAD).stdout
    engine.behave()
    assert "FAILED" in engine.bench(script, *ONE_LOAD).stdout and len(engine.started) == 2, "a resume forgot the crash"
    assert not Path(advice.shipment.patch).exists() and ".patch" not in run_cli("show", engine.tuned).stdout


def test_measuring_again_can_clear_the_advice(engine, advice):
    engine.behave(triton={"speed": 0.9})
    engine.bench(*SERVE, *ONE_LOAD)
    assert "SLOWER" in engine.bench(*SERVE, *ONE_LOAD).stdout and len(engine.started) == 4
    engine.behave(triton={"speed": 1.1})
    assert "Tune again to get it back" in engine.bench(*SERVE, *ONE_LOAD, "--fresh").stderr
    assert list(engine.tuned.glob("*.bench.json.kept-1"))
    advice = tune(engine.tuned)
    assert advice.advised.label == "triton, tuned" and verify(advice).exit_code == 0


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"triton": {"tables": ""}}, "did not act on VLLM_TUNED_CONFIG_FOLDER"),
        ({"triton": {"tables": "/elsewhere"}}, "did not act on VLLM_TUNED_CONFIG_FOLDER"),
        ({"triton": {"runs": "marlin"}}, "ran marlin, and not triton"),
        ({"triton": {"fails": "OSError: [Errno 28] No space left on device"}}, "No space left"),
        ({"triton": {"drops": 1}}, "did not answer every request"),
        ({"triton": {"is_killed": True}}, "the server did not start"),
        ({"baseline": {"tables": "OURS"}}, "acted on VLLM_TUNED_CONFIG_FOLDER too"),
        ({"baseline": {"fails": OUT_OF_MEMORY}}, "while loading the weights: a GPU ran out of memory"),
        ({"baseline": {"client_fails": "OSError: no tokenizer"}}, "OSError: no tokenizer"),
    ],
)
def test_what_proves_nothing_is_explained_and_withdraws_nothing(engine, advice, parts, words):
    ours = advice.advised.environment["VLLM_TUNED_CONFIG_FOLDER"]
    engine.behave(**json.loads(json.dumps(parts).replace("OURS", ours)))
    done = engine.bench(*SERVE, *ONE_ROUND)
    assert done.exit_code == 1 and words in done.stderr
    assert verify(advice).exit_code == 0


def test_a_folder_that_has_moved_gives_the_server_its_new_path(engine, advice, tmp_path):
    engine.tuned = engine.tuned.rename(tmp_path / "a new place")
    assert engine.bench(*SERVE, *ONE_ROUND).exit_code == 0
    assert Path(engine.events("server")[1]["variables"]["VLLM_TUNED_CONFIG_FOLDER"]).parent == engine.tuned


def test_the_bound_alone_needs_no_tuning_and_more_rounds_resume(engine, monkeypatch):
    monkeypatch.setenv("MOE_AUTOTUNE_WORKSPACE", "1GiB")
    engine.behave(bounded={"kv": 150_000})
    first = engine.bench(*SERVE, "--load-format", "dummy", *ONE_ROUND).stdout
    assert "NO DIFFERENCE SHOWN" in first and "One round cannot tell" in first and "1.500x" in first
    assert "routing is not real" in first and "greedy" not in first
    engine.bench(*SERVE, "--load-format", "dummy", "--concurrency=1", "--rounds=2")
    assert engine.started == ["baseline", "bounded", "bounded", "baseline"]


@pytest.mark.parametrize(("change", "resumes"), [(("--port=1", "--api-key=new"), True), (("--unread-flag=2",), False)])
def test_a_value_that_we_do_not_read_still_makes_another_benchmark(engine, change, resumes):
    for more in ((), change):
        engine.bench(*ONE_ROUND, *BOUNDED, "--unread-flag=1", *more)
    assert len(engine.started) == (2 if resumes else 4)


def test_a_bound_that_the_plugin_declines_is_reported_in_its_words(engine):
    engine.behave(bounded={"says": "moe-autotune leaves the workspace of X unbounded, because it is batched."})
    done = engine.bench(*ONE_ROUND, *BOUNDED)
    assert done.exit_code == 1 and "because it is batched" in done.stderr


def test_a_layer_that_one_gpu_cannot_time_gets_its_kernels_compared(engine):
    serve = (*SERVE, "-dp", "2", "-ep", "--all2all-backend", "deepep_low_latency")
    servers = record_of(engine.bench(*serve, "--dry-run", "--gpu=H100", "--json"))["servers"]
    assert len(servers) > 1 and all("--moe-backend" in each["command"] for each in servers[1:])


def test_a_kernel_that_costs_the_model_accuracy_is_measured_with_a_warning(tmp_path):
    job = read_job({"server_args": "vllm serve qwen3.5-35b-a3b", "precision": "fp8_block"}, tmp_path)
    notes = choose_contest(job, {}, B200, tmp_path, Subject.KERNELS).notes
    assert any("Against deep_gemm" in note and "accuracy" in note for note in notes)


def test_a_kernel_that_fails_drops_out_and_the_fastest_wins(engine):
    engine.behave(marlin={"speed": 1.2}, deep_gemm={"fails": OUT_OF_MEMORY}, flashinfer_cutlass={"speed": 0.8})
    record = record_of(engine.bench(*SERVE, "--moe-backend=triton", *ONE_LOAD, "--compare=kernels", "--json"))
    verdicts = {each["label"]: each["verdict"] for each in record["comparisons"]}
    assert verdicts.items() >= {"marlin": "faster", "deep_gemm": "failed", "flashinfer_cutlass": "slower"}.items()
    assert record["summary"].startswith("FASTER. With marlin") and engine.started.count("deep_gemm") == 1


def test_the_address_and_the_key_are_ours_and_no_secret_is_kept_or_shown(engine, tmp_path):
    work = tmp_path / "work"
    work.mkdir()
    script = tmp_path / "serve.sh"
    script.write_text(
        f"export HF_TOKEN=first-secret MOE_AUTOTUNE_WORKSPACE=auto\ncd {work}\nexport VLLM_CACHE_ROOT=/shared\n"
        f"nohup vllm serve {MODEL} --host 0.0.0.0 --port $PORT --api-key second-secret --uds /tmp/u \\\n"
        "  --hf-token third-secret --chat-template 'a $(touch x) b' --trust-remote-code > log.txt\n"
    )
    screens = [engine.bench(script, *ONE_ROUND, *more) for more in (["--dry-run", "--gpu=H100"], ["--json"], [])]
    engine.behave(bounded={"fails": "ValueError: bad first-secret and third-secret"})
    screens.append(engine.bench(script, *ONE_ROUND, "--fresh"))
    assert [done.exit_code for done in screens] == [0, 0, 0, 1] and "ValueError: bad" in screens[-1].stderr
    assert "-secret" not in engine.stored_text + "".join(done.stdout + done.stderr for done in screens)

    served, client = engine.events("server")[0], engine.events("client")[0]
    assert not {"0.0.0.0", "second-secret", "--uds"} & set(served["words"])
    assert {"127.0.0.1", "third-secret", "a $(touch x) b"} <= set(served["words"])
    assert served["variables"]["HF_TOKEN"] == "first-secret" and served["variables"]["VLLM_CACHE_ROOT"] != "/shared"
    assert served["cwd"] == client["cwd"] == str(work) and not list(work.iterdir())
    assert "--trust-remote-code" in client["words"]


def test_a_config_file_is_held_to_the_rules_for_flags(engine, tmp_path):
    def with_config(text):
        (path := tmp_path / "vllm.yaml").write_text(text)
        return engine.bench(*ONE_ROUND, *BOUNDED, "--config", path, "--kv-events-config={}")

    assert "shares its KV cache" in with_config("kv_transfer_config: {kv_role: kv_both}").stderr
    assert "sets --uds" in with_config("uds: /tmp/u").stderr
    assert with_config("trust-remote-code: true\nheadless: false\nport: 80").exit_code == 0
    assert "--trust-remote-code" in engine.events("client")[0]["words"]
    assert "--kv-events-config={}" not in engine.events("server")[0]["words"]


def test_a_config_file_counts_for_trust_secrets_and_resuming(engine, tmp_path, monkeypatch):
    def with_config(text, *flags):
        (tmp_path / "vllm.yaml").write_text(f"trust-remote-code: true\n{text}")
        return engine.bench(*ONE_ROUND, *BOUNDED, "--config", "~/vllm.yaml", "--no-trust-remote-code", *flags)

    monkeypatch.setenv("HOME", str(tmp_path))
    assert with_config("").exit_code == 0
    assert "--trust-remote-code" not in engine.events("client")[0]["words"]
    engine.behave(baseline={"fails": "ValueError: bad filed-secret, listed-secret and typed-secret"})
    overruling = "--hf-token", "hf_other", "--api-key", "typed-secret"
    errors = with_config("hf-token: filed-secret\napi-key: [listed-secret, other]", *overruling).stderr
    assert "ValueError: bad" in errors, "it kept the rounds of another config"
    assert "-secret" not in errors


@pytest.mark.parametrize("workers", [1, 2])
def test_sglang_gets_no_key_where_it_would_refuse_one(engine, workers):
    serve = ("sglang", "serve", "--model-path", MODEL, f"--tokenizer-worker-num={workers}")
    record = record_of(engine.bench("--dry-run", "--gpu=H100", "--compare=workspace", "--json", *serve))
    assert ("--api-key=KEY" in record["added_flags"]) is (workers == 1)


@pytest.mark.parametrize("flags", [(), ("--trust-remote-code",)])
def test_sglangs_client_trusts_the_model_only_where_the_server_does(engine, flags):
    serve = ("sglang", "serve", "--model-path", MODEL, *flags)
    record = record_of(engine.bench("--dry-run", "--gpu=H100", "--compare=workspace", "--json", *serve))
    assert {shlex.split(each["command"])[2] for each in record["clients"]} == {"-m" if flags else distrusting.__file__}


def test_a_given_store_is_copied_so_that_the_server_cannot_write_to_it(engine, tmp_path):
    (store := tmp_path / "store").mkdir()
    (store / "entries.json").touch()
    engine.bench(*ONE_ROUND, f"VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR={store}", *BOUNDED)
    for event in engine.events("server"):
        assert event["variables"]["VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"] != str(store)
        assert event["store"] == ["entries.json"]


def test_a_stand_ins_timings_are_marked_everywhere(engine, monkeypatch):
    stand_in = replace(H100, name="Stand-in H100 with made-up timings")
    monkeypatch.setattr(run, "query_gpu", lambda entry: (stand_in, stand_in.memory_bytes // 2))
    arguments = (*ONE_ROUND, *BOUNDED)
    record = record_of(engine.bench("--json", *arguments))
    assert record["is_made_up"] and MADE_UP in record["summary"] and "Another program" in record["notes"][0]
    page = Path(record["page"]).read_text()
    for text in (engine.bench(*arguments).stdout, page, Path(record["markdown"]).read_text()):
        assert MADE_UP in text and "Made-up gain" in text
    assert MADE_UP in page.partition("<svg")[2].partition("</svg>")[0]


def test_a_dry_run_shows_the_commands_and_starts_nothing(engine):
    done = engine.bench("--dry-run", "--gpu=H100", *BOUNDED, "--max-model-len=2048", "--max-num-seqs=16")
    assert "8 starts would take about" in done.stdout and done.stdout.count(" bench serve ") == 3
    assert "16 at once, 128 in, 512 out" in done.stdout and "8 at once, 2,028 in, 3 out" in done.stdout
    assert not engine.events() and not engine.tuned.exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "No serve command"),
        ("qwen3-30b-a3b", "needs the whole serve command"),
        ("SERVE", "holds no advice"),
        ("BOUNDED -tp 2 --nnodes 2", "several nodes"),
        ("BOUNDED -dp 2 --data-parallel-address=10.0.0.1", "several nodes"),
        ("BOUNDED -tp 2 -pp 2", "needs 4 GPUs, and 2 are visible"),
        (f"python -m sglang.launch_server --model-path {MODEL} --tp-size 2 --nnodes=2", "several nodes"),
        ("BOUNDED --distributed_executor_backend ray", "Ray's workers"),
        ('BOUNDED --kv-transfer-config {"a":1}', "shares its KV cache"),
        ("BOUNDED --skip-tokenizer-init", "needs the tokenizer"),
        (
            f"docker run -e HF_TOKEN=a-secret vllm/vllm-openai --model {MODEL}",
            f'HF_TOKEN:?}}" vllm serve --model {MODEL}',
        ),
        ("BOUNDED --load-format ipc_cache", "shares its weights"),
        ("sudo SERVE", "Open a shell where the server runs"),
        ("env A=1 srun --gpus 1 SERVE", "Open a shell where the server runs"),
        ("BOUNDED --max-model-len 1024 --input-len 1000 --output-len 100", "context holds 1,024"),
        ("BOUNDED --concurrency 64 --requests 8", "cannot keep 64 running"),
        ("BOUNDED --concurrency 1,024", "commas separate"),
        ("BOUNDED --concurrency 0", "--concurrency is"),
        ("BOUNDED --rounds 1000", "from 1 to 100"),
        ("BOUNDED --compare all", "--compare"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_anything_starts(engine, line, words):
    line = line.replace("BOUNDED", " ".join(BOUNDED)).replace("SERVE", " ".join(SERVE))
    done = engine.bench(*line.split())
    assert done.exit_code == 2 and words in done.stderr and "a-secret" not in done.stderr
    assert not engine.events() and not engine.tuned.exists()


def test_without_a_baseline_or_a_gpu_it_says_so(engine, advice, monkeypatch):
    assert "there is no baseline" in engine.bench(*shlex.split(advice.command)).stderr

    def no_gpu(entry):
        raise UnavailableError("NVML finds none")

    monkeypatch.setattr(run, "query_gpu", no_gpu)
    assert "no GPU to start the server on" in engine.bench(*SERVE).stderr
