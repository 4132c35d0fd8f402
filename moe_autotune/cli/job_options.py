"""The model and deployment arguments that several commands share.

Click cannot parse them: a pasted line holds flags that we do not know, with dots and underscores and any number of
values. So a command's own options are picked out for click, and the readers take the rest.
"""

import difflib
import select
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from moe_autotune.cli.foreign_flags import refuse_foreign_flags
from moe_autotune.cli.output import note
from moe_autotune.core.errors import InputError
from moe_autotune.core.setting import Setting
from moe_autotune.core.values import flag_name, shown
from moe_autotune.engines.catalog import DEFAULT_ENGINE, ENGINES
from moe_autotune.planning.job import Job
from moe_autotune.readers import settings as table
from moe_autotune.readers.files.presets import list_presets
from moe_autotune.readers.files.sources import STANDARD_INPUT, read_standard_input
from moe_autotune.readers.job import read_job
from moe_autotune.readers.launch.command_line import command_span, find_launcher, is_flag, read_words

_SECTIONS = {
    "Job": table.OURS,
    "Overrule the model's config": table.MODEL,
    "Deployment (engine flags that are not read are listed as ignored)": table.BOTH_ENGINES,
    **{f"{engine.title} only": engine.flags.settings for engine in ENGINES.values()},
}
_PIPE_WAIT_S = 2
_VERSION_FLAG = "--engine-version"
_SETTINGS = f"{__name__}.settings"


