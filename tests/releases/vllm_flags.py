"""Asks a release of vLLM for the flags of `vllm serve`, and for the variables that it parses at its start."""

import importlib
import logging
import sys
import tempfile
from pathlib import Path

from tests.releases.describing import AbsentLibraries, describe_parser, describe_variables

PRELOADED = ("torch._dynamo", "torch._inductor.config", "transformers.models.auto.processing_auto", "fastapi", "openai")
NEEDS_STAND_IN = True


def real_parser():
    """That of `vllm`, and within it that of `serve`."""
    sys.meta_path.append(AbsentLibraries("vllm"))
    import vllm
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    type(current_platform).device_type = "cuda"  # its defaults need one
    package = Path(vllm.__file__).parent
    found = (path for path in package.glob("entrypoints/*/cli_args.py") if "def make_arg_parser" in path.read_text())
    arguments = importlib.import_module(f"vllm.entrypoints.{next(found).parent.name}.cli_args")
    program = FlexibleArgumentParser()
    return program, arguments.make_arg_parser(program.add_subparsers().add_parser("serve"))


def ask():
    logging.disable()
    _, serve = real_parser()
    from vllm.envs import environment_variables

    readers = {name: (read, read) for name, read in environment_variables.items()}
    return describe_parser(serve) | describe_variables(readers) | {"negates in a config": _negates(serve)}


def _negates(parser):
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        print("enable-prefix-caching: false", file=config, flush=True)
        return bool(parser.load_config_file(config.name))
