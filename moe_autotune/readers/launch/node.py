"""What stops a serve command on its node, whatever the model: too few GPUs, or an image's entry point given twice."""

from collections.abc import Iterable
from dataclasses import replace

from moe_autotune.core.values import key_name
from moe_autotune.engines.engine import Engine
from moe_autotune.planning.launch import Launch
from moe_autotune.readers.launch.command_line import engine_of_image
from moe_autotune.readers.launch.containers import require_one_program
from moe_autotune.readers.launch.docker import docker_run, listed_gpus
from moe_autotune.server.deployment import Deployment

GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


def on_its_node(launch: Launch, engine: Engine, deployment: Deployment, ignored: Iterable[str]) -> Launch:
    """It keeps its count of GPUs only if that is too low, so that a remedy may still ask for more of them."""
    run = docker_run(launch.prefix)
    if run and engine_of_image(run.image) and not run.values("--entrypoint"):
        require_one_program(run.image, launch.prefix[run.end :], "--entrypoint")
    listed = listed_gpus(launch.variables[GPUS_VARIABLE], GPUS_VARIABLE) if GPUS_VARIABLE in launch.variables else None
    counts = [each for each in (launch.gpus or (run and run.gpus), listed) if each]
    # A flag in the engine's config file is among the ignored ones, without its value.
    flags = dict.fromkeys(map(key_name, ignored), "")
    for flag, *values in (argument.words for argument in launch.arguments):
        name, _, attached = flag.partition("=")
        flags[key_name(name)] = attached or "".join(values)
    if not counts or (nodes := engine.count_nodes(deployment, flags)) is None:
        return replace(launch, gpus=None)
    fewest = min(counts)._replace(nodes=nodes)
    return replace(launch, gpus=fewest if fewest.refusal(deployment.num_gpus) else None)