class JobCommand(click.Command):
    """A command that takes MODEL and a deployment, which its function gets as `job`.

    Without `needs_job` it gets `job_for`: None without a model, or else a function from the default engine.
    With `compares_releases` it also gets `earlier`: if --engine-version is given twice, the job on the first release.
    """

    def __init__(
        self,
        *args: Any,
        needs_job: bool = True,
        prints_notes: bool = True,
        compares_releases: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.needs_job, self.prints_notes = needs_job, prints_notes
        self.compares_releases = compares_releases

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = self._options(ctx)
        own, others = _separate(args, options)
        if set(own) & set(ctx.help_option_names):
            return super().parse_args(ctx, own)
        settings, loose = read_words(others)
        _refuse_strays(ctx, settings, others, options)
        # The command's own arguments come first.
        extra = loose[sum(isinstance(param, click.Argument) for param in self.params) :]
        if len(extra) > 1:
            raise InputError(f"{shown(extra[1])} follows the model, {shown(extra[0])}, with no flag before it.")
        if extra:
            settings["model"] = loose.pop()
        ctx.meta[_SETTINGS] = _with_standard_input(settings, is_implied=self.needs_job)
        return super().parse_args(ctx, [*own, "--", *loose] if loose else own)

    def invoke(self, ctx: click.Context) -> Any:
        settings = ctx.meta[_SETTINGS]
        if self.compares_releases:
            ctx.params["earlier"] = None
            if len(versions := settings.get(_VERSION_FLAG, ())) == 2:
                ctx.params["earlier"] = read_job({**settings, _VERSION_FLAG: versions[0]}, Path())
                settings = {**settings, _VERSION_FLAG: versions[1]}

        def job_for(engine: str) -> Job:
            job = read_job(settings, Path(), default_engine=engine)
            refuse_foreign_flags(ctx, job.ignored, in_serve_command=True)
            if self.prints_notes:
                _print_notes(job)
            return job

        if self.needs_job:
            ctx.params["job"] = job_for(DEFAULT_ENGINE.name)
        elif settings and not any(map(table.find_setting, settings)):
            raise click.NoSuchOption(next(iter(settings)), ctx=ctx)
        else:
            ctx.params["job_for"] = job_for if settings else None
        return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        pieces = super().collect_usage_pieces(ctx)
        return ["MODEL", "[DEPLOYMENT]", *pieces] if self.needs_job else [*pieces, "[MODEL [DEPLOYMENT]]"]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_options(ctx, formatter)
        taken = self._options(ctx)
        for title, settings in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([_help_row(one) for one in settings if one.help and one.flag not in taken], 40)
        with formatter.section("Presets"):
            formatter.write_dl([(kind, ", ".join(list_presets(kind))) for kind in ("models", "gpus", "jobs")])

    def _options(self, ctx: click.Context) -> dict[str, click.Option]:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        return {name: option for option in options for name in option.opts}


def _separate(args: list[str], options: dict[str, click.Option]) -> tuple[list[str], list[str]]:
    """The words that belong to a command's own options, and the others."""
    own: list[str] = []
    others: list[str] = []
    prefix = command_span(args)
    is_in_command = bool(prefix)  # until one of our own options follows the engine's program
    pending = list(reversed(args))
    while pending:
        position = len(args) - len(pending)
        word = pending.pop()
        name, equals, value = word.partition("=")
        name = name.replace("_", "-")
        option = options.get(name)
        is_dockers = name == "--device" and position in prefix
        if option is None or is_dockers:
            others.append(word)
            continue
        own += [name, value] if equals and not name.startswith("--") else [name + equals + value]
        if pending and not (equals or option.is_flag or is_flag(pending[-1])):
            own.append(pending.pop())
        if position >= prefix.stop:
            is_in_command = is_in_command and name == "--seed"
            if is_in_command:  # the server has a seed too, and must keep it
                others += args[position : len(args) - len(pending)]
    return own, others


def _refuse_strays(ctx: click.Context, settings: Iterable[str], words: list[str], options: Iterable[str]) -> None:
    """Refuse a flag that is no setting, if it is another command's or looks like a slip."""
    launcher = find_launcher(words)
    serve_words = words[launcher.end :] if launcher else []
    serve_flags = {word.partition("=")[0] for word in serve_words}
    long_options = [option for option in options if option.startswith("--")]
    for name in filter(is_flag, settings):
        if not (table.find_setting(name) or table.find_negated_switch(name)):
            refuse_foreign_flags(ctx, [name], in_serve_command=name in serve_flags)
            if name in serve_flags:
                _refuse_slip_in_command(name, long_options)
            else:
                table.refuse_typo(name, others=long_options)


def _refuse_slip_in_command(flag: str, options: list[str]) -> None:
    """Only a slip in one of our options. The engine's flags are judged once its release is known."""
    is_engines = any(engine.releases.has_had(flag.replace("_", "-")) for engine in ENGINES.values())
    if not is_engines and (close := difflib.get_close_matches(flag, options, n=1, cutoff=0.8)):
        raise InputError(f"Unknown flag {flag[:100]!r}. Did you mean {close[0]}?")


def _with_standard_input(settings: dict[str, Any], *, is_implied: bool) -> dict[str, Any]:
    """With `-` replaced by what standard input holds. If nothing names a model, a pipe may need no `-`."""
    keys = {name: setting.key for name in settings if (setting := table.find_setting(name))}
    for name, key in keys.items():
        source, _, choice = str(settings[name]).partition("#")
        if key in ("model", "config") and source == STANDARD_INPUT:
            return {**settings, name: read_standard_input(choice)}
    names_model = set(keys.values()) & {"model", "config", "server_args", "hf_config_path", "num_experts"}
    if is_implied and not names_model and _is_piped_in():
        return {**settings, "model": read_standard_input()}
    return settings


def _is_piped_in() -> bool:
    """Not for a terminal, nor for a pipe that a parent process left open and never writes to."""
    try:
        if sys.stdin is None or sys.stdin.isatty() or not select.select([sys.stdin], [], [], _PIPE_WAIT_S)[0]:
            return False
        return bool(sys.stdin.buffer.peek(1))  # type: ignore[union-attr]
    except (OSError, ValueError):
        return False


def _help_row(setting: Setting) -> tuple[str, str]:
    short = [f"-{alias}" for alias in setting.aliases if len(alias) <= 3]
    long = [flag_name(alias) for alias in setting.aliases if len(alias) > 3][:1]
    also = f" Also {long[0]}." if long and setting in table.BOTH_ENGINES else ""
    return f"{', '.join([*short, setting.flag])} {setting.metavar}".strip(), setting.help + also


def _print_notes(job: Job) -> None:
    for text in job.model.notes:
        note(f"Note: {text}")
    if job.ignored:
        note(f"Ignored: {', '.join(job.ignored)}")
