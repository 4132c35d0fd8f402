"""Requests to a vLLM server that has no tokenizer."""

import itertools

_first_tokens = itertools.count(10)


def complete(server, prompt_tokens, new_tokens=1):
    """The ids that it answers with. No two prompts begin alike, or the prefix cache would skip their work."""
    prompt = [next(_first_tokens)] * prompt_tokens
    body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "return_token_ids": True}
    return server.post("/v1/completions", body)["choices"][0]["token_ids"]


def launches_for(server, prompt_tokens, new_tokens=1):
    """What ran for one request."""
    with server.recording() as launches:
        answer = complete(server, prompt_tokens, new_tokens)
    assert len(answer) == new_tokens
    return launches
