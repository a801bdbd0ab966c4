"""Plain functions as tools: their schemas for the model, and their calls checked and run."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec

from loadgen.core.event_loop import awaited
from loadgen.workload.suite.family import ToolError

MAX_RESULT_CHARS = 20_000


class _Arguments(NamedTuple):
    schema: dict[str, Any]
    decode: Callable[[str], dict[str, Any]]


class Toolbox:
    """A tool's docstring is its description, and `Annotated[int, "text"]` describes an argument."""

    def __init__(self, functions: Iterable[Callable[..., object]]) -> None:
        self._tools: dict[str, tuple[Callable[..., object], _Arguments]] = {}
        for function in functions:
            if function.__name__ in self._tools or not function.__name__.isidentifier():
                raise ValueError(f"each tool must be a function with a name of its own, unlike {function.__name__}")
            self._tools[function.__name__] = function, _arguments_of(function)
        self.schemas = [_schema(function, arguments) for function, arguments in self._tools.values()]

    def call(self, state: object, name: str, arguments: str) -> str:
        try:
            result = awaited(self._bind(name, arguments)(state))
        except ToolError as error:
            result = f"Error: {error}"
        text = result if isinstance(result, str) else msgspec.json.encode(result, enc_hook=as_builtins).decode()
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
        function, expected = self._tools[name]
        try:
            return partial(function, **expected.decode(arguments.strip() or "{}"))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise ToolError(f"the arguments for {name} are not valid: {str(error)[:300]}.") from error


def _arguments_of(function: Callable[..., object]) -> _Arguments:
    hints = get_type_hints(function, include_extras=True)
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise TypeError(f"the tool {function.__name__} must take the task's state, then named arguments")
    named = [p.replace(annotation=hints.get(p.name, str)) for p in parameters[1:]]
    read = _by_pydantic if any(_is_pydantic(part) for p in named for part in (p.annotation, p.default)) else _by_msgspec
    return read(function.__name__, named)


def _by_msgspec(tool: str, parameters: list[inspect.Parameter]) -> _Arguments:
    fields: list[Any] = [
        (p.name, _described(p.annotation, msgspec.Meta), msgspec.NODEFAULT if p.default is p.empty else p.default)
        for p in parameters
    ]
    kind = msgspec.defstruct(tool, fields, kw_only=True, forbid_unknown_fields=True)
    definitions = msgspec.json.schema(kind)["$defs"]
    schema = definitions.pop(tool) | ({"$defs": definitions} if definitions else {})
    return _Arguments(schema, lambda text: msgspec.structs.asdict(msgspec.json.decode(text, type=kind, strict=False)))


def _by_pydantic(tool: str, parameters: list[inspect.Parameter]) -> _Arguments:
    import pydantic

    fields: dict[str, Any] = {
        p.name: (_described(p.annotation, pydantic.Field), ... if p.default is p.empty else p.default)
        for p in parameters
    }
    model = pydantic.create_model(tool, __config__=pydantic.ConfigDict(extra="forbid"), **fields)

    def decode(text: str) -> dict[str, Any]:
        try:
            return dict(model.model_validate_json(text))
        except pydantic.ValidationError as error:
            faults = (f"{fault['msg']} - at `{'.'.join(map(str, ('$', *fault['loc'])))}`" for fault in error.errors())
            raise ValueError("; ".join(faults)) from error

    return _Arguments(model.model_json_schema(), decode)


def _is_pydantic(annotation: object) -> bool:
    is_own = hasattr(annotation, "__get_pydantic_core_schema__") or type(annotation).__module__.startswith("pydantic")
    return is_own or any(map(_is_pydantic, get_args(annotation)))


def _described(hint: Any, note: Callable[..., object]) -> Any:
    if get_origin(hint) is not Annotated:
        return hint
    kind, *notes = get_args(hint)
    return Annotated[kind, *(note(description=each) if isinstance(each, str) else each for each in notes)]


def _schema(function: Callable[..., object], arguments: _Arguments) -> dict[str, Any]:
    parameters = {key: value for key, value in arguments.schema.items() if key != "title"}
    description = " ".join((function.__doc__ or "").split())
    return {
        "type": "function",
        "function": {"name": function.__name__, "description": description, "parameters": parameters},
    }


def as_builtins(value: Any) -> object:
    """For a JSON encoder that meets a pydantic model."""
    if not hasattr(value, "model_dump"):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
    return value.model_dump(mode="json", by_alias=True)
