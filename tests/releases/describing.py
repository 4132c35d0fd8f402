"""Describes an engine's real parser, and the variables that it reads, as the facts that `engines.parser` builds on.

A value's kind is found by trying values on the engine's own function. One that fits no kind of ours goes unchecked.
"""

import contextlib
import dataclasses
import importlib.machinery
import io
import linecache
import os
import re
import sys
import types
import typing
from unittest import mock

from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.value_kinds import KINDS, takes

_WORDS = ("", "None", "none", "auto", "true", "false", "yes", "no", "on", "off", "y", "n", "null")
_NUMBERS = ("0", "1", "2", "3", "8", "64", "-1", "-2", "4096", "1_000", "0.5", "2.5", "1e4", "32,768", "90%", "80a")
_SIZES = ("8k", "8K", "8Ki", "1.5k", "1.5K", "2m", "2M", "10g", "10G", "10GB", "10GiB")
_TEXTS = ("x", "some_name", "a=4", "{}", "{'a': 1}", "{a}", "[]", "[1]", '"x"')
_JSON_FILE = str(ENGINES["vllm"].releases.folder / "flags.json")
_SAMPLES = (*_NUMBERS, *_SIZES, *_TEXTS, _JSON_FILE)


def describe_parser(parser):
    """Each flag under its first spelling."""
    facts = {}
    for action in parser._actions:
        spellings = [flag for flag, each in parser._option_string_actions.items() if each is action]
        if spellings:
            facts[spellings[0]] = _describe_action(parser, action, spellings)
            facts |= _describe_keys(spellings[0], _dataclass_of(action.type))
    return facts


def _describe_action(parser, action, spellings):
    fact = {"also": spellings[1:]} if spellings[1:] else {}
    if action.nargs is not None:
        fact["nargs"] = action.nargs
    message = getattr(action, "error_message", None)
    if message:
        fact["removed"] = True
    advice = (getattr(action, "new_flag", None) or message or "").partition(" instead of ")[0].rstrip(".")
    if successor := re.search(r"(?:^|use )(--[\w-]+([ =][\w<>-]+)?( --[\w-]+)*)$", advice):
        fact["successor"] = re.sub("<.*>", "N", successor[1]).replace("=", " ")
    if action.nargs == 0:
        return fact

    def parse(text):
        parser._check_value(action, parser._get_value(action, text))

    if _dataclass_of(action.type):  # which may need keys that no sample has
        empty = [word for word in ("", "None") if _succeeds(parse, word)]
        return fact | {"kind": "object"} | ({"words": empty} if empty else {})
    choices = [str(choice) for choice in action.choices or ()]
    return fact | describe_values(parse, choices or _words_in(action.type), is_closed=bool(choices))


def describe_variables(readers):
    """Each under `$NAME`. `readers` has what reads each, and its source."""
    facts = {}
    for name, (read, source) in readers.items():

        def parse(text, name=name, read=read):
            with _variable(name, text):
                read()

        facts[f"${name}"] = describe_values(parse, _words_in(source))
    return facts


@contextlib.contextmanager
def _variable(name, text):
    os.environ[name] = text
    try:
        yield
    finally:
        del os.environ[name]


def describe_values(parse, words, *, is_closed=False):
    """The simplest rule that takes just what `parse` takes. Empty for any text, and where no rule does."""
    words = list(dict.fromkeys([*words, *_WORDS]))
    variants = [form for word in words for form in (word.upper(), word.title(), word.lower(), word.replace("_", "-"))]
    lists = [f"{word},{word}" for word in words if word]
    verdicts = {text: _succeeds(parse, text) for text in dict.fromkeys([*words, *variants, *lists, *_SAMPLES])}
    for kind in ["word"] if is_closed else KINDS:
        extra = [word for word in words if verdicts[word] and not takes({"kind": kind}, word)]
        for folding in ({}, {"any_case": True}, {"dashes": True}, {"any_case": True, "dashes": True}):
            rule = {"kind": kind, **({"words": sorted(extra)} if extra else {}), **folding}
            is_found = kind != "word" or set(extra) - {"", "None"}  # or else it takes what no sample is
            if is_found and all(takes(rule, text) == taken for text, taken in verdicts.items()):
                return {} if kind == "text" else rule
    return _looser_rule(verdicts, words)


def _looser_rule(verdicts, words):
    """For a bounded number, or a word such as `auto` in any case beside `None` in one: never refuses too much."""
    for kind in ("int", "count", "float", "object", "json"):
        extra = [word for word in words if verdicts[word] and not takes({"kind": kind}, word)]
        rule = {"kind": kind, **({"words": sorted(extra), "any_case": True} if extra else {})}
        taken = [text for text in verdicts if verdicts[text]]
        if any(takes({"kind": kind}, text) for text in taken) and all(takes(rule, text) for text in taken):
            return rule
    return {}


def _succeeds(parse, text):
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            parse(text)
    except (Exception, SystemExit):
        return False
    return True


def _reachable(value, depth=4):
    """What a function holds: its constants, its defaults and its closure, and theirs."""
    yield value
    if not depth:
        return
    inner = []
    if isinstance(value, types.FunctionType):
        inner = [value.__code__, *(value.__defaults__ or ()), *(cell.cell_contents for cell in value.__closure__ or ())]
    elif isinstance(value, types.CodeType):
        inner = value.co_consts
    elif isinstance(value, list | tuple | set | frozenset):
        inner = value
    for each in inner:
        yield from _reachable(each, depth - 1)


def _words_in(function):
    found = {each for each in _reachable(function) if isinstance(each, str) and re.fullmatch(r"[\w.+-]{1,40}", each)}
    return sorted(found)


def _dataclass_of(function):
    return next((each for each in _reachable(function) if _is_dataclass(each)), None)


def _is_dataclass(value):
    return isinstance(value, type) and dataclasses.is_dataclass(value)


def _describe_keys(path, kind):
    """Under `--flag.` and `--flag.key.`, the keys of a JSON object that refuses any other."""
    config = getattr(kind, "__pydantic_config__", {})
    validators = kind.__pydantic_decorators__.model_validators.values() if config else ()
    if config.get("extra") != "forbid" or any(each.info.mode != "after" for each in validators):
        return {}
    facts = {f"{path}.": sorted(kind.__dataclass_fields__)}
    for field in dataclasses.fields(kind):
        options = [each for each in typing.get_args(field.type) or [field.type] if each is not type(None)]
        is_plain = typing.get_origin(field.type) in (None, types.UnionType, typing.Union)
        if is_plain and len(options) == 1 and _is_dataclass(options[0]):
            facts |= _describe_keys(f"{path}.{field.name}", options[0])
    return facts


class AbsentLibraries:
    """Gives a mock for a library that is not installed, where the engine's own code imports it without a guard."""

    def __init__(self, engine):
        self.engine, self.mocked = engine, set()

    def find_spec(self, name, path=None, target=None):
        top = name.partition(".")[0]
        if re.fullmatch(rf"{self.engine}\._C\w*", name):  # compiled, and left out when the wheel was unpacked
            return importlib.machinery.ModuleSpec(name, self)
        if top not in self.mocked and (path is not None or not self._is_needed()):
            return None
        self.mocked.add(top)
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def _is_needed(self):
        frame = sys._getframe(2)
        while frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if frame.f_globals.get("__name__", "").partition(".")[0] != self.engine:
            return False
        return linecache.getline(frame.f_code.co_filename, frame.f_lineno).startswith(("import ", "from "))

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __name__=spec.name, __spec__=spec, __version__="99")

    def exec_module(self, module):
        pass
