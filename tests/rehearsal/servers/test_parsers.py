"""Holds our parsers, and what we read by them, to the installed engines' own on seeded lines."""

import multiprocessing
import random
import shlex
from concurrent.futures import ProcessPoolExecutor

import pytest
import yaml

from moe_autotune.core.errors import InputError
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.parser import Config
from moe_autotune.readers.job import read_job
from tests.releases.real_lines import read_lines

pytestmark = pytest.mark.rehearsal

START = {"vllm": ["qwen3-30b-a3b"], "sglang": ["--model-path", "qwen3-30b-a3b"]}
# The parser's fields, each with ours and our default.
FIELDS = {
    "vllm": {
        "tensor_parallel_size": ("tensor_parallel_size", 1),
        "data_parallel_size": ("data_parallel_size", 1),
        "max_model_len": ("max_model_len", None),
        "max_num_seqs": ("max_num_seqs", None),
        "enforce_eager": ("enforce_eager", False),
        "enable_expert_parallel": ("enable_expert_parallel", False),
    },
    "sglang": {
        "tp_size": ("tensor_parallel_size", 1),
        "context_length": ("max_model_len", None),
        "max_running_requests": ("max_num_seqs", None),
        "disable_decode_cuda_graph": ("disable_decode_cuda_graph", False),
    },
}
READ_FLAGS = {
    "vllm": ["-tp", "-dp", "-ep", "--tensor-parallel-size", "--max-model-len", "--max-num-seqs", "--enforce-eager"],
    "sglang": ["--tp-size", "--tensor-parallel-size", "--context-length", "--max-running-requests"],
}
VALUES = ["1", "2", "4", "0.5", "8k", "8K", "8Ki", "1e4", "true", "None", "auto", "Auto", "x", "{}", "{'a':1}", ""]


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


def spelled(rng, flag):
    return rng.choices(
        [flag, flag[: rng.randint(min(3, len(flag)), len(flag))], flag[:2] + flag[2:].replace("-", "_"), flag.upper()],
        [12, 4, 2, 1],
    )[0]


def value_for(rng, rule):
    fitting = rule.get("words") or {"int": ["2"], "float": ["0.5"], "object": ["{}"]}.get(rule.get("kind"), ["1"])
    return rng.choice(fitting if rng.random() < 0.6 else VALUES)


def argument(rng, parser, flags):
    flag = rng.choice(flags)
    rule = parser.rules[flag]
    if rule.get("nargs") == 0 and rng.random() < 0.85:
        return [spelled(rng, flag)]
    if (keys := parser.facts.get(f"{rule['name']}.")) and rng.random() < 0.5:
        return [f"{flag}.{rng.choice(keys)}x", "1"]
    value = value_for(rng, rule)
    forms = [[spelled(rng, flag), value], [f"{spelled(rng, flag)}={value}"], [flag], [flag, value, value]]
    return rng.choices(forms, [12, 5, 1, 1])[0]


def entry(rng, parser, flags):
    flag = rng.choice([flag for flag in flags if flag.startswith("--")])
    is_switch = parser.rules[flag].get("nargs") == 0
    value = rng.choice([True, False, "true"]) if is_switch else rng.choice([2, 2, 4, None, "8k", False, [2]])
    return spelled(rng, flag).removeprefix("--"), value


def make_lines(parser, engine, flags, folder, count):
    """Lines of a few flags, and for some the --config file that they name."""
    rng = random.Random(23)
    for index in range(count):
        words = [word for _ in range(rng.randint(1, 2)) for word in argument(rng, parser, flags)]
        config = None
        if rng.random() < 0.3:
            config = Config(f"{index}.yaml", dict([entry(rng, parser, flags)]))
            (folder / config.name).write_text(yaml.safe_dump(config.values))
            words = ["--config", config.name, *words[: len(words) * rng.randint(0, 1)]]
        yield [*START[engine], *words], config


def installed_parser(engine):
    release = ENGINES[engine].releases.installed()
    assert release.is_known, f"run `python -m tests.releases {engine} {release.version}`"
    return ENGINES[engine].parser(release)


@pytest.mark.parametrize("engine", ENGINES)
def test_our_parser_stops_on_what_the_engines_does(engine, pool, tmp_path):
    parser = installed_parser(engine)
    flags = sorted(
        flag for flag, rule in parser.rules.items() if rule["name"] not in ("-h", "--config", "--model", "--model-path")
    )
    cases = list(make_lines(parser, engine, flags, tmp_path, 400))
    theirs = pool.submit(read_lines, engine, [words for words, _ in cases], tmp_path, []).result()
    stops = [(read is None, bool(parser.stops(*case)), case) for case, read in zip(cases, theirs, strict=True)]
    assert 100 < sum(they for they, _, _ in stops) < 300
    assert [case for they, we, case in stops if we and not they] == []
    # What fits none of our kinds of value goes unchecked, as does what is inside a JSON value.
    missed = [case for they, we, case in stops if they and not we]
    assert len(missed) < 5, missed


@pytest.mark.parametrize("engine", ENGINES)
def test_we_read_a_line_as_the_engine_does(engine, pool, tmp_path):
    parser, fields = installed_parser(engine), FIELDS[engine]
    lines = [words for words, _ in make_lines(parser, engine, READ_FLAGS[engine], tmp_path, 100)]
    theirs = pool.submit(read_lines, engine, lines, tmp_path, list(fields)).result()
    compared = 0
    for words, read in zip(lines, theirs, strict=True):
        try:
            job = read_job({"server_args": shlex.join([engine, "serve", *words])}, tmp_path)
        except InputError:
            # We also refuse what the engine only finds wrong later, such as a TP size that does not divide.
            assert read is None or any(word in str(words) for word in ("None", "''", "='", "yaml")), words
            continue
        assert bool(job.flag_refusals) == (read is None), words
        for field, (ours, default) in fields.items() if read else ():
            expected = default if read[field] in (None, -1) else read[field]
            assert getattr(job.deployment, ours) == expected, words
        compared += read is not None
    assert compared > 20
