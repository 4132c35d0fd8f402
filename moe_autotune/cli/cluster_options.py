"""The options of the commands that measure, and the cluster that they choose."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import click

from moe_autotune import api
from moe_autotune.cli.output import note

if TYPE_CHECKING:
    from moe_autotune.workers.cluster import Cluster

Command = TypeVar("Command", bound=Callable[..., Any])

device_option = click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"], case_sensitive=False),
    help="Where to measure. By default every visible GPU, or else the CPU.",
)


def cluster_options(command: Command) -> Command:
    """Adds `device`, `ray_address` and `fresh`."""
    command = click.option("--fresh", is_flag=True, help="Measure again what the journal already holds.")(command)
    ray_help = "Measure on a Ray cluster's devices: HOST:PORT, or auto."
    return device_option(click.option("--ray-address", metavar="ADDRESS", help=ray_help)(command))


@contextlib.contextmanager
def open_cluster(device: str | None, ray_address: str | None) -> Iterator["Cluster"]:
    """Imports torch."""
    with api.open_cluster(device, ray_address, note) as cluster, sigterm_as_interrupt():
        yield cluster


@contextlib.contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """A scheduler's SIGTERM stops the block as Ctrl-C does, so that we end after our children, and not before."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier_handler)
        yield
