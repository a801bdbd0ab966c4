"""The line `non-default args: {...}` of vLLM's log, as the flags that would print it again."""

import ast
import json
import re
from typing import Any

from loadgen.core.errors import InputError
from loadgen.core.secrets import MASK
from loadgen.core.vllm.releases.flag_table import KNOWN, WITH_MANY_VALUES, WITH_ONE_VALUE

_START = re.compile(r"""(?:non-default args: *|\A\s*(?=\{\s*['"]\w+['"]:))(?=\{)""")
_TEXT = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_TEXT_OR_BRACE = re.compile(rf"{_TEXT}|[{{}}]")
_TEXT_OR_ENUM = re.compile(rf"{_TEXT}|<\w+\.(\w+): ([^<>]*)>")
_JSON_NAMES = {"null": None, "true": True, "false": False}  # older versions print their compilation config as JSON


def is_logged(text: str) -> bool:
    """With or without the words before the brace. Other JSON, such as a manifest, does not begin with a flag's name."""
    first_key = re.match(r'\s*\{\s*"(\w+)":', text)
    is_other = first_key and first_key[1].removesuffix("_tag").replace("_", "-") not in KNOWN
    return bool(_START.search(text)) and not (is_other or text.lstrip().startswith("--"))


def logged_words(text: str) -> tuple[list[str], str]:
    """The flags, and any that were typed after the line. The log's other lines are left out."""
    bounds = [(start.end(), _closing_brace(text, start.end())) for start in _START.finditer(text)]
    if len({text[start:end] for start, end in bounds}) > 1:
        raise InputError(
            "The pasted log holds the arguments of more than one server. Give one `non-default args` line."
        )
    start, end = bounds[-1]
    try:
        source = _TEXT_OR_ENUM.sub(_enum_as_text, re.sub(r"\r?\n", "", text[start:end]))
        arguments = _value(ast.parse(source, mode="eval").body).items()
    except (SyntaxError, ValueError, TypeError, AttributeError, MemoryError):
        raise InputError("Cannot read the `non-default args` line. Paste it unchanged, in double quotes.") from None
    same_line, *later = text[end:].split("\n")
    typed = [same_line, *(line for line in later if re.match(r"\s*--[a-z]", line))]
    return [word for name, value in arguments for word in _words(str(name), value)], "\n".join(typed)


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for token in _TEXT_OR_BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.end()
    raise InputError("The `non-default args` line is cut short. Paste it up to its last brace.")


def _enum_as_text(match: re.Match[str]) -> str:
    """Flags take a name, as of <CUDAGraphMode.PIECEWISE: 1>, or a value that is the name in lower case."""
    if not (name := match[1]):
        return match[0]
    return match[2] if match[2].strip("'") == name.lower() else repr(name)


def _value(node: ast.expr) -> Any:
    """Nothing is evaluated. A config prints as a call, such as KVTransferConfig(kv_role='kv_both')."""
    match node:
        case ast.Dict(keys, values):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_value(item) for item in items]
        case ast.Call(args=[only], keywords=[]):
            return _value(only)
        case ast.Call(keywords=fields):
            return _set_fields({field.arg: _value(field.value) for field in fields})
        case ast.Name(name):
            return _JSON_NAMES.get(name, name)
        case ast.Attribute(attr=name):
            return name
    return ast.literal_eval(node)


def _set_fields(config: dict[Any, Any]) -> dict[Any, Any]:
    """A config prints all its fields, and vLLM does not take every empty one back."""
    return {name: value for name, value in config.items() if value not in (None, "", [], {})}


def _words(key: str, value: object) -> list[str]:
    name = "model" if key == "model_tag" else key.replace("_", "-")
    if value == MASK or name == "config" or (name == "hf-token" and value is True):
        return []  # a config file's flags stand in the line themselves
    if name == "compilation-config" and isinstance(value, dict):
        value = _set_fields(value)
    if isinstance(value, bool) and name not in WITH_ONE_VALUE:
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list) and name == "middleware":
        return [f"--{name}={item}" for item in value]
    if isinstance(value, list) and name in WITH_MANY_VALUES:
        return [f"--{name}", *map(_text, value)] if value else []
    if isinstance(value, list) and name == "device-ids":
        value = ",".join(map(str, value))
    return [] if value is None and name not in WITH_ONE_VALUE else [f"--{name}={_text(value)}"]


def _text(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=str) if isinstance(value, dict | list) else str(value)
