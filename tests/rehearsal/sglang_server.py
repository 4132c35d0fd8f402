"""Requests to an SGLang server that has no tokenizer, and settings that make its start short."""

import itertools
from importlib.util import find_spec
from pathlib import Path

# By default it captures about a hundred graphs, and a tiny model's cache would hold a hundred million tokens.
QUICK_FLAGS = ("--cuda-graph-max-bs-decode=2", "--cuda-graph-max-bs-prefill=16", "--max-total-tokens=16384")

_first_tokens = itertools.count(20)  # its own warm-up begins with 10


def complete(server, prompt_tokens, new_tokens=1):
    """The ids that it answers with. No two prompts begin alike, or the prefix cache would skip their work."""
    prompt = [next(_first_tokens)] * prompt_tokens
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": new_tokens, "ignore_eos": True}}
    return server.post("/generate", body)["output_ids"]


def launches_for(server, prompt_tokens, new_tokens=1):
    """What ran for one request, which must be answered in full."""
    with server.recording() as launches:
        assert len(complete(server, prompt_tokens, new_tokens)) == new_tokens
    return launches


def only_models(*modules):
    """A variable that keeps SGLang from importing its hundreds of other models."""
    folder = Path(find_spec("sglang").origin).parent / "srt" / "models"
    others = [path.stem for path in folder.glob("*.py") if path.stem not in modules]
    return {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(others)}
