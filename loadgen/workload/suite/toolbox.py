"""Plain functions as tools: their schemas for the model, and their calls checked and run."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec

from loadgen.workload.suite.family import ToolError

MAX_RESULT_CHARS = 20_000


class Toolbox:
    """A tool's docstring is its description, and `Annotated[int, "text"]` describes an argument."""

    def __init__(self, functions: Iterable[Callable[..., object]]) -> None:
        self._tools: dict[str, tuple[Callable[..., object], type[msgspec.Struct]]] = {}
        for function in functions:
            if function.__name__ in self._tools or not function.__name__.isidentifier():
                raise ValueError(f"each tool must be a function with a name of its own, unlike {function.__name__}")
            self._tools[function.__name__] = function, _argument_type(function)
        self.schemas = [_schema(function, arguments) for function, arguments in self._tools.values()]

    def call(self, state: object, name: str, arguments: str) -> str:
        try:
            result = self._bind(name, arguments)(state)
        except ToolError as error:
            result = f"Error: {error}"
        text = result if isinstance(result, str) else msgspec.json.encode(result).decode()
        if len(text) > MAX_RESULT_CHARS:
            text = f"{text[:MAX_RESULT_CHARS]}\n[cut after {MAX_RESULT_CHARS:,} characters]"
        return text

    def accepts(self, name: str, arguments: str) -> bool:
        """Whether the call names a tool and fits its schema. Nothing is run."""
        try:
            self._bind(name, arguments)
        except ToolError:
            return False
        return True

    def _bind(self, name: str, arguments: str) -> Callable[[object], object]:
        if name not in self._tools:
            raise ToolError(f"there is no tool {name[:80]!r}. The tools are: {', '.join(self._tools)}.")
        function, argument_type = self._tools[name]
        try:
            checked = msgspec.json.decode(arguments.strip() or "{}", type=argument_type, strict=False)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ToolError(f"the arguments for {name} are not valid: {str(error)[:300]}.") from error
        return partial(function, **msgspec.structs.asdict(checked))


def _argument_type(function: Callable[..., object]) -> type[msgspec.Struct]:
    hints = get_type_hints(function, include_extras=True)
    parameters = inspect.signature(function).parameters
    if not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
        raise TypeError(f"the tool {function.__name__} must take the task's state, then named arguments")
    fields: list[Any] = []
    for name, parameter in list(parameters.items())[1:]:
        hint = hints.get(name, str)
        if get_origin(hint) is Annotated:
            kind, *notes = get_args(hint)
            hint = Annotated[kind, *(msgspec.Meta(description=n) if isinstance(n, str) else n for n in notes)]
        fields.append((name, hint) if parameter.default is parameter.empty else (name, hint, parameter.default))
    return msgspec.defstruct(function.__name__, fields, kw_only=True, forbid_unknown_fields=True)


def _schema(function: Callable[..., object], arguments: type[msgspec.Struct]) -> dict[str, Any]:
    definitions = msgspec.json.schema(arguments)["$defs"]
    parameters = definitions.pop(arguments.__name__)
    del parameters["title"]
    if definitions:
        parameters["$defs"] = definitions
    description = " ".join((function.__doc__ or "").split())
    return {
        "type": "function",
        "function": {"name": function.__name__, "description": description, "parameters": parameters},
    }
