"""Masking keys in whatever is saved or shown."""

import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

MASK = "***"

# "token" alone or at the end of a name is a secret; "tokens", "tokenizer" and "token-ids" are not.
_NAME = r"[\w.-]*(?:(?<![a-z])key|apikey|token|secret|passw(?:or)?d|authorization|credentials?)"
_SECRET_NAME = re.compile(rf"(?:{_NAME}|[\w.-]*secret[\w.-]*)", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    rf"""((?<![\w.-]){_NAME}["']?\s*[=:]\s*(?:Bearer\s+|Basic\s+)?)("[^"]*"|'[^']*'|\[[^\]]*\]|[^\s"'&,}}]+)""",
    re.IGNORECASE,
)
_FLAG_AND_VALUES = re.compile(rf"""((?<!\S)--{_NAME})(?:[ \t]+(?:"[^"]*"|'[^']*'|[^\s"'&|;<>-][^\s"';]*))+""", re.I)
_NEXT_ITEM = re.compile(  # in a list of words, in Kubernetes' `env`, and after a Dockerfile's ENV
    rf"""((?<![\w-])(?:--{_NAME}(?:["'],\s*|["']?\s*\n\s*- |, (?=\S*\d))|(?-i:ENV) +{_NAME} +"""
    rf"""|name["']?: *["']?{_NAME}["',\s]+value["']?: *))"""
    r"""("[^"]*"|'[^']*'|[^\s"',\]}-][^\s,\]}]*)""",
    re.IGNORECASE,
)
_CREDENTIAL = re.compile(r"\b(Bearer|Basic) +(?![a-z]+\b(?![-.~+/=]\w))[\w.~+/=-]{8,}")
_ISSUED_KEY = re.compile(r"(?<![\w/.-])(?:hf_[A-Za-z\d]{16}|sk-[\w-]{12}|gh[ps]_\w{16})[\w-]*")
_URL_USER = re.compile(r"(?:(?<=://)|(?<=url: ))[^/\s]+(?=@)")
# Any part of a path or a query may be a key, and nothing tells it from a name. So only what cannot be one is kept.
_URL = re.compile(
    r"""((?:\b(?:https?|wss?|ray)://|(?<=url: )(?!\S*://)["']?)[^/?#\s"']+)"""
    r"""([/?#][^\s"'<>]*[^\s"'<>.,:;)])""",
    re.I,
)
_URL_PART = re.compile(r"(?<=[/?&#])[^/?&#]+")
_HARMLESS_PART = re.compile(
    r".{1,3}|(?:openai|anthropic|chat|completions|messages|responses|models|metrics|health|version|tokenize|traces"
    r"|prometheus|query|query_range)|api-version=[\d-]+(?:preview)?"
)
_PUBLIC_PAGES = re.compile(r"https://(?:docs\.vllm\.ai|github\.com|huggingface\.co|pytorch\.org|errors\.pydantic\.dev)")


def mask_text(text: str, known: Iterable[str] = ()) -> str:
    """Mask `--api-key X`, `HF_TOKEN=X`, `"password": "X"`, `Bearer X`, a URL's own parts, and each known secret."""
    for secret in sorted(filter(None, known), key=len, reverse=True):
        text = text.replace(secret, MASK)
    text = _URL.sub(_masked_url, _URL_USER.sub(MASK, text))
    text = _CREDENTIAL.sub(rf"\1 {MASK}", _FLAG_AND_VALUES.sub(rf"\1 {MASK}", text))
    text = _NEXT_ITEM.sub(_masked_assignment, text)
    return _ISSUED_KEY.sub(MASK, _ASSIGNMENT.sub(_masked_assignment, text))


def secrets_in_url(url: str) -> list[str]:
    """What a gateway might echo by itself, as it was typed and as it was decoded."""
    parts = urlsplit(url)
    hidden = [part for part in _URL_PART.findall(f"{parts.path}?{parts.query}") if not _HARMLESS_PART.fullmatch(part)]
    typed = [parts.password or parts.username or "", *(part.partition("=")[2] or part for part in hidden)]
    return [*typed, *map(unquote, typed)]


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    masked, in_secret_flag = [], False
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        if argument.startswith("-"):
            in_secret_flag = not equals and bool(_SECRET_NAME.fullmatch(name))
        elif in_secret_flag:
            masked.append(MASK)
            continue
        masked.append(f"{name}={MASK}" if equals and _SECRET_NAME.fullmatch(name) else mask_text(argument))
    return masked


def shown(value: object) -> str:
    """A faulty value, for a message. A long one is left out, since more may have been pasted than was meant."""
    text = mask_text(str(value))
    return text if re.fullmatch(r"\S{1,32}|\{.{0,100}\}", text) else "what was given"


def mask_values(value: Any) -> Any:
    """Mask JSON data by the names of its keys."""
    if isinstance(value, dict):
        return {key: MASK if _SECRET_NAME.fullmatch(str(key)) else mask_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_values(item) for item in value]
    return mask_text(value) if isinstance(value, str) else value


def _masked_url(match: re.Match[str]) -> str:
    if _PUBLIC_PAGES.fullmatch(match[1]):
        return match[0]
    return match[1] + _URL_PART.sub(lambda part: part[0] if _HARMLESS_PART.fullmatch(part[0]) else MASK, match[2])


def _masked_assignment(match: re.Match[str]) -> str:
    quote = match[2][0] if match[2][0] in "\"'" else ""
    return f"{match[1]}{quote}{MASK}{quote}"
