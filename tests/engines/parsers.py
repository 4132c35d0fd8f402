"""The engines' own parsers of their engine's flags. Tests call them through the `engine_process` fixture."""

import argparse
import functools

from tests.engines.cpu_engines import stand_in_for_multimodal_packages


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
