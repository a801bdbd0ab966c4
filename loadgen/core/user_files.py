"""The one reader of YAML files that users write. Each message names the file, the key and the way out."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast, get_args, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from loadgen.core.errors import InputError, suggest
from loadgen.core.files import read_text

MAX_CHARS = 2**20

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class UserFile(BaseModel):
    """The base of each such file's model, and of the mappings inside it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


M = TypeVar("M", bound=UserFile)


def read_yaml(path: Path, expected: object = Any) -> dict[str, Any]:
    """A value is read as the type that is `expected` of it, so that `off` is a switch in one place, a name in another.

    Keys are always text, and numbers are decimal. PyYAML's own types are YAML 1.1's, where 010 is 8 and 1:30 is 90.
    """
    documents = parse_yaml(read_text(path), str(path), expected)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold lines of the form `key: value`, in one document.")
    return documents[0]


def parse_yaml(text: str, where: str, expected: object = Any) -> list[Any]:
    """Its documents. PyYAML's errors quote the text, which may hold a key, so they are neither shown nor chained."""
    if len(text) > MAX_CHARS:
        raise InputError(f"{where} is too long for a settings file, which may hold {MAX_CHARS:,} characters.")
    try:
        roots = list(yaml.compose_all(text, yaml.BaseLoader))
        if sum(_expanded_size(root, {}) for root in roots) > MAX_CHARS:
            raise InputError(f"{where} is over {MAX_CHARS:,} characters long once its aliases (*name) are written out.")
        return [_value(root, expected) for root in roots]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r"(?:(?<=alias)|(?<=handle)) '.*", "", str(error.problem))
        raise InputError(f"{where}{line} is not valid YAML: {problem}.") from None
    except RecursionError:
        raise InputError(f"{where} is nested too deeply, or has an alias (*name) that holds itself.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{where} is not valid YAML: {str(error).splitlines()[0]}.") from None


def read_user_file(path: Path, model: type[M]) -> M:
    try:
        return model.model_validate(read_yaml(path, model))
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and the misspelling is the better message.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise InputError(f"{path}: {_explain(first, model)}") from None


def _explain(fault: Mapping[str, Any], model: type[BaseModel]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"unknown key {key}. {suggest(str(fault['loc'][-1]), _keys_beside(fault['loc'], model))}"
    if fault["type"] == "missing":
        return f"the key {key} is missing. Add it."
    reason = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{key}: {reason}." if key else f"{reason}."


def _keys_beside(location: tuple[int | str, ...], model: type[BaseModel]) -> list[str]:
    expected: object = model
    for key in location[:-1]:
        expected = _under(expected, key) if isinstance(key, str) else expected
    return next((list(_fields(part)) for part in _parts(expected) if _fields(part)), [])


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return len(node.value) + 1
    if node not in known:
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[node] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[node]


def _value(node: yaml.Node, expected: object) -> Any:
    if not node.tag.endswith((":str", ":seq", ":map")):
        _refuse(node, "a value cannot have a tag. Put text that starts with ! in quotes")
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, expected)
    parts = list(_parts(expected))
    if isinstance(node, yaml.SequenceNode):
        stands_for_model = any(map(_fields, parts)) and not any(get_origin(part) in (list, tuple) for part in parts)
        return [_value(item, str if stands_for_model else expected) for item in node.value]
    text = _text(node)
    if cast(yaml.ScalarNode, node).style:
        return text
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    wants_number = int in parts or float in parts
    if any(part in (str, Path) or isinstance(part, str) for part in parts) and not (wants_number or Any in parts):
        return text
    if _NUMBER.fullmatch(text):
        return float(text) if re.search("[.eE]", text) else int(text)
    return text if wants_number and bool not in parts else _SWITCHES.get(text.lower(), text)


def _mapping(node: yaml.MappingNode, expected: object) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        if (name := _text(key)) in own:
            _refuse(key, f"the key {name} stands twice")
        if name != "<<":
            own[name] = _value(value, _under(expected, name))
            continue
        for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if not isinstance(source, yaml.MappingNode):
                _refuse(key, "<< takes a mapping, or a list of them")
            merged = _mapping(source, expected) | merged
    return merged | own


def _text(node: yaml.Node) -> str:
    """JSON's way to spell an emoji, "\\ud83d\\ude00", is two halves that PyYAML does not join."""
    if not isinstance(node, yaml.ScalarNode):
        _refuse(node, "a key must be a name. Put a value that starts with { or [ in quotes")
    try:
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        _refuse(node, "a \\u escape names half of a character")


def _refuse(node: yaml.Node, problem: str) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _under(expected: object, key: str) -> object:
    """The type that is expected under a key."""
    for part in _parts(expected):
        if get_origin(part) in (dict, Mapping):
            return get_args(part)[1]
        if fields := _fields(part):
            return fields.get(key, Any)
    return str if expected is str else Any


def _parts(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _fields(kind: object) -> dict[str, object]:
    is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
    fields = cast(type[BaseModel], kind).model_fields if is_model else {}
    return {field.alias or name: field.annotation for name, field in fields.items()}
