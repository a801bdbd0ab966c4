"""What a pasted start-up log says of its server: its flags, version, KV size and draft acceptance."""

import ast
import json
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from loadgen.core.errors import InputError
from loadgen.core.secrets import MASK
from loadgen.core.vllm.releases.flag_table import KNOWN, WITH_MANY_VALUES, WITH_ONE_VALUE

_VERSION = re.compile(r"(?:LLM engine \(v|vLLM API server version |▀▄▀ █ +version )(\d[\w.+-]*)")
_TOKENS = re.compile(r"KV cache size: (\d[\d,]{0,15}) tokens")
_AFTER_WARM_UP = re.compile(r"Memory after warmup: .*? KV cache blocks \((\d{1,6}(?:\.\d+)?) GiB\)")
_AVAILABLE = re.compile(r"Available KV cache memory: (\d{1,6}(?:\.\d+)?) GiB")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")

_START = re.compile(r"""(?:non-default args: *|\A\s*(?=\{\s*['"]\w+['"]:))(?=\{)""")
_TEXT = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_TEXT_OR_BRACE = re.compile(rf"{_TEXT}|[{{}}]")
_TEXT_OR_ENUM = re.compile(rf"{_TEXT}|<\w+\.(\w+): ([^<>]*)>")
_JSON_NAMES = {"null": None, "true": True, "false": False}  # older versions print their compilation config as JSON

_NUMBER = r"\d{1,12}(?:\.\d+)?"
_LENGTH = re.compile(rf"Mean\s+acceptance\s+length:\s*({_NUMBER})")
_RATES = re.compile(rf"Per-position\s+acceptance\s+rate:\s*({_NUMBER}(?:,\s*{_NUMBER})*)")
_AVERAGE = re.compile(rf"Draft\s+acceptance\s+rate:\s*({_NUMBER})%")
_ACCEPTED = re.compile(rf"Accepted:\s*({_NUMBER})")
_DRAFTED = re.compile(rf"Drafted:\s*({_NUMBER})")
_ROUNDING = 0.005  # of a logged length; each rate adds a tenth of it
_FEW_PASS = 0.1  # drafts a step, under which the rounded rates are too coarse to count the steps by


class LoggedAcceptance(NamedTuple):
    """What the pasted text holds of these, which for a whole line is the rates."""

    rates: tuple[float, ...] = ()
    length: float | None = None
    average: float | None = None  # the share of all drafts that passed
    steps: int | None = None


class StartUpLog(NamedTuple):
    """A figure that was logged several times is that of the last start."""

    words: tuple[str, ...] | None  # of its `non-default args` line, if that was pasted too
    version: str | None
    kv_cache_tokens: int | None  # of one engine
    after_warm_up_gib: float | None
    available_gib: float | None  # where the cache is sized after warm-up, this is only an upper bound
    acceptance: LoggedAcceptance | None = None

    @property
    def has_size(self) -> bool:
        return bool(self.kv_cache_tokens or self.after_warm_up_gib or self.available_gib)


def is_start_up_log(text: str) -> bool:
    return _is_logged(text) or tells_more_than_flags(text)


def tells_more_than_flags(text: str) -> bool:
    return logs_acceptance(text) or any(each.search(text) for each in (_VERSION, _TOKENS, _AFTER_WARM_UP, _AVAILABLE))


def read_start_up_log(text: str) -> StartUpLog:
    text = _COLOUR.sub("", text)

    def last(pattern: re.Pattern[str]) -> str:
        return str(["", *pattern.findall(text)][-1])

    return StartUpLog(
        words=tuple(_logged_words(text)[0]) if _is_logged(text) else None,
        version=last(_VERSION) or None,
        kv_cache_tokens=int(last(_TOKENS).replace(",", "") or 0) or None,
        after_warm_up_gib=float(last(_AFTER_WARM_UP) or 0) or None,
        available_gib=float(last(_AVAILABLE) or 0) or None,
        acceptance=read_acceptance_log(text.rpartition("non-default args")[2]),
    )


def words_beside(log: str) -> tuple[list[str], str]:
    """The flags that it logs, and the text of any that were typed with it."""
    if _is_logged(log):
        return _logged_words(log)
    return [], "\n".join(line for line in log.splitlines() if re.match(r"\s*(--[a-z]|vllm serve )", line))


def _is_logged(text: str) -> bool:
    """With or without the words before the brace. Other JSON, such as a manifest, does not begin with a flag's name."""
    first_key = re.match(r'\s*\{\s*"(\w+)":', text)
    is_other = first_key and first_key[1].removesuffix("_tag").replace("_", "-") not in KNOWN
    return bool(_START.search(text)) and not (is_other or text.lstrip().startswith("--"))


def _logged_words(text: str) -> tuple[list[str], str]:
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


def logs_acceptance(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_LENGTH, _RATES, _AVERAGE))


def read_acceptance_log(text: str) -> LoggedAcceptance | None:
    """Several lines are pooled by their steps. Where the depth changed, the server was restarted: the last counts."""
    opening = _LENGTH if _LENGTH.search(text) else _RATES if _RATES.search(text) else _AVERAGE
    starts = [match.start() for match in opening.finditer(text)]
    if not starts:
        return None
    lines = [_line(text[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=True)]
    if whole := [line for line in lines if line.rates]:
        lines = [line for line in whole if len(line.rates) == len(whole[-1].rates)]
    steps = [line.steps or 0 for line in lines]

    def pooled(values: Sequence[float | None]) -> float:
        return round(fmean([value or 0 for value in values], steps if all(steps) else None), 4)

    return LoggedAcceptance(
        rates=tuple(map(pooled, zip(*(line.rates for line in lines), strict=True))),
        length=pooled([line.length for line in lines]) if opening is _LENGTH else None,
        average=pooled([line.average for line in lines]) if opening is _AVERAGE else None,
        steps=sum(steps) if all(steps) else None,
    )


def _line(text: str) -> LoggedAcceptance:
    length, average, accepted, drafted = (
        float(match[1]) if (match := pattern.search(text)) else None
        for pattern in (_LENGTH, _AVERAGE, _ACCEPTED, _DRAFTED)
    )
    rates = tuple(map(float, match[1].split(","))) if (match := _RATES.search(text)) else ()
    if length and rates and abs(1 + sum(rates) - length) > _ROUNDING * (1.01 + len(rates) / 10):
        raise InputError(
            f"A SpecDecoding line gives a mean acceptance length of {length:g}, and its rates by position add up to "
            f"{1 + sum(rates):.2f}. Paste whole lines."
        )
    passed = sum(rates) if rates else (length or 1) - 1
    steps = accepted / passed if accepted and passed >= _FEW_PASS else drafted / len(rates) if drafted and rates else 0
    return LoggedAcceptance(rates, length, None if average is None else average / 100, round(steps) or None)
