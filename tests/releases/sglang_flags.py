"""Asks a release of SGLang for the flags of `sglang serve`, and for the variables that it parses at its start."""

import argparse
import ast
import importlib
import importlib.util
import logging
import sys
from pathlib import Path
from unittest import mock

from tests.releases.describing import AbsentLibraries, describe_parser, describe_variables

PRELOADED = ("torch._dynamo", "torch._inductor.config", "transformers.models.auto.processing_auto", "fastapi", "openai")
NEEDS_STAND_IN = True
# `sglang serve` takes these out of the line before its parser sees it.
_COMMAND_FLAGS = {"--model-type": {}, "--dry-run": {"nargs": 0}}


def real_parser():
    sys.meta_path.append(AbsentLibraries("sglang"))
    # Older releases register models that this transformers has by now.
    with mock.patch("transformers.AutoConfig.register"):
        from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


def config_merger(parser):
    name = "sglang.srt.server_args_config_parser"
    module = importlib.import_module(name if importlib.util.find_spec(name) else name.replace("srt.", "srt.utils."))
    return module.ConfigArgumentMerger(parser)


def ask():
    logging.disable()
    parser = real_parser()
    unsupported = {"keys that a config may not have": sorted(config_merger(parser).unsupported_actions)}
    return describe_parser(parser) | _command() | unsupported | _variables()


def _command():
    """Read, not run: importing `sglang serve` loads the libraries of diffusion models."""
    import sglang

    nodes = list(ast.walk(ast.parse(Path(sglang.__file__).with_name("cli").joinpath("serve.py").read_text())))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    is_bare = any(isinstance(node, ast.FunctionDef) and "positional_model" in node.name for node in nodes)
    return {
        "takes a bare model": is_bare,
        "flags of the command": {flag: fact for flag, fact in _COMMAND_FLAGS.items() if flag in texts},
    }


def _variables():
    from sglang.srt import environ

    if not hasattr(environ, "validate_env_values"):  # a bad value then gives a warning, or fails only where it is read
        return {}
    fields = environ._registered_fields()
    return describe_variables({field.name: (field._read, type(field).parse) for field in fields})
