"""Which of a serve command's variables we keep, and how its secrets are kept out of what we print."""

import re
from collections.abc import Iterable

HIDDEN = "<hidden>"

_ENGINE_VARIABLE = re.compile(r"(VLLM|SGLANG|SGL|FLASHINFER|TRITON|PYTORCH|MOE_AUTOTUNE)_\w+")
# These differ from node to node, and steer no kernel.
_ADDRESS = re.compile(r"_(HOST|IP|PORT|ADDR|ADDRESS|URL|ENDPOINT|(?<!PER_)RANK)(_|$)")
# Not `tokens`, `tokenizer` or `per_token`, which the engines' settings are full of.
_SECRET_NAME = re.compile(
    r"secret|passw|credential|(api|access|private)_?key|(^|_)auth(orization)?(_|$)|(^|_)(?<!per_)(token|keys?|pass|pat)$"
)
_JSON_MEMBER = re.compile(r'"([\w.-]{1,100})"(\s*:\s*)"(?:[^"\\]|\\.)*"')
_URL_USER = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def is_secret(name: str) -> bool:
    """Whether a flag's or variable's name suggests a secret."""
    return bool(_SECRET_NAME.search(re.sub("[-.]", "_", name.lower())))


def is_kept_variable(name: str, value: str) -> bool:
    """Whether it may steer an engine's kernels or its memory, and is no secret."""
    is_private = is_secret(name) or _ADDRESS.search(name) or _URL_USER.search(value)
    return bool(_ENGINE_VARIABLE.fullmatch(name)) and not is_private


def without_secrets(words: Iterable[str]) -> tuple[str, ...]:
    """A command's words, with `HIDDEN` in the place of each secret."""
    result = []
    follows_secret_flag = False
    for word in words:
        name, equals, _ = word.partition("=")
        if word.startswith("-"):
            follows_secret_flag = is_secret(word) and not equals
        elif follows_secret_flag:
            word, equals = HIDDEN, ""
        if equals and is_secret(name):
            word = f"{name}={HIDDEN}"
        word = _JSON_MEMBER.sub(_hide_member, word)
        result.append(_URL_USER.sub(HIDDEN, word))
    return tuple(result)


def _hide_member(member: re.Match[str]) -> str:
    name, colon = member.groups()
    return f'"{name}"{colon}"{HIDDEN}"' if is_secret(name) else member[0]
