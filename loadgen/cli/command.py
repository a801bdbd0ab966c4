"""From a function to a subcommand, whose options come from its parameters and from the fields of settings classes."""

from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from functools import partial, wraps
from inspect import Parameter, signature
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import typer

from loadgen.cli.double_dash import DoubleDashCommand
from loadgen.core.settings import default_of, flag_of, option_of, split_commas, whole_numbers

HELP = ["-h", "--help"]


class _Group(NamedTuple):
    build: Callable[..., object]
    settings: list[Field[Any]]
    panel: str | None


def group(settings: type[Any], panel: str | None = None, *, without: str = "", only: str = "") -> Any:
    """A parameter's default, which stands for a flag for each field of `settings`, and becomes an instance of it."""
    names = set(only.split() or [each.name for each in fields(settings)]) - set(without.split())
    return _Group(settings, [each for each in fields(settings) if each.name in names and option_of(each)], panel)


def keywords(settings: type[Any], panel: str | None = None, *, without: str = "", only: str = "") -> Any:
    """The same, but it becomes a dict, for a command that adds to the fields or hands them on one by one."""
    return group(settings, panel, without=without, only=only)._replace(build=dict)


def command(first: str = "") -> Callable[[Callable[..., None]], Any]:
    """`first` names the flags that most users need, ten at most, in the order in which the help leads with them."""

    def make(function: Callable[..., None]) -> Any:
        app = typer.Typer(add_completion=False, context_settings={"help_option_names": HELP})
        takes_flags = signature(function).parameters.keys() & {"vllm_flags", "arguments"}
        app.command(cls=DoubleDashCommand if takes_flags else None)(_with_groups(function))
        made = typer.main.get_command(app)
        _order_help(made, first.split())
        return made

    return make


def _order_help(made: Any, first: list[str]) -> None:
    options = {each.opts[0]: each for each in made.params if each.param_type_name == "option"}
    leading = [options.pop(flag) for flag in first]
    for each in leading:
        each.rich_help_panel = None
    for each in options.values():
        each.rich_help_panel = each.rich_help_panel or ("More options" if first else None)
    arguments = [each for each in made.params if each.param_type_name != "option"]
    made.params = [*arguments, *leading, *options.values()]
    hide_switch_types(made)


def hide_switch_types(made: Any) -> None:
    """typer's help writes `--json <bool>`, as if a switch took a value."""
    for each in made.get_params(typer.Context(made, help_option_names=HELP)):
        if getattr(each, "is_flag", False):
            each.metavar = ""


def _with_groups(function: Callable[..., None]) -> Callable[..., None]:
    """The function as typer must see it, with each group's flags in the group's place."""
    parameters = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in signature(function).parameters.values()]
    groups: dict[str, _Group] = {each.name: each.default for each in parameters if isinstance(each.default, _Group)}

    @wraps(function)
    def expanded(**given: Any) -> None:
        built = {
            name: build(**{each.name: _value(each, given.pop(f"{name}_{each.name}")) for each in settings})
            for name, (build, settings, _) in groups.items()
        }
        function(**given, **built)

    flat: list[Parameter] = []
    for each in parameters:
        found = groups.get(each.name)
        flat += [_parameter(each.name, setting, found.panel) for setting in found.settings] if found else [each]
    expanded.__dict__["__signature__"] = signature(function).replace(parameters=flat)
    expanded.__annotations__ = {each.name: each.annotation for each in flat}
    return expanded


def _parameter(group_name: str, setting: Field[Any], panel: str | None) -> Parameter:
    given, flag, default = option_of(setting), flag_of(setting), default_of(setting)
    assert given
    kind: Any = list[str] if _reader(setting) else _typed_as(setting.type)
    if kind is bool and default is not False:
        flag += f"/--no-{flag.removeprefix('--')}"
    if _reader(setting) or default == ():
        default = None
    made = typer.Option(
        flag, metavar=given.metavar, help=given.help, show_default=given.shown_default or True, rich_help_panel=panel
    )
    annotation = Annotated[kind | None if default is None else kind, made]  # type: ignore[valid-type]
    return Parameter(f"{group_name}_{setting.name}", Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _typed_as(kind: Any) -> Any:
    """Of the types that Python callers may give, the one that is typed on a command line."""
    members = set(get_args(kind)) - {NoneType} if get_origin(kind) in (Union, UnionType) else {kind}
    choices = (each for each in members if get_origin(each) is Literal)
    return next((each for each in (str, Path, float, int, bool) if each in members), None) or next(choices)


def _reader(setting: Field[Any]) -> Callable[[list[str]], object] | None:
    given = option_of(setting)
    if given and given.read:
        return given.read
    if get_origin(setting.type) is Sequence:
        return partial(whole_numbers, flag_of(setting)) if get_args(setting.type) == (int,) else split_commas
    return None


def _value(setting: Field[Any], typed: Any) -> object:
    if typed is None:
        return default_of(setting)
    return read(typed) if (read := _reader(setting)) else typed
