"""Options that several commands take together, and that reach each of them as one value."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Any, NamedTuple


class _Group(NamedTuple):
    build: Callable[..., object]
    options: list[Parameter]


def group(build: Callable[..., object], *, without: str = "") -> Any:
    """A parameter's default, which stands for the options of `build` and becomes its result."""
    return _Group(
        build, [option for name, option in signature(build).parameters.items() if name not in without.split()]
    )


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it, with each group's options in the group's place."""
    parameters = signature(command).parameters.values()
    groups = {each.name: each.default for each in parameters if isinstance(each.default, _Group)}

    @wraps(command)
    def expanded(**given: object) -> None:
        built = {
            name: build(**{option.name: given.pop(option.name) for option in options})
            for name, (build, options) in groups.items()
        }
        command(**given, **built)

    flat = [option for each in parameters for option in (each.default.options if each.name in groups else [each])]
    expanded.__dict__["__signature__"] = signature(command).replace(parameters=flat)
    expanded.__annotations__ = {option.name: option.annotation for option in flat}
    return expanded
