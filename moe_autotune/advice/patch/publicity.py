"""Which lines of a user's file a patch may copy: those in which we can account for every word."""

import re
from collections.abc import Iterable

from moe_autotune.advice.command import is_program_word
from moe_autotune.planning.launch import Launch
from moe_autotune.readers.launch.edits import serve_words
from moe_autotune.readers.launch.privacy import is_flag_name

_WORD = re.compile(r"""[^\s,\[\]{}()"'\\;=]+""")
_REFERENCE = re.compile(r"\$\$?(?:[A-Z_][A-Z0-9_]*\b|[@\d]|\{\w+(?:\[@\])?\}|\([A-Z_0-9]+\)|\{\w+:?-)")
_NAME = re.compile(r"(?<![\w=-])[A-Z_][A-Z0-9_]*(?=\+?=[^\s=])")
_STRUCTURE = re.compile(
    r"[-:&|>+]+|[12]?>&?\d?|\d\d?|true|(ba)?sh|tee|export|eval|(services|spec|containers|image|name|command|args|entrypoint|env"
    r"|environment|value|volumes|volumeMounts|mountPath|readOnly|configMap|items|key|path|ports|resources|deploy):?"
    r"|[\w./:-]*moe-autotune[\w./:-]*"
)
# We do not read these, but nearly every serve command has some, and their values are no secrets.
_OPEN_FLAG = re.compile(
    r"--(host|port|served-model-name|gpus|ipc|network|runtime|[\w-]+-(parser|backend|size|format))|-p|[12]?>>?|tee"
)
_OPEN_VALUE = re.compile(r"[\w./:-]{1,40}")
_OUR_ITEM = re.compile(r"""\s*(- )?"?(key|path)"?: .*\.json"?,?\s*""")


class Publicity:
    def __init__(self, launches: Iterable[Launch], names: Iterable[str]) -> None:
        """`names` are more words that may be copied."""
        known = [*names, *(word for launch in launches for word in serve_words(launch))]
        self._known = {part for word in known for part in _WORD.findall(word)}

    def allows(self, line: str) -> bool:
        if _OUR_ITEM.fullmatch(line):
            return True
        words = _WORD.findall(_NAME.sub("", _REFERENCE.sub(" - ", line)))
        has_odd_value = re.search(r"""=["']?-""", line)  # it would pass for a flag
        return not has_odd_value and all(map(self._is_public, words, ["", *words]))

    def _is_public(self, word: str, previous: str) -> bool:
        is_open = _OPEN_FLAG.fullmatch(previous) and _OPEN_VALUE.fullmatch(word) and "://" not in word
        is_plain = _STRUCTURE.fullmatch(word) or is_flag_name(word) or is_program_word(word)
        return bool(is_open or is_plain) or word.removesuffix(":") in self._known
