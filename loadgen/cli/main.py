"""The `loadgen` command: its subcommands, and the exit status for each way of ending."""

import io
import re
import signal
import sys
from copy import copy
from errno import ENAMETOOLONG
from importlib import import_module
from itertools import pairwise
from types import FrameType
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from loadgen import __version__
from loadgen.cli.command import HELP, hide_switch_types
from loadgen.core.errors import InputError, LoadgenError
from loadgen.core.secrets import mask_text

COMMANDS = {
    "diagnose": "Say what holds a running server back, and what each cure would gain, from its metrics alone.",
    "inspect": "Show a workload's shape, the KV size that it needs, and why it misses the prefix cache.",
    "plan": "Find the best `vllm serve` line for a model, a card and a workload, and count the cards needed.",
    "study": "Rank several server settings and recommend one, with controls that say why. Options win over the file.",
    "run": "Load a server with tool-calling agents, and report tasks an hour, cache reuse and energy.",
    "simulate": "Simulate agents on a vLLM server, without a GPU, and report the same figures as `run`.",
    "compare": "Say whether a candidate finishes more tasks an hour than a baseline, what differs, and why.",
    "report": "Show a result again from its folder, or save it as a page, Markdown or CSV.",
    "capture": "Record your own agent's traffic through a proxy, without its text, and say why the cache misses.",
    "calibrate": "Correct the simulator's speeds for your host from measured runs, and write a profile for --profile.",
    "lossless": "Check that speculation leaves the answers unchanged, under load.",
    "serve": "Stand in for a vLLM server, without a GPU: the simulator behind its API and /metrics, in real time.",
}


class _ImportedOnUse(TyperGroup):
    """Each subcommand is the module of its name in cli/. Only the one that runs is imported, so `--help` is quick."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        assert name
        command = copy(getattr(import_module(f"loadgen.cli.{name}"), name))
        command.help = f"{COMMANDS[name]}\n\n{command.help or ''}"
        return name, command, rest


app = typer.Typer(
    cls=_ImportedOnUse,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and so keys
    context_settings={"help_option_names": HELP},
)
for _name, _summary in COMMANDS.items():
    app.command(_name, help=_summary)(lambda: None)


def _print_version(wanted: bool) -> None:
    if wanted:
        from loadgen.core.vllm.releases.release import RELEASES
        from loadgen.sim.engine import engine

        build = "not compiled" if engine.__file__.endswith(".py") else "compiled"
        print(f"loadgen {__version__} ({build}), which simulates vLLM {', '.join(RELEASES)}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find out which vLLM settings finish the most agent tasks on your card, and why."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that is not UTF-8 must not lose the result
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _as_ctrl_c)
    command = typer.main.get_command(app)
    hide_switch_types(command)
    try:
        _check_arguments(sys.argv[1:])
        command(prog_name="loadgen")
    except LoadgenError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        status = InputError.exit_status if error.errno == ENAMETOOLONG else 1
        _fail(f"{error.filename or 'The system refused'}: {error.strerror or error}.", status)
    except UnicodeEncodeError as error:
        place = ascii(mask_text(error.object[max(0, error.start - 40) : error.end]))
        _fail(f"A file or its name holds a character that is not valid Unicode, at the end of {place}. Remove it.", 2)


def _check_arguments(arguments: list[str]) -> None:
    """Python turns bytes that are not UTF-8 into lone surrogates, which no result could be saved with."""
    for number, argument in enumerate(arguments, 1):
        if re.search("[\ud800-\udfff]", argument):
            raise InputError(f"Argument {number} is not UTF-8 text. Type it again, or rename the file that it names.")
    for option, value in pairwise(arguments):
        if not value and option in ("--trace", "--like", "--out", "inspect"):  # an empty path is the current folder
            raise InputError(f"The path after {option} is empty. Is a shell variable not set?")


def _as_ctrl_c(_number: int, _frame: FrameType | None) -> None:
    signal.raise_signal(signal.SIGINT)


def _fail(message: str, status: int) -> None:
    from loadgen.report.terminal import print_error

    print_error(message)
    sys.exit(status)
