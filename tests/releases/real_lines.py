"""Gives whole lines to an installed engine's own parser. It changes a process for good, so call it in a new one."""

import argparse
import contextlib
import functools
import io
import logging
from unittest import mock

from tests.releases import sglang_flags, vllm_flags


@functools.cache
def _parse_function(engine):
    logging.disable()
    if engine == "vllm":
        program, _ = vllm_flags.real_parser()
        return lambda words: program.parse_args(["serve", *words])
    parser = sglang_flags.real_parser()
    merger = sglang_flags.config_merger(parser)
    return lambda words: parser.parse_args(merger.merge_config_with_args(words))


def read_lines(engine, lines, folder, fields):
    """For each line, None if the parser stops on it, and else those fields as it read them."""
    parse = _parse_function(engine)
    # Wording the usage of hundreds of flags takes far longer than parsing.
    no_usage = mock.patch.object(argparse.ArgumentParser, "print_usage")
    with contextlib.chdir(folder), contextlib.redirect_stderr(io.StringIO()), no_usage:
        return [_read(parse, words, fields) for words in lines]


def _read(parse, words, fields):
    try:
        parsed = parse(words)
    except (SystemExit, Exception):
        return None
    return {field: getattr(parsed, field) for field in fields}
