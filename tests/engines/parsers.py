"""Asks the engines' own argument parsers about flags. Tests call it through the `engine_process` fixture."""

import argparse
import contextlib
import functools
import io

from tests.engines.cpu_engines import stand_in_for_multimodal_packages

_UNKNOWN_FLAG = ("unrecognized arguments", "ambiguous option", "removed")


@functools.cache
def _parser(engine):
    if engine == "vllm":
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.platforms import current_platform
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        type(current_platform).device_type = "cuda"  # its defaults need one
        return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    stand_in_for_multimodal_packages()
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


def _complaint(engine, words):
    model = ["--model-path", "m"] if engine == "sglang" else []
    with contextlib.redirect_stderr(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        _parser(engine).parse_args([*model, *words])
    return printed.getvalue().partition(": error: ")[2]


def unknown_flags(engine, asked):
    """Those that the parser stops on for their name, and not for want of a value."""
    return [flag for flag in asked if any(words in _complaint(engine, [flag]) for words in _UNKNOWN_FLAG)]


def flags(engine):
    return list(_parser(engine)._option_string_actions)
