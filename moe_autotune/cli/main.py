"""The `moe-autotune` command."""

import importlib
import io
import sys
import warnings

import click

from moe_autotune.cli.foreign_flags import refuse_foreign_flags
from moe_autotune.cli.output import print_json
from moe_autotune.core.errors import InputError, MoeAutotuneError, suggestion
from moe_autotune.core.requirements import OLDEST, missing, require

# Each is a module here with a command of the same name, imported on demand so that `plan` starts quickly.
_COMMANDS = ("plan", "layouts", "tactics", "tune", "bench", "show", "verify", "export", "sweep", "selftest")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing or cmd_name.startswith("-"):
                return None
            ctx.fail(f"No such command {cmd_name!r:.60}. {suggestion(cmd_name, _COMMANDS)}")
        return getattr(importlib.import_module(f"moe_autotune.cli.{cmd_name}"), cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        as_json = "--json" in ctx.args
        try:
            return self._invoke_explaining(ctx)
        except MoeAutotuneError as error:
            click.echo(f"Error: {error}", err=True)
            if as_json:
                print_json({"error": str(error)})
            ctx.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Finished work is kept, and the same command resumes.", err=True)
            ctx.exit(130)

    def _invoke_explaining(self, ctx: click.Context) -> object:
        try:
            require("click", "pyyaml", "rich", "packaging", "filelock")
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            if error.name in OLDEST:
                raise missing(error.name) from None
            raise
        except click.NoSuchOption as error:
            refuse_foreign_flags(error.ctx or ctx, [error.option_name])
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="moe-autotune")
def cli() -> None:
    """Plan, tune and serve Mixture-of-Experts layers within a memory budget.

    Exit status: 0 done, 1 a negative answer (does not fit, verification failed), 2 bad input. With --json, an
    error is printed as {"error": ...} too.
    """


def main() -> None:
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # torch's; nothing here needs NumPy
    for stream in (sys.stdout, sys.stderr):  # a name that the terminal cannot show must not end a run
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    cli(prog_name="moe-autotune")
